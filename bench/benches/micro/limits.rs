//! What holding a limit costs.

use std::hint::black_box;
use std::time::Duration;

use memweir::snapshot::TaskState;
use memweir::{MemTracker, Runtime};

use crate::board::{Board, Target, timed};

const HELD: usize = 256;
const TASKS: usize = 10_000;

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("limits") {
        return;
    }
    let work = "a reservation that fits";
    board.bound(
        work,
        HELD,
        Duration::from_nanos(50),
        ("memweir", Box::new(|rounds| reservations(scope, rounds).0)),
    );
    let release = ("memweir", Box::new(|rounds| reservations(scope, rounds).1) as _);
    let seconds = board.compare("its release", HELD, Target::None, vec![release]).ours;
    board.note("  its release", seconds);
    board.bound(
        "a Full GC over 10,000 tasks",
        1,
        Duration::from_millis(10),
        ("memweir", Box::new(full_collections)),
    );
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
