//! Tasks that wait for their host: what they lend, and who waits for them.

use std::task::{Context, Poll, Waker};

use crate::testing::*;
use crate::{MemoryError, MemoryManager, Task, TaskKind, Worker};

fn start(
    manager: &MemoryManager,
    mib: usize,
) -> impl Future<Output = Result<Task, MemoryError>> + use<> {
    manager.task(TaskKind::Query, "cursor").flexible_minimum(2 * M..=mib * M).start_async()
}

/// A task that nobody has read yet.
fn cursor(manager: &MemoryManager, mib: usize) -> (Task, Worker) {
    let task = at_once(start(manager, mib)).unwrap();
    let consumer = task.consumer();
    (task, consumer)
}

fn leave_pending(worker: &Worker) {
    assert!(worker.poll(&Context::from_waker(Waker::noop()), |_| Poll::<()>::Pending).is_pending());
}

#[test]
fn an_unread_task_lends_its_minimums_and_gets_exactly_those_back() {
    let manager = manager();
    let (task, consumer) = cursor(&manager, 60);
    let operator = task.tracker("operator");
    let _minimum = at_once(operator.hold_minimum(30 * M)).unwrap();
    operator.consume(10 * M);
    leave_pending(&consumer);
    let neighbour = query(&manager, "neighbour", 0);
    let waiting = waits(&neighbour, 90);
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(!waiting.is_woken() && !task.has_lent_minimum(), "its consumer is waiting for it");

    consumer.resume(Waker::noop()).wake();
    consumer.idle();
    manager.0.arbiter.arbitrate_at(after(1));
    let room = waiting.outcome().unwrap();
    assert_eq!((task.reserved_bytes(), task.has_lent_minimum()), (0, true));

    leave_pending(&consumer);
    let recalling = task.clone();
    let recall = Waiting::on(async move { recalling.recall_minimum().await });
    drop(room);
    recall.outcome().unwrap();
    assert_eq!((operator.reserved_bytes(), task.reserved_bytes()), (20 * M, 50 * M));
    assert_eq!((manager.snapshot().reserved_bytes, task.has_lent_minimum()), (50 * M, false));
}

#[test]
fn a_workspace_is_lent_only_after_its_holder_has_spilled() {
    let manager = manager();
    let (task, _consumer) = cursor(&manager, 60);
    let instance = task.tracker("instance");
    let (state, workspace) = (instance.tracker("state"), instance.tracker("workspace"));
    let _minimum = at_once(workspace.hold_minimum(30 * M)).unwrap();
    let holder = state.revocable();
    state.consume(M);
    holder.set_bytes(M);
    let neighbour = query(&manager, "neighbour", 0);
    let waiting = waits(&neighbour, 90);
    manager.0.arbiter.arbitrate_at(after(10));
    assert_eq!((holder.request(), workspace.reserved_bytes()), (Some(M), 30 * M));
    state.release(M);
    holder.finish(0);
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_minimum_that_ends_while_it_is_lent_leaves_nothing_behind() {
    let manager = manager();
    let (task, consumer) = cursor(&manager, 60);
    let operator = task.tracker("operator");
    let minimum = at_once(operator.hold_minimum(30 * M)).unwrap();
    let neighbour = query(&manager, "neighbour", 0);
    let reserving = neighbour.reserve(100 * M);
    let mut reserving = std::pin::pin!(reserving);
    let first = reserving.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    manager.0.arbiter.arbitrate_at(after(1));
    assert!(task.has_lent_minimum());
    drop(minimum);
    at_once(task.recall_minimum()).unwrap();
    drop((first.is_pending().then(|| at_once(reserving)), first));
    at_once(task.recall_minimum()).unwrap();
    assert_eq!((operator.reserved_bytes(), manager.snapshot().reserved_bytes), (0, 60 * M));
    drop((task, consumer));
    assert_eq!(manager.snapshot().reserved_bytes, 0);
}

#[test]
fn no_task_starts_ahead_of_one_that_has_woken_and_is_owed_its_minimum() {
    let manager = manager();
    let (first, consumer) = cursor(&manager, 60);
    let second = Waiting::on(start(&manager, 60));
    manager.0.arbiter.arbitrate_at(after(1));
    let second = second.outcome().unwrap();
    leave_pending(&consumer);
    at_once(first.recall_minimum()).unwrap();
    let third = Waiting::on(start(&manager, 10));
    drop(second);
    let _third = third.outcome().unwrap();
    assert_eq!(first.reserved_bytes(), 60 * M);
}

#[test]
fn a_minimum_is_halved_to_what_an_unread_task_leaves_and_nobody_waits_for_that() {
    let manager = manager();
    let (unread, _consumer) = cursor(&manager, 10);
    unread.consume(80 * M);
    let queued = Waiting::on(start(&manager, 60));
    manager.0.arbiter.arbitrate_at(after(1));
    assert!(!queued.is_woken(), "it may only be pausing, and would have no room to go on in");
    manager.0.arbiter.arbitrate_at(after(10));
    let task = queued.outcome().unwrap();
    assert_eq!(task.minimum_bytes(), 15 * M);

    let waiting = waits(&task, 30);
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(waiting.outcome().is_err() && unread.cancellation().is_none());
}

#[test]
fn a_task_whose_input_is_pending_is_stuck_only_if_that_waits_for_memory() {
    let manager = manager();
    let task = manager.task(TaskKind::Query, "task").limit(10 * M).start().unwrap();
    task.consume(10 * M);
    let scan = task.tracker("scan");
    let input = scan.input();
    leave_pending(&input);
    let waiting = waits(&task, 1);
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(!waiting.is_woken());
    let _scanning = Waiting::on(scan.reserve(M));
    manager.0.arbiter.arbitrate_at(after(20));
    assert!(waiting.outcome().is_err());
}

#[test]
fn a_flexible_minimum_covers_nothing_while_the_limit_is_below_it() {
    let manager = manager();
    let task = at_once(start(&manager, 60)).unwrap();
    manager.set_limit(30 * M).unwrap();
    at_once(task.recall_minimum()).unwrap();
    assert!(task.try_reserve(31 * M).is_err() && task.try_reserve(30 * M).is_ok());
    manager.set_limit(100 * M).unwrap();
    at_once(task.recall_minimum()).unwrap();
    assert_eq!(task.reserved_bytes(), 60 * M);
}

#[test]
fn work_ahead_of_a_consumer_that_is_away_never_times_out() {
    let manager = manager();
    let (unread, _consumer) = cursor(&manager, 10);
    let neighbour = query(&manager, "neighbour", 80);
    let waiting = waits(&unread, 50);
    for seconds in [1, 1000, 2000] {
        manager.0.arbiter.arbitrate_at(after(seconds));
    }
    assert!(unread.cancellation().is_none() && neighbour.cancellation().is_none());
    drop(neighbour);
    assert!(waiting.outcome().is_ok());
}

#[test]
fn a_nested_task_that_cannot_fit_beside_its_outer_one_fails_long_before_the_timeout() {
    let manager = manager();
    let (outer, consumer) = cursor(&manager, 10);
    outer.consume(80 * M);
    let table = outer.tracker("table");
    let (input, inner) = (table.input(), table.in_scope(|| at_once(start(&manager, 2))).unwrap());
    [&consumer, &input].into_iter().for_each(leave_pending);
    let waiting = waits(&inner, 50);
    manager.0.arbiter.arbitrate_at(after(10));
    assert!(waiting.outcome().is_err() && outer.cancellation().is_none());
}
