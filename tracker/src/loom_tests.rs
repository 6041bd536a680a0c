//! Models of the real code under loom, which `scripts/loom.sh` runs.
//!
//! There is no collector here to make up for a lost wake-up, so loom reports one as a deadlock.

use loom::thread::{self, JoinHandle};

use crate::handle::block_on;
use crate::hook::{self, Owner};
use crate::{MemoryManager, Settings, Task, TaskKind};

/// Loom's own stacks are too small for a round.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// Runs `scenario` under a budget of 100 bytes, and checks that it leaves nothing behind.
fn model(scenario: fn(&MemoryManager)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(4));
    builder.max_branches = 100_000;
    builder.check(move || {
        let run = spawn(move || {
            let settings = Settings { budget: Some(100.into()), ..Default::default() };
            let manager = MemoryManager::without_collector(settings, None, None).unwrap();
            // Loom takes the first use of a global for a write, which would order the threads.
            assert_eq!(manager.used_bytes(), 0);
            scenario(&manager);
            assert_eq!(
                (manager.used_bytes(), manager.0.arbiter.root.account.committed_bytes()),
                (0, 0)
            );
            drop(manager);
            assert_eq!(hook::live_owners(), 0);
        });
        run.join().unwrap();
    });
}

fn query(manager: &MemoryManager) -> Task {
    manager.task(TaskKind::Query, "q").start().unwrap()
}

fn with_counters<R>(work: impl FnOnce() -> R) -> R {
    assert!(hook::attach_thread().is_some());
    let result = work();
    hook::detach_thread();
    result
}

#[test]
fn an_id_is_not_reused_while_a_free_is_on_its_way() {
    model(|manager| {
        let task = query(manager);
        let old = task.tracker("old");
        let owner = old.in_scope(|| hook::charge(8));
        let freeing = spawn(move || with_counters(|| hook::credit(owner, 8)));
        drop(old);
        let new = task.tracker("new");
        let block = new.in_scope(|| hook::charge(5));
        freeing.join().unwrap();
        assert_eq!((new.used_bytes(), new.peak_bytes(), task.used_bytes()), (5, 5, 5));
        hook::credit(block, 5);
    });
}

#[test]
fn guards_on_two_threads_leave_no_pin_behind() {
    model(|manager| {
        let task = query(manager);
        let theirs = task.clone();
        let nest = |task: &Task| drop((task.enter(), task.enter()));
        let other = spawn(move || nest(&theirs));
        nest(&task);
        drop(task);
        other.join().unwrap();
    });
}

#[test]
fn batches_add_up_when_one_thread_frees_what_another_has_not_flushed() {
    model(|manager| {
        let task = query(manager);
        with_counters(|| {
            let entered = task.enter();
            let blocks: [Owner; 2] = [hook::charge(8), hook::charge(16)];
            let freeing = spawn(move || with_counters(|| hook::credit(blocks[0], 8)));
            drop(entered);
            freeing.join().unwrap();
            assert_eq!(task.handle.scope.account.flushed_bytes(), 16);
            hook::credit(blocks[1], 16);
            assert_eq!(task.used_bytes(), 0);
        });
    });
}

#[test]
fn a_reader_never_counts_a_large_block_twice() {
    model(|manager| {
        let task = query(manager);
        let theirs = task.clone();
        let allocating = spawn(move || with_counters(|| theirs.in_scope(|| hook::charge(4096))));
        assert!([0, 4096].contains(&task.used_bytes()));
        hook::credit(allocating.join().unwrap(), 4096);
    });
}

#[test]
fn a_free_and_the_end_of_a_reservation_leave_nothing_reserved() {
    model(|manager| {
        let task = query(manager);
        let reserved = task.try_reserve(50).unwrap();
        let owner = task.in_scope(|| hook::charge(30));
        let freeing = spawn(move || hook::credit(owner, 30));
        drop(reserved);
        freeing.join().unwrap();
        assert_eq!(task.handle.scope.account.committed_bytes(), 0);
    });
}

#[test]
fn of_two_reservations_that_do_not_fit_together_at_most_one_is_granted() {
    model(|manager| {
        let (a, b) = (query(manager), query(manager));
        let rival = spawn(move || b.try_reserve(60));
        let (ours, theirs) = (a.try_reserve(60), rival.join().unwrap());
        assert!(ours.is_err() || theirs.is_err());
    });
}

#[test]
fn a_dropped_reservation_wakes_the_waiter_and_costs_no_task() {
    model(|manager| {
        let (holder, asker) = (query(manager), query(manager));
        let held = holder.try_reserve(60).unwrap();
        let dropping = spawn(move || drop(held));
        assert!(asker.reserve_blocking(60).is_ok());
        dropping.join().unwrap();
    });
}

#[test]
fn a_request_wakes_the_holder_and_its_spill_wakes_the_waiter() {
    model(|manager| {
        let task = manager.task(TaskKind::Query, "q").limit(80).start().unwrap();
        task.consume(70);
        let (holder, revocable) = (task.clone(), task.revocable());
        revocable.set_bytes(70);
        let spilling = spawn(move || {
            block_on(std::future::poll_fn(|cx| revocable.poll_request(cx)));
            holder.release(70);
            revocable.finish(0);
        });
        assert!(task.reserve_blocking(40).is_ok());
        spilling.join().unwrap();
    });
}

#[test]
fn a_cancellation_wakes_the_waiter() {
    model(|manager| {
        let (holder, asker) = (query(manager), query(manager));
        holder.consume(60);
        let handle = asker.clone();
        let cancelling = spawn(move || handle.cancel("stop"));
        assert!(asker.reserve_blocking(60).is_err());
        cancelling.join().unwrap();
    });
}

#[test]
fn a_wait_that_is_dropped_as_it_is_granted_gives_the_grant_back() {
    model(|manager| {
        let (holder, asker) = (query(manager), query(manager));
        let held = holder.try_reserve(60).unwrap();
        let dropping = spawn(move || drop(held));
        drop(futures::FutureExt::now_or_never(asker.reserve(60)));
        dropping.join().unwrap();
        assert_eq!(asker.reserved_bytes(), 0);
    });
}

#[test]
fn two_tasks_that_wait_for_each_other_lose_exactly_one() {
    model(|manager| {
        let (a, b) = (query(manager), query(manager));
        a.consume(50);
        b.consume(40);
        let finish = |task: Task| {
            let finished = task.reserve_blocking(30).is_ok();
            task.set_bytes(0);
            finished
        };
        let other = spawn(move || finish(b));
        assert_eq!((finish(a), other.join().unwrap()), (false, true));
    });
}

#[test]
fn a_worker_that_frees_and_parks_does_not_fail_its_task() {
    model(|manager| {
        let task = manager.task(TaskKind::Query, "q").limit(80).start().unwrap();
        let (owner, worker) = (task.in_scope(|| hook::charge(70)), task.worker());
        let working = spawn(move || {
            worker.resume(std::task::Waker::noop());
            hook::credit(owner, 70);
            worker.park();
            worker
        });
        assert!(task.reserve_blocking(40).is_ok());
        working.join().unwrap();
    });
}

#[test]
fn a_free_that_is_claimed_as_its_thread_flushes_is_credited_once() {
    model(|manager| {
        let task = query(manager);
        let owner = task.in_scope(|| hook::charge(16));
        let freeing =
            spawn(move || with_counters(|| [8, 4].map(|bytes| hook::credit(owner, bytes))));
        crate::account::claim_frees();
        freeing.join().unwrap();
        assert_eq!(task.handle.scope.account.flushed_bytes(), 4);
        hook::credit(owner, 4);
    });
}

#[test]
fn a_block_that_is_freed_as_it_passes_to_an_heir_is_credited_once() {
    model(|manager| {
        let heir = query(manager);
        let task = manager.task(TaskKind::Query, "q").leftovers_to(&heir).start().unwrap();
        let owner = task.in_scope(|| hook::charge(12));
        let freeing = spawn(move || hook::credit(owner, 8));
        drop(task);
        freeing.join().unwrap();
        assert_eq!((heir.used_bytes(), manager.used_bytes()), (4, 4));
        hook::credit(owner, 4);
    });
}

#[test]
fn a_reservation_that_ends_into_a_lease_still_wakes_the_waiter() {
    model(|manager| {
        let (holder, asker) = (query(manager), query(manager));
        (0..2).for_each(|_| drop(holder.try_reserve(60).unwrap()));
        let stepping = spawn(move || {
            drop(holder.try_reserve(60));
            holder
        });
        assert!(asker.reserve_blocking(60).is_ok());
        stepping.join().unwrap();
    });
}
