//! What holding a limit costs.

use std::hint::black_box;
use std::time::Duration;

use memweir::{MemTracker, Runtime, TaskState};

use crate::board::{Board, looped, timed};

const TASKS: usize = 10_000;

pub fn run(board: &mut Board, scope: &MemTracker) {
    if !board.wants("limits") {
        return;
    }
    let reserve = looped("memweir", || {
        drop(black_box(scope.try_reserve(black_box(64 << 10))).expect("it fits"))
    });
    board.bound("a reservation that fits, and its release", 1, Duration::from_nanos(50), reserve);
    board.bound(
        "a Full GC over 10,000 tasks",
        1,
        Duration::from_millis(10),
        ("memweir", Box::new(full_collections)),
    );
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
