//! What holding a limit costs.

use std::hint::black_box;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use memweir::snapshot::TaskState;
use memweir::{GroupSettings, MemTracker, Runtime};

use crate::board::{Board, median, time_text, timed};

const HELD: usize = 256;
const TASKS: usize = 10_000;

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("limits") {
        return;
    }
    let making = ("memweir", Box::new(|rounds| reservations(scope, rounds).0) as _);
    board.compare("a reservation that fits", HELD, vec![making]);
    let release = ("memweir", Box::new(|rounds| reservations(scope, rounds).1) as _);
    board.compare("  its release", HELD, vec![release]);
    let two_threads = |rounds| {
        let barrier = std::sync::Barrier::new(2);
        let work = || (barrier.wait(), reservations(scope, rounds).0).1;
        std::thread::scope(|threads| {
            let other = threads.spawn(work);
            work().max(other.join().expect("it does not panic"))
        })
    };
    let work = "a reservation from two threads, in one scope";
    board.compare(work, HELD, vec![("memweir", Box::new(two_threads))]);
    for (work, each) in [
        ("each of 100,000 waiting reservations", waiting_reservations as fn(usize) -> Duration),
        ("each of 100,000 tasks in a group's queue", queued_tasks),
        ("each of 100,000 tasks with leftovers", leftovers),
    ] {
        let seconds = |count: usize, runs| {
            median((0..runs).map(|_| each(count).as_secs_f64() / count as f64).collect())
        };
        let (many, few) = (seconds(100_000, board.rounds()), seconds(100, 101));
        let peer = format!("of 100: {}", time_text(few));
        board.add(work, time_text(many), peer, many / few);
    }
    board.compare("a Full GC over 10,000 tasks", 1, vec![("memweir", Box::new(full_collections))]);
}

/// The time to make the reservations, and the time to drop them.
fn reservations(scope: &MemTracker, rounds: u64) -> (Duration, Duration) {
    let (mut held, mut making, mut dropping) =
        (Vec::with_capacity(HELD), Duration::ZERO, Duration::ZERO);
    for _ in 0..rounds {
        making += timed(|| {
            held.extend((0..HELD).map(|_| scope.try_reserve(black_box(64 << 10)).expect("it fits")))
        });
        dropping += timed(|| held.clear());
    }
    (making, dropping)
}

fn with_budget(budget_bytes: usize) -> Runtime {
    let one_at_a_time = GroupSettings { max_concurrency: Some(1), ..Default::default() };
    let builder = Runtime::builder().budget(budget_bytes).manual_counting(true).spill(false);
    builder.group("one at a time", one_at_a_time).build().expect("these settings work")
}

/// Tasks start and wait for memory that only one can have, and are then served in turn.
fn waiting_reservations(count: usize) -> Duration {
    let runtime = with_budget(100 << 20);
    let start = || runtime.query("q").start().expect("nothing queues");
    let holder = start();
    holder.consume(100 << 20);
    timed(|| {
        let wait = |_| {
            let task = start();
            let mut reserving = task.reserve(60 << 20);
            assert!((&mut reserving).now_or_never().is_none());
            (reserving, task)
        };
        let line: Vec<_> = (0..count).map(wait).collect();
        drop(holder);
        line.into_iter().for_each(|(reserving, _task)| drop(block_on(reserving).expect("it fits")));
    })
}

fn queued_tasks(count: usize) -> Duration {
    let runtime = with_budget(100 << 20);
    let group = runtime.group("one at a time").expect("it was set");
    let first = runtime.query("q").group(group).start().expect("nothing queues");
    timed(|| {
        let queue = |_| {
            let mut starting = Box::pin(runtime.query("q").group(group).start_async());
            assert!(starting.as_mut().now_or_never().is_none());
            starting
        };
        let queue: Vec<_> = (0..count).map(queue).collect();
        drop(first);
        queue.into_iter().for_each(|starting| drop(block_on(starting).expect("it starts")));
    })
}

/// Each task leaves one chunk behind.
fn leftovers(count: usize) -> Duration {
    let (runtime, mut blocks) = (with_budget(1 << 30), Vec::with_capacity(count));
    let allocate = || memweir::Allocator.allocate(std::alloc::Layout::new::<[u8; 4096]>());
    let leave = |_| runtime.query("q").start().expect("nothing queues").in_scope(allocate);
    timed(|| blocks.extend((0..count).map(leave)))
}

/// Each collection samples, purges, looks for revocable memory and cancels one task.
fn full_collections(rounds: u64) -> Duration {
    let runtime = Runtime::builder()
        .manual_counting(true)
        .spill(false)
        .build()
        .expect("default settings work");
    let start = |number| {
        let query = runtime.query(format!("query {number}")).start().expect("nothing queues");
        query.consume(16 << 10);
        (query.revocable(), query)
    };
    let _tasks: Vec<_> = (0..TASKS).map(start).collect();
    let _their_memory = black_box(vec![1u8; TASKS * (16 << 10)]);
    runtime.set_limit(1 << 20).expect("any limit may be set");
    let resident_bytes = runtime.snapshot().process.expect("the process is watched").resident_bytes;
    runtime.set_limit(resident_bytes - (100 << 20)).expect("any limit may be set");

    let time = timed(|| (0..rounds).for_each(|_| runtime.collect()));
    let cancelled =
        runtime.snapshot().tasks.iter().filter(|task| task.state == TaskState::Cancelled).count();
    assert!(cancelled as u64 >= rounds, "{cancelled} tasks were cancelled in {rounds} collections");
    time
}
