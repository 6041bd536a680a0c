//! The line of waiters, the queue of tasks, and workers.

use futures::FutureExt;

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
fn tasks_queue_in_order_for_their_minimum_for_as_long_as_its_holder_is_active() {
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let first = at_once(start(60)).unwrap();
    let (second, third) = (Waiting::on(start(60)), Waiting::on(start(10)));
    assert!(at_once(start(0)).is_ok(), "a task without a minimum does not queue");
    assert_eq!(at_once(start(101)).unwrap_err().limit_report().unwrap().limit, Limit::Budget);
    for seconds in (0..=86_400).step_by(50) {
        first.checkpoint().unwrap();
        manager.0.arbiter.arbitrate_at(after(seconds));
        manager.0.arbiter.arbitrate_at(after(seconds + 49));
    }
    assert!(!second.is_woken() && !third.is_woken() && first.cancellation().is_none());
    assert_eq!(manager.snapshot().tasks[1].state, TaskState::Queued);
    drop(first);
    let started = [second.outcome().unwrap(), third.outcome().unwrap()];
    assert_eq!(manager.snapshot().reserved_bytes, 70 * M);
    drop(started);
    assert_eq!(manager.snapshot().reserved_bytes, 0);
}

#[test]
fn a_minimum_that_an_idle_task_holds_fails_within_the_timeout_and_lets_a_smaller_one_start() {
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let (cursor, stepping) = (query(&manager, "cursor", 60), query(&manager, "stepping", 0));
    let (large, small) = (Waiting::on(start(60)), Waiting::on(start(30)));
    for seconds in 0..=60 {
        assert!(seconds > 50 || !large.is_woken(), "at {seconds} s");
        // Short requests come and go, and could not make the room.
        let _request = query(&manager, "request", 1);
        (0..10).for_each(|_| drop(stepping.try_reserve(M).unwrap()));
        manager.0.arbiter.arbitrate_at(after(seconds));
    }
    let error = large.outcome().unwrap_err();
    assert_eq!(error.limit_report().unwrap().top_holders[0].task_id, cursor.id());
    assert!(small.outcome().is_ok() && cursor.cancellation().is_none());
}

#[test]
fn nobody_waits_for_more_than_a_second_for_what_ended_tasks_hold() {
    // One ended task, and so many that most are no longer listed.
    for (tasks, bytes) in [(1, 80 * M), (1024, 80 << 10)] {
        let manager = manager();
        let leave = |_| query(&manager, "ended", 0).in_scope(|| crate::hook::charge(bytes));
        let blocks: Vec<_> = (0..tasks).map(leave).collect();
        let asker = query(&manager, "asker", 0);
        let mut queued = Box::pin(manager.task(TaskKind::Query, "q").minimum(30 * M).start_async());
        let mut reserving = asker.reserve(30 * M);
        let failed = (queued.as_mut().now_or_never(), (&mut reserving).now_or_never());
        manager.0.arbiter.arbitrate_at(after(1));
        assert!(failed.0.unwrap_or_else(|| at_once(queued)).is_err());
        assert!(failed.1.unwrap_or_else(|| at_once(reserving)).is_err());
        blocks.into_iter().for_each(|owner| crate::hook::credit(owner, bytes));
        assert_eq!(manager.used_bytes(), 0);
    }
}

#[test]
fn a_minimum_does_not_queue_for_the_tracker_of_an_ended_task_that_has_an_heir() {
    let manager = manager();
    let heir = task(&manager, TaskKind::Global, "cache", 0);
    let ended =
        manager.task(TaskKind::Query, "q").leftovers_to(&heir).start().unwrap().tracker("t");
    ended.consume(80 * M);
    assert!(at_once(manager.task(TaskKind::Query, "q").minimum(30 * M).start_async()).is_err());
}

#[test]
fn a_last_resort_is_asked_when_the_ordinary_holder_stalls() {
    let manager = manager();
    let [stalled, filter, asker] = [60, 40, 0].map(|mib| query(&manager, "q", mib));
    let (ordinary, last_resort) = (offer(&stalled, 60), offer(&filter, 40));
    last_resort.set_last_resort();
    let waiting = waits(&asker, 10);
    manager.0.arbiter.arbitrate_at(after(29));
    assert!(ordinary.request().is_some() && last_resort.request().is_none());
    manager.0.arbiter.arbitrate_at(after(30));
    assert!(last_resort.request().is_some());
    filter.release(40 * M);
    last_resort.finish(0);
    assert!(waiting.outcome().is_ok() && stalled.cancellation().is_none());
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
