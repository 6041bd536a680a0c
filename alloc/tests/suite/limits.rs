//! Limits act on plain `Vec`s, at safe points.

use std::sync::Barrier;
use std::thread;

use memweir_tracker::{Limit, MemoryError, Task, TaskKind};

use crate::common::{M, manager, query};

/// Grows until a safe point fails. It gives up far past any limit here, so that a test can fail.
fn leak(task: &Task, safe_point: impl Fn() -> Result<(), MemoryError>) -> MemoryError {
    let _entered = task.enter();
    let mut leaked = Vec::new();
    for _ in 0..4000 {
        leaked.push(Vec::<u8>::with_capacity(64 << 10));
        if let Err(error) = safe_point() {
            return error;
        }
    }
    panic!("the leak was never stopped");
}

#[test]
fn many_threads_that_pass_a_limit_together_each_get_an_error() {
    let manager = manager(100);
    let task = manager.task(TaskKind::Query, "q").limit(8 * M).start().unwrap();
    let start = Barrier::new(8);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                let error = leak(&task, || task.checkpoint());
                assert_eq!(error.limit_report().unwrap().limit, Limit::Task);
            });
        }
    });
    assert!((8 * M..9 * M).contains(&task.peak_bytes()));
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn a_leak_and_a_task_that_ignores_its_reservations_fail_alone() {
    type SafePoint = fn(&Task) -> Result<(), MemoryError>;
    let safe_points: [SafePoint; 2] = [
        |task| task.checkpoint(),
        |task| task.try_reserve(16).map(drop).or_else(|_| task.checkpoint()),
    ];
    for safe_point in safe_points {
        let manager = manager(64);
        let (neighbour, leaker) = (query(&manager), query(&manager));
        let reserved = neighbour.try_reserve(41 * M).unwrap();
        let _table = neighbour.in_scope(|| Vec::<u8>::with_capacity(40 * M));
        drop(reserved);
        let error = leak(&leaker, || {
            neighbour.checkpoint().unwrap();
            safe_point(&leaker)
        });
        assert!(matches!(error, MemoryError::Cancelled(_)), "{error}");
        assert!(manager.peak_bytes() < 64 * M + (128 << 10));
        assert!(neighbour.reserve_blocking(20 * M).is_ok());
    }
}

#[test]
fn unreserved_vecs_lead_to_a_spill_at_the_next_safe_point() {
    let manager = manager(100);
    let task = manager.task(TaskKind::Query, "q").limit(8 * M).start().unwrap();
    let (revocable, mut rows, mut spills) = (task.revocable(), Vec::with_capacity(100), 0);
    for _ in 0..40 {
        rows.push(task.in_scope(|| Vec::<u8>::with_capacity(M)));
        revocable.set_bytes(rows.len() * M);
        task.checkpoint().unwrap();
        if revocable.request().is_some() {
            rows.clear();
            revocable.finish(0);
            spills += 1;
        }
    }
    assert!((4..=5).contains(&spills), "{spills}");
    assert!(task.peak_bytes() <= 9 * M);
}
