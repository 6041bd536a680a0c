//! Scopes follow their work into threads, jobs and futures.

use std::hint::black_box;
use std::thread;

use futures::FutureExt;
use memweir_tracker::{MemTracker, TaskKind, TrackedFutureExt, carry_scope, untracked};
use rayon::prelude::*;

use crate::common::{M, manager, query};

#[test]
fn a_block_is_charged_to_the_top_tracker_and_those_it_was_created_under() {
    let manager = manager(100);
    let (task, other) = (query(&manager), query(&manager));
    let (outer, sibling) = (task.tracker("outer"), task.tracker("sibling"));
    let inner = outer.tracker("inner");
    let _blocks = other.in_scope(|| {
        sibling.in_scope(|| inner.in_scope(|| (vec![0u8; M], untracked(|| vec![0u8; M]))))
    });
    let mib = [&inner, &outer, &task, &sibling, &other].map(|scope| scope.used_bytes() / M);
    assert_eq!(mib, [1, 1, 1, 0, 0]);
}

#[test]
fn the_runtime_s_own_bookkeeping_is_charged_to_no_task() {
    let manager = manager(100);
    let task = query(&manager);
    let _kept = task.in_scope(|| {
        let other = manager.task(TaskKind::Load, "other").minimum(M).start().unwrap();
        other.cancel("why");
        let reservations = (task.reserve_blocking(M), task.try_reserve(1000 * M));
        (
            other,
            reservations,
            task.tracker("t"),
            task.revocable(),
            task.worker(),
            manager.snapshot(),
        )
    });
    assert_eq!(task.peak_bytes(), 0);
}

#[test]
fn carry_scope_reaches_threads_and_rayon() {
    let task = query(&manager(100));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let allocate = || black_box(vec![0u8; M]);
    let [in_thread, left, right] = task.in_scope(|| [(); 3].map(|()| carry_scope(allocate)));
    let from_thread = thread::spawn(in_thread).join().unwrap();
    let from_join = pool.install(|| rayon::join(left, right));
    let current = task.in_scope(MemTracker::current).unwrap();
    let from_iterator: Vec<_> =
        pool.install(|| (0..4).into_par_iter().map(|_| current.in_scope(allocate)).collect());
    let carried_from_nowhere = carry_scope(allocate);
    let _unowned = (task.in_scope(carried_from_nowhere), pool.install(allocate));
    assert_eq!(task.used_bytes() / M, 7);
    drop((from_thread, from_join, from_iterator));
    assert_eq!(task.used_bytes(), 0);
}

#[test]
fn futures_interleaved_on_a_work_stealing_pool_are_charged_only_their_own() {
    async fn gather(size: usize) -> [Vec<u8>; 50] {
        let mut blocks = [const { Vec::new() }; 50];
        for block in &mut blocks {
            block.reserve_exact(size);
            let mut yielded = false;
            std::future::poll_fn(|cx| {
                untracked(|| cx.waker().wake_by_ref());
                match std::mem::replace(&mut yielded, true) {
                    true => std::task::Poll::Ready(()),
                    false => std::task::Poll::Pending,
                }
            })
            .await;
        }
        blocks
    }
    let manager = manager(100);
    let pool = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let queries = [100, 9000].map(|size| {
        let task = query(&manager);
        let _one = task.in_scope(|| black_box(Vec::<u8>::with_capacity(size)));
        (size, task.used_bytes(), task)
    });
    let spawned = (0..16).map(|n| pool.spawn(gather(queries[n % 2].0).tracked(&queries[n % 2].2)));
    let results = pool.block_on(futures::future::join_all(spawned));
    for (_, block_bytes, task) in &queries {
        assert_eq!(task.used_bytes(), 8 * 50 * block_bytes);
    }
    drop(results);
    assert_eq!(manager.used_bytes(), 0);
}

#[test]
fn a_tracked_future_is_dropped_in_its_scope() {
    struct AllocatesOnDrop;
    impl Drop for AllocatesOnDrop {
        fn drop(&mut self) {
            black_box(vec![0u8; M]);
        }
    }
    let task = query(&manager(100));
    let unfinished = async {
        let _guard = AllocatesOnDrop;
        std::future::pending::<()>().await;
    };
    assert!(unfinished.tracked(&task).now_or_never().is_none());
    assert_eq!((task.used_bytes(), task.peak_bytes() / M), (0, 1));
}
