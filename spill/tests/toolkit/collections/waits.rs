//! Collections whose memory another task holds for a while.

use std::thread::{self, ScopedJoinHandle};

use memweir_spill::Task;
use memweir_spill::collections::CollectionsExt;
use memweir_tracker::{Reservation, TaskState};

use super::{filled, sort_all};
use crate::support::{KIB, MIB, Rig};

/// A task that holds all that `task` has left, but for `spared_bytes`.
fn rival(rig: &Rig, task: &Task, spared_bytes: usize) -> (Reservation, Task) {
    let rival = rig.task_without_store("rival");
    (rival.try_reserve(rig.free_bytes(&[task]) - spared_bytes).unwrap(), rival)
}

#[track_caller]
fn await_pause<R>(rig: &Rig, thread: &ScopedJoinHandle<'_, R>) {
    while !rig.manager.snapshot().tasks.iter().any(|task| task.state == TaskState::Paused) {
        assert!(!thread.is_finished(), "it did not wait");
        thread::yield_now();
    }
}

#[test]
fn a_small_queue_in_the_last_tenth_is_read_when_nothing_is_free() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task();
    let (queue, _first) = (task.queue(), rival(&rig, &task, 300 * KIB));
    (0..10_000u32).for_each(|n| queue.push(n).unwrap());
    rig.store.wait_idle();
    let rest = task.tracker("rest");
    let _rest: Vec<_> = std::iter::from_fn(|| rest.try_reserve(KIB).ok()).collect();
    assert!(std::iter::from_fn(|| queue.pop().unwrap()).eq(0..10_000));
}

#[test]
fn a_sorter_that_cannot_spill_waits_for_the_blocks_of_a_run() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task_without_store("in memory");
    let input: Vec<_> = (0..46_000).map(|n| [n, 0, 0, u64::MAX]).collect();
    let sorter = filled(task.sorter(), &input[..43_000]);
    let rival = rival(&rig, &task, 256 * KIB);
    thread::scope(|scope| {
        let sort = scope.spawn(|| sort_all(sorter, input[43_000..].iter().copied()));
        await_pause(&rig, &sort);
        drop(rival);
        assert!(sort.join().unwrap().unwrap() == input);
    });
    rig.assert_clean(task);
}

#[test]
fn a_consumer_frees_the_memory_that_a_producer_waits_for() {
    let rig = Rig::new(4 * MIB);
    let task = rig.task_without_store("in memory");
    let (queue, _rival) = (task.queue(), rival(&rig, &task, 512 * KIB));
    let item = |n: usize| format!("{n:1500}");
    thread::scope(|scope| {
        let producer = scope.spawn(|| (0..500).for_each(|n| queue.push(item(n)).unwrap()));
        await_pause(&rig, &producer);
        (0..250).for_each(|n| assert_eq!(queue.pop().unwrap(), Some(item(n))));
    });
    assert!(std::iter::from_fn(|| queue.pop().unwrap()).eq((250..500).map(item)));
}
