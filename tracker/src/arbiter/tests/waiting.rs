//! The line of waiters, the queue of tasks, and workers.

use crate::testing::*;
use crate::{GroupSettings, Limit, SlotPolicy, TaskKind, TaskState};

#[test]
fn waiters_are_served_oldest_first_and_one_that_fits_passes_a_stuck_one() {
    let manager = manager();
    let holder = query(&manager, "holder", 100);
    let tasks = ["huge", "older", "younger"].map(|label| query(&manager, label, 0));
    let [huge, older, younger] = [(0, 90), (1, 20), (2, 20)].map(|(n, mib)| waits(&tasks[n], mib));
    holder.release(30 * M);
    assert_eq!([huge.is_woken(), older.is_woken(), younger.is_woken()], [false, true, false]);
    drop(older.outcome().unwrap());
    drop(younger.outcome().unwrap());
    drop(holder);
    assert!(huge.outcome().is_ok());
}

#[test]
fn an_abandoned_wait_gives_back_what_it_was_granted() {
    let manager = manager();
    let holder = query(&manager, "holder", 100);
    let (first, second) = (query(&manager, "first", 0), query(&manager, "second", 0));
    let (abandoned, waiting) = (waits(&first, 60), waits(&second, 60));
    holder.release(100 * M);
    assert_eq!((first.reserved_bytes(), waiting.is_woken()), (60 * M, false));
    drop(abandoned);
    assert_eq!(first.reserved_bytes(), 0);
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_consumer_that_ends_early_frees_its_place_and_its_memory_for_the_others() {
    let manager = manager();
    let (consumer, restorer) = (query(&manager, "limit", 50), query(&manager, "restore", 10));
    let _scan = query(&manager, "scan", 40);
    let (never_collected, waiting) = (waits(&consumer, 30), waits(&restorer, 30));
    drop((never_collected, consumer));
    assert!(waiting.outcome().is_ok());
    assert_eq!((manager.used_bytes(), manager.snapshot().reserved_bytes), (50 * M, 0));
}

#[test]
fn a_hundred_idle_tasks_leave_all_the_memory_to_a_busy_one() {
    let manager = manager();
    let _idle: Vec<_> = (0..100).map(|_| query(&manager, "idle", 0)).collect();
    assert!(at_once(query(&manager, "busy", 0).reserve(100 * M)).is_ok());
}

#[test]
fn cancelling_a_task_wakes_its_waiters_and_its_parked_workers() {
    let manager = manager();
    let (_holder, task) = (query(&manager, "holder", 100), query(&manager, "task", 0));
    let (worker, (woken, waker)) = (task.worker(), Flag::with_waker());
    worker.resume(&waker);
    worker.park();
    let waiting = waits(&task, 1);
    assert_eq!(manager.snapshot().tasks[1].state, TaskState::Paused);
    task.cancel("no longer wanted");
    assert!(woken.take());
    assert!(waiting.outcome().unwrap_err().to_string().ends_with("no longer wanted"));
}

#[test]
fn a_task_at_its_own_limit_waits_while_it_has_a_busy_worker() {
    for ends_by_parking in [true, false] {
        let manager = manager();
        let task = manager.task(TaskKind::Query, "task").limit(10 * M).start().unwrap();
        task.consume(10 * M);
        let (worker, (woken, waker)) = (task.worker(), Flag::with_waker());
        let waiting = waits(&task, 1);
        // A wake-up during a poll keeps the worker busy.
        worker.resume(&waker).wake();
        worker.park();
        assert!(woken.take() && !waiting.is_woken());
        if ends_by_parking {
            worker.resume(&waker);
            worker.park();
        } else {
            drop(worker);
        }
        assert_eq!(waiting.outcome().unwrap_err().limit_report().unwrap().limit, Limit::Task);
    }
}

#[test]
fn an_idle_worker_counts_as_parked_only_after_a_while_with_no_wake_up() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "task").limit(10 * M).start().unwrap();
    task.consume(10 * M);
    let (worker, (_, waker)) = (task.worker(), Flag::with_waker());
    let waiting = waits(&task, 1);
    let late = worker.resume(&waker);
    worker.idle();
    late.wake();
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(!waiting.is_woken());

    worker.resume(&waker);
    let before = std::time::Instant::now();
    worker.idle();
    manager.0.arbiter.arbitrate_at(before);
    assert!(!waiting.is_woken());
    manager.0.arbiter.arbitrate_at(after(10));
    assert_eq!(waiting.outcome().unwrap_err().limit_report().unwrap().limit, Limit::Task);
}

#[test]
fn tasks_queue_in_order_for_their_minimum_and_have_no_deadline() {
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let first = at_once(start(60)).unwrap();
    let (second, third) = (Waiting::on(start(60)), Waiting::on(start(10)));
    assert!(at_once(start(0)).is_ok(), "a task without a minimum does not queue");
    assert_eq!(at_once(start(101)).unwrap_err().limit_report().unwrap().limit, Limit::Budget);
    manager.0.arbiter.arbitrate_at(after(86_400));
    assert!(!second.is_woken() && !third.is_woken() && first.cancellation().is_none());
    assert_eq!(manager.snapshot().tasks[1].state, TaskState::Queued);
    drop(first);
    let started = [second.outcome().unwrap(), third.outcome().unwrap()];
    assert_eq!(manager.snapshot().reserved_bytes, 70 * M);
    drop(started);
    assert_eq!(manager.snapshot().reserved_bytes, 0);
}

#[test]
fn dropping_a_queued_task_lets_the_next_one_start() {
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let _first = at_once(start(60)).unwrap();
    let (second, third) = (Waiting::on(start(60)), Waiting::on(start(10)));
    drop(second);
    let _third = third.outcome().unwrap();
    assert_eq!(manager.snapshot().tasks.len(), 2);
}

#[test]
fn a_task_past_its_dynamic_share_waits_for_a_neighbour_that_holds_nothing_yet() {
    let manager = manager();
    let settings = GroupSettings { slot_policy: SlotPolicy::Dynamic, ..Default::default() };
    let group = manager.create_group("g", settings).unwrap();
    let start = || manager.task(TaskKind::Query, "q").group(&group).start().unwrap();
    let (large, newcomer) = (start(), start());
    large.consume(80 * M);
    let waiting = waits(&large, 1);
    drop(newcomer);
    assert!(waiting.outcome().is_ok());
}

#[test]
fn raising_any_limit_serves_those_who_wait_under_it() {
    let manager = manager();
    let settings = GroupSettings { limit: (50 * M).into(), ..Default::default() };
    let group = manager.create_group("g", settings).unwrap();
    let builder = manager.task(TaskKind::Query, "q").group(&group).limit(20 * M);
    let task = builder.start().unwrap();
    let _busy = task.worker();
    let raises: [(usize, &dyn Fn()); 3] = [
        (20, &|| task.set_limit(None)),
        (50, &|| group.set_limit(crate::Size::Percent(100.0)).unwrap()),
        (100, &|| manager.set_limit(200 * M).unwrap()),
    ];
    for (mib, raise) in raises {
        task.set_bytes(mib * M);
        let waiting = waits(&task, 1);
        raise();
        assert!(waiting.outcome().is_ok(), "at {mib} MiB");
    }
}
