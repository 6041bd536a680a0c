//! Very many waiters or threads. The work is counted, not timed.

use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;

use crate::testing::*;
use crate::{GroupSettings, MemoryManager, TaskKind};

const CROWD: usize = 20_000;

/// How many waiters `work` has rounds look at, for each of the crowd.
fn visits_each(manager: &MemoryManager, work: impl FnOnce()) -> usize {
    let visits = || manager.0.arbiter.visits.load(Relaxed);
    let before = visits();
    work();
    (visits() - before) / CROWD
}

#[test]
fn each_of_a_crowd_of_reservations_is_served_in_order_with_a_few_visits() {
    let manager = manager();
    let holder = query(&manager, "holder", 100);
    let visits = visits_each(&manager, || {
        let tasks = (0..CROWD).map(|_| query(&manager, "q", 0));
        let line: Vec<_> = tasks.map(|task| (waits(&task, 60), task)).collect();
        manager.0.arbiter.arbitrate_at(after(1));
        drop(holder);
        line.into_iter().for_each(|(waiting, _task)| drop(waiting.outcome().unwrap()));
    });
    assert!(visits <= 12, "{visits}");
}

#[test]
fn each_of_a_crowd_of_queued_tasks_starts_in_order_with_a_few_visits() {
    for (max_concurrency, minimum_mib) in [(Some(1), 0), (None, 60)] {
        let manager = manager();
        let settings = GroupSettings { max_concurrency, ..Default::default() };
        let group = manager.create_group("g", settings).unwrap();
        let start = || manager.task(TaskKind::Query, "q").group(&group).minimum(minimum_mib * M);
        let first = start().start().unwrap();
        let visits = visits_each(&manager, || {
            let queue: Vec<_> = (0..CROWD).map(|_| Waiting::on(start().start_async())).collect();
            drop(first);
            queue.into_iter().for_each(|waiting| drop(waiting.outcome().unwrap()));
        });
        assert!(visits <= 12, "{visits}");
    }
}

#[test]
fn one_round_of_the_collector_spills_for_a_crowd_or_fails_all_of_it() {
    let manager = manager();
    let cache = task(&manager, TaskKind::Global, "cache", 100);
    let revocable = offer(&cache, 100);
    let tasks: Vec<_> = (0..CROWD).map(|_| query(&manager, "q", 0)).collect();
    let line: Vec<_> = tasks.iter().map(|task| waits(task, 10)).collect();
    assert!(manager.0.arbiter.is_full_round_due() && revocable.request().is_none());
    manager.0.arbiter.arbitrate_at(after(0));
    assert!(revocable.request().is_some());

    // The first gets what is freed, though it has claimed that, with no help from the collector.
    cache.release(10 * M);
    revocable.finish(0);
    let mut line = line.into_iter();
    line.next().unwrap().outcome().map(|_room| cache.consume(10 * M)).unwrap();
    let visits = visits_each(&manager, || manager.0.arbiter.arbitrate_at(after(0)));
    assert!(visits <= 4, "{visits}");
    line.for_each(|waiting| assert!(waiting.outcome().is_err()));
}

#[test]
fn steps_within_a_lease_take_no_lock_and_write_no_shared_counter_while_a_task_is_queued() {
    const THREADS: usize = 64;
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let (_holder, running) = (at_once(start(50)).unwrap(), query(&manager, "running", 0));
    let queued = Waiting::on(start(60));
    let (arbiter, barrier) = (&manager.0.arbiter, Barrier::new(THREADS + 1));
    let counts = || (arbiter.updates.load(Relaxed), arbiter.root.account.writes.load(Relaxed));
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                let (tracker, mut rows) = (running.tracker("operator"), 0);
                let revocable = tracker.revocable();
                let mut steps = |count| {
                    for _ in 0..count {
                        let _room = at_once(tracker.reserve(64 << 10)).unwrap();
                        rows += 1;
                        revocable.set_bytes(rows);
                    }
                };
                steps(10);
                barrier.wait();
                barrier.wait();
                steps(1000);
                barrier.wait();
                barrier.wait();
            });
        }
        barrier.wait();
        let before = counts();
        barrier.wait();
        barrier.wait();
        let after = counts();
        barrier.wait();
        assert_eq!(before, after);
    });
    assert!(!queued.is_woken());
}

#[test]
fn steps_that_keep_what_they_allocate_take_no_lock_while_a_task_is_queued() {
    let manager = manager();
    let start = |mib| manager.task(TaskKind::Query, "q").minimum(mib * M).start_async();
    let (_holder, running) = (at_once(start(50)).unwrap(), query(&manager, "running", 0));
    let (_queued, tracker) = (Waiting::on(start(60)), running.tracker("operator"));
    let updates_after = |steps| {
        for _ in 0..steps {
            let _room = at_once(tracker.reserve(64 << 10)).unwrap();
            tracker.consume(10 << 10);
        }
        manager.0.arbiter.updates.load(Relaxed)
    };
    assert_eq!(updates_after(10), updates_after(1000));
    assert_eq!(running.used_bytes(), 10_100 << 10);
}

#[test]
fn leases_change_no_figure_and_no_decision() {
    // The same script runs on one scope, which gets a lease, and on a model that has none.
    let mut rng = memweir_testing::seeded_rng();
    let manager = manager();
    let (task, rival) = (query(&manager, "task", 0), query(&manager, "rival", 0));
    let (mut used_bytes, mut held) = (0, None);
    for _ in 0..20_000 {
        let bytes = rng.usize(..M);
        match (rng.u8(..10), &mut held) {
            (0..6, None) => held = Some((task.try_reserve(bytes).unwrap(), bytes)),
            (0..6, Some(_)) => held = None,
            (6, held) if used_bytes < 50 * M => {
                task.consume(bytes);
                used_bytes += bytes;
                held.iter_mut().for_each(|(_, unspent)| *unspent = unspent.saturating_sub(bytes));
            }
            (7, None) => task.release(std::mem::take(&mut used_bytes)),
            (8, held) if rng.u8(..8) == 0 => {
                let room_bytes =
                    100 * M - used_bytes - held.as_ref().map_or(0, |(_, unspent)| *unspent);
                assert!(
                    rival.try_reserve(room_bytes).is_ok()
                        && rival.try_reserve(room_bytes + 1).is_err()
                );
            }
            _ => {}
        }
    }
}
