use std::sync::{Barrier, mpsc};

use memweir::rayon::{TrackedParallelExt, join, pool};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::*;

type Numbered = (usize, Vec<u8>);

#[test]
fn every_stage_of_a_tracked_iterator_is_charged() {
    let runtime = runtime();
    let task = limited(&runtime, 64);
    let shared = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    let numbers = || (0..20usize).into_par_iter();
    let numbered = |number| (number, block(1));
    let shapes: [&(dyn Fn() -> Vec<Numbered> + Sync); 5] = [
        &|| numbers().map(numbered).tracked(&task).collect(),
        &|| numbers().tracked(&task).map(numbered).collect(),
        &|| numbers().filter(|_| true).map(numbered).tracked(&task).collect(),
        &|| numbers().tracked(&task).enumerate().map(|(index, _)| numbered(index)).collect(),
        &|| {
            let lists = numbers().map(|number| vec![numbered(number)]).tracked(&task);
            lists.reduce(Vec::new, |left, right| [left, right].concat())
        },
    ];
    for shape in shapes {
        let blocks = shared.install(shape);
        assert!(blocks.iter().map(|(number, _)| *number).eq(0..20));
        assert_eq!(task.used_bytes() / MIB, 20);
    }
}

#[test]
fn a_checkpoint_ends_a_parallel_loop() {
    let runtime = runtime();
    let task = limited(&runtime, 8);
    let shared = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    let blocks = (0..200).into_par_iter().map(|_| task.checkpoint().map(|()| block(1)));
    let outcome: Result<Vec<_>, _> = shared.install(|| blocks.tracked(&task).collect());
    assert_own_limit(&outcome.map(drop).unwrap_err());
    assert!(task.peak_bytes() < 13 * MIB);
}

/// `fork` runs two halves on a pool of two threads. One half holds its thread until a stranger's job
/// has run, so only the thread that waits for that half can have run the job.
fn charged_to_the_waiter(fork: impl Fn(&Task, &(dyn Fn(usize) + Sync)) + Sync) -> usize {
    let runtime = runtime();
    let task = limited(&runtime, 64);
    let shared = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let both_started = Barrier::new(2);
    let half = |side| {
        both_started.wait();
        if side == 1 {
            let (sender, receiver) = mpsc::channel();
            shared.spawn(move || sender.send(block(40)).unwrap());
            receiver.recv().unwrap();
        }
    };
    shared.install(|| task.in_scope(|| fork(&task, &half)));
    task.peak_bytes() / MIB
}

#[test]
fn a_thread_that_waits_is_not_charged_for_the_job_that_it_steals() {
    assert_eq!(charged_to_the_waiter(|_, half| _ = rayon::join(|| half(0), || half(1))), 40);
    assert_eq!(charged_to_the_waiter(|_, half| _ = join(|| half(0), || half(1))), 0);
    let iterate = |task: &Task, half: &(dyn Fn(usize) + Sync)| {
        (0..2).into_par_iter().tracked(task).for_each(half);
    };
    assert_eq!(charged_to_the_waiter(iterate), 0);
}

#[test]
fn both_halves_of_a_join_are_charged() {
    let runtime = runtime();
    let task = limited(&runtime, 64);
    let _blocks = task.in_scope(|| join(|| block(3), || join(|| block(5), || block(7))));
    assert_eq!(task.used_bytes() / MIB, 15);
}

#[test]
fn a_pool_of_its_own_charges_a_task_for_plain_nested_rayon() {
    let runtime = runtime();
    let task = limited(&runtime, 64);
    let own = pool(&task, 3).unwrap();
    let library = || (0..4).into_par_iter().flat_map(|_| (0..5).into_par_iter().map(|_| block(1)));
    let _blocks: Vec<_> = own.install(|| library().collect());
    assert_eq!(task.used_bytes() / MIB, 20);
    drop(task);
    assert!(runtime.active_tasks().is_empty());
}
