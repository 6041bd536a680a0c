//! What memweir itself keeps for tasks, alive and ended.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;

use memweir::heap::Jemalloc;
use memweir::{Heap, Runtime, TaskKind};
use memweir_testing::seeded_rng;

use crate::support::*;

#[test]
fn a_million_requests_each_leave_40_bytes_in_96_mib() {
    alone(|| {
        const REQUESTS: usize = 1_000_000;
        let runtime = runtime(96);
        let first = capacity_bytes(&runtime);
        let mut cache = Vec::with_capacity(REQUESTS);
        for _ in 0..REQUESTS {
            let request = runtime.query("request").start().unwrap();
            let _room = request.try_reserve(4096).unwrap();
            cache.push(request.tracker("parse").in_scope(|| Box::new([1u8; 40])));
        }
        assert_stayed_under(96);
        let snapshot = runtime.snapshot();
        let listed_bytes: usize = snapshot.leftovers.iter().map(|left| left.used_bytes).sum();
        assert_eq!((snapshot.used_bytes, listed_bytes), (48 * REQUESTS, 48 * REQUESTS));
        // The vector of pointers is the test's own.
        let bytes_each = (first - capacity_bytes(&runtime)) / REQUESTS - size_of::<usize>();
        eprintln!("each costs {bytes_each} bytes beyond its block");
        assert!(bytes_each <= 64, "{bytes_each}");

        drop(cache);
        assert_eq!(runtime.used_bytes(), 0);
        assert!(capacity_bytes(&runtime) >= first / 20 * 19);
    });
}

#[test]
fn the_largest_leftovers_keep_their_labels() {
    let runtime = Runtime::builder().budget(64 * MIB).spill(false).build().unwrap();
    let leave = |label, bytes| {
        runtime.query(label).start().unwrap().in_scope(|| black_box(vec![0u8; bytes]))
    };
    let _large = leave("large", MIB);
    let _small: Vec<_> = (0..1000).map(|_| leave("small", 40)).collect();
    let leftovers = runtime.snapshot().leftovers;
    assert_eq!((leftovers[0].label.as_str(), leftovers[0].used_bytes), ("large", MIB));
    assert_eq!((leftovers[1].label.as_str(), leftovers[1].id), ("other ended tasks", 0));
    assert_eq!(leftovers.iter().map(|left| left.used_bytes).sum::<usize>(), MIB + 48_000);
}

#[test]
fn leftovers_can_be_handed_to_another_task_and_count_against_its_limit() {
    let runtime = Runtime::builder().budget(64 * MIB).spill(false).build().unwrap();
    let cache = runtime.task(TaskKind::Global, "cache").limit(3 * MIB).start().unwrap();
    let load = || {
        let request = runtime.query("request").leftovers_to(&cache).start().unwrap();
        request.tracker("decode").in_scope(|| black_box(vec![0u8; MIB]))
    };
    let (one, other) = (load(), load());
    assert_eq!((cache.used_bytes(), runtime.used_bytes()), (2 * MIB, 2 * MIB));
    assert!(runtime.snapshot().leftovers.is_empty() && cache.try_reserve(2 * MIB).is_err());
    std::thread::spawn(move || drop(one)).join().unwrap();
    assert!(cache.try_reserve(2 * MIB).is_ok());
    drop(cache);
    assert_eq!(runtime.snapshot().leftovers[0].label, "cache");
    drop(other);
    assert_eq!(runtime.used_bytes(), 0);
}

#[test]
fn a_burst_of_live_tasks_stays_under_the_limit_and_its_capacity_returns() {
    alone(|| {
        let runtime = runtime(96);
        let first = capacity_bytes(&runtime);
        let mut tasks = Vec::with_capacity(100_000);
        let refusal = loop {
            match runtime.query("idle").start() {
                Ok(task) => tasks.push((["a", "b", "c"].map(|label| task.tracker(label)), task)),
                Err(error) => break error.to_string(),
            }
            assert!(tasks.len() < 100_000, "no task was refused");
        };
        assert!(refusal.contains(&format!("(live tasks: {})", tasks.len() + 1)), "{refusal}");
        eprintln!("{} tasks with three trackers each", tasks.len());
        drop(tasks);
        assert_stayed_under(96);
        let last = capacity_bytes(&runtime);
        assert!(last >= first / 10 * 9, "{first} became {last}");
    });
}

#[test]
fn long_labels_and_one_task_s_trackers_stay_under_the_limit() {
    alone(|| {
        let runtime = runtime(64);
        let (first, long) = (capacity_bytes(&runtime), "x".repeat(64 << 10));
        let leave = |_| runtime.query(long.repeat(8)).start().unwrap().in_scope(|| Box::new(1u8));
        let _leftovers: Vec<_> = (0..1000).map(leave).collect();
        assert!(capacity_bytes(&runtime) > first / 20 * 19);

        let live: Vec<_> = (0..2000).map_while(|_| runtime.query(&long).start().ok()).collect();
        assert!((500..2000).contains(&live.len()));
        drop(live);

        let innocent = runtime.query("q").start().unwrap();
        let room = innocent.try_reserve(20 * MIB).unwrap();
        let _rows = innocent.in_scope(|| black_box(vec![1u8; 20 * MIB]));
        drop(room);
        let session = runtime.query("session").start().unwrap();
        let open = |_| session.checkpoint().ok().map(|()| session.tracker("operator"));
        let trackers: Vec<_> = (0..300_000).map_while(open).collect();
        assert!(session.cancellation().is_some() && innocent.cancellation().is_none());
        drop((trackers, session));

        // A task keeps its stages for its profile, whoever holds their handles.
        let session = runtime.query("session").start().unwrap();
        let open = |_| session.checkpoint().ok().map(|()| drop(session.stage("operator")));
        assert!((0..300_000).map_while(open).count() < 300_000);
        assert!(innocent.cancellation().is_none());
        assert_stayed_under(64);
    });
}

#[test]
fn a_chain_of_heirs_is_limited_and_goes_with_its_last_link() {
    alone(|| {
        let runtime = runtime(64);
        let (first, root) = (capacity_bytes(&runtime), runtime.query("root").start().unwrap());
        let (mut last, mut blocks) = (root.clone(), Vec::with_capacity(400_000));
        while let Ok(next) = runtime.query("link").leftovers_to(&last.tracker("t")).start() {
            blocks.push(next.in_scope(|| Box::new(1u64)));
            assert!(blocks.len() < 400_000, "no link was refused");
            last = next;
        }
        drop(last);
        assert_eq!(root.used_bytes(), 16 * blocks.len());
        drop(blocks);
        assert_stayed_under(64);
        assert!(capacity_bytes(&runtime) > first / 10 * 9);
    });
}

/// The resident bytes that one in `odds` of many small blocks keep, once the rest are freed.
fn pinned_bytes(heap: &impl GlobalAlloc, runtime: &Runtime, seed: u64, odds: u32) -> usize {
    let resident_bytes = || {
        capacity_bytes(runtime);
        Jemalloc::purge();
        status_bytes("RssAnon")
    };
    let (mut rng, before) = (fastrand::Rng::with_seed(seed), resident_bytes());
    let mut blocks = Vec::with_capacity(400_000);
    for _ in 0..40 {
        let query = runtime.query("ended").start().unwrap();
        let _entered = query.enter();
        for _ in 0..10_000 {
            let layout = Layout::from_size_align(rng.usize(8..300), 8).unwrap();
            // SAFETY: the layout is not empty.
            blocks.push((unsafe { heap.alloc_zeroed(layout) }, layout));
        }
    }
    // SAFETY: each block is freed once, with its layout.
    let free = |(block, layout)| unsafe { heap.dealloc(block, layout) };
    let survivors: Vec<_> = blocks.extract_if(.., |_| rng.u32(..odds) == 0).collect();
    blocks.into_iter().for_each(free);
    let pinned_bytes = resident_bytes() - before;
    survivors.into_iter().for_each(free);
    pinned_bytes
}

#[test]
fn survivors_of_ended_tasks_pin_no_more_than_on_plain_jemalloc_and_a_tenth() {
    alone(|| {
        let (runtime, seed) = (runtime(1024), seeded_rng().u64(..));
        // The heap's metadata and the page maps grow once, for whichever comes first.
        pinned_bytes(&crate::ALLOC, &runtime, seed, 2);
        for odds in [4, 30, 300] {
            let plain = pinned_bytes(&Jemalloc, &runtime, seed, odds);
            let ours = pinned_bytes(&crate::ALLOC, &runtime, seed, odds);
            eprintln!("one in {odds}: {} KiB against {} KiB", ours >> 10, plain >> 10);
            assert!(ours <= plain + plain / 10, "one in {odds}: {ours} against {plain}");
        }
    });
}
