//! Threads that have worked, and now sleep.

use std::sync::Mutex;

use memweir::Runtime;
use memweir_testing::seeded_rng;

use crate::support::*;

/// Each thread in its turn runs a query of `bytes` in blocks of 8 bytes to 32 KiB.
fn capacity_after_turns(runtime: &Runtime, threads: usize, bytes: usize) -> usize {
    let turn = Mutex::new(seeded_rng());
    let work = || {
        let mut rng = turn.lock().unwrap();
        let query = runtime.query("turn").start().unwrap();
        let _room = query.reserve_blocking(bytes + bytes / 3).unwrap();
        let (_entered, mut blocks, mut total) = (query.enter(), Vec::new(), 0);
        while total < bytes {
            let bits = rng.u32(3..15);
            let size = rng.usize(1 << bits..2 << bits);
            total += size;
            blocks.push(vec![1u8; size]);
        }
    };
    with_idle_threads(threads, work, || capacity_bytes(runtime))
}

#[test]
fn two_hundred_threads_take_turns_in_128_mib() {
    alone(|| {
        let runtime = runtime(128);
        let first = capacity_bytes(&runtime);
        let last = capacity_after_turns(&runtime, 200, 6 * MIB);
        assert!(last >= first / 4 * 3, "{first} became {last}");
        assert_stayed_under(128);
    });
}

#[test]
fn a_thousand_idle_threads_leave_three_quarters_of_the_capacity() {
    alone(|| {
        let runtime = runtime(256);
        let first = capacity_bytes(&runtime);
        let last = capacity_after_turns(&runtime, 1000, 6 * MIB);
        eprintln!("capacity: {} MiB, then {} MiB", first / MIB, last / MIB);
        assert!(last >= first / 4 * 3, "{first} became {last}");
        assert_stayed_under(256);
    });
}

#[test]
fn a_storm_of_reservations_and_frees_on_200_threads_stays_under_the_limit() {
    alone(|| {
        let (runtime, seeds) = (runtime(64), Mutex::new(seeded_rng()));
        let start = std::sync::Barrier::new(200);
        let work = || {
            let (mut rng, mut blocks) = (seeds.lock().unwrap().fork(), Vec::new());
            let query = runtime.query("storm").start().unwrap();
            start.wait();
            for _ in 0..100 {
                let bytes = 1 << rng.u32(10..22);
                match query.try_reserve(bytes) {
                    Ok(_room) => blocks.push(query.in_scope(|| vec![1u8; bytes])),
                    Err(_) if blocks.is_empty() => {}
                    Err(_) => drop(blocks.swap_remove(rng.usize(..blocks.len()))),
                }
            }
        };
        with_idle_threads(200, work, || assert_stayed_under(64));
    });
}

#[test]
fn limits_see_the_frees_of_threads_that_sleep() {
    let runtime = Runtime::builder().budget(256 * MIB).spill(false).build().unwrap();
    let query = runtime.query("results").start().unwrap();
    let results = query.in_scope(|| Mutex::new(vec![vec![vec![0u8; 1000]; 100]; 320]));
    let free_one = || drop(results.lock().unwrap().pop());
    with_idle_threads(320, free_one, || {
        *results.lock().unwrap() = Vec::new();
        assert!(query.try_reserve(256 * MIB).is_ok());
    });
}
