//! Plain `tokio::spawn` under `track_spawns`. Run with `RUSTFLAGS="--cfg tokio_unstable"`.

#![cfg(tokio_unstable)]

use std::hint::black_box;

use memweir::tokio::track_spawns;
use memweir::{MemTracker, Runtime};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tokio::task::yield_now;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

const MIB: usize = 1 << 20;

fn on_each_scheduler(test: impl AsyncFn(&Runtime)) {
    for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
        let runtime = Runtime::builder().budget(256 * MIB).spill(false).build().unwrap();
        track_spawns(builder.worker_threads(2)).build().unwrap().block_on(test(&runtime));
    }
}

/// Allocates `mib` over as many polls of a grandchild.
async fn library(mib: usize) -> Vec<Vec<u8>> {
    let grandchild = async move {
        let mut blocks = Vec::new();
        for _ in 0..mib {
            blocks.push(black_box(vec![0; MIB]));
            yield_now().await;
        }
        blocks
    };
    tokio::spawn(async { tokio::spawn(grandchild).await.unwrap() }).await.unwrap()
}

#[test]
fn interleaved_requests_are_each_charged_for_what_their_libraries_spawn() {
    on_each_scheduler(async |runtime| {
        let tasks = [10, 20].map(|mib| (mib, runtime.query("request").start().unwrap()));
        let runs = tasks.each_ref().map(|(mib, task)| tokio::spawn(task.run(library(*mib))));
        let (_of_nobody, mut kept) = (library(30).await, Vec::new());
        for run in runs {
            kept.push(run.await.unwrap().unwrap());
        }
        assert_eq!(tasks.each_ref().map(|(_, task)| task.used_bytes() / MIB), [10, 20]);
        assert_eq!(runtime.used_bytes() / MIB, 30);
    });
}

#[test]
fn a_spawned_future_that_passes_the_limit_fails_its_request() {
    on_each_scheduler(async |runtime| {
        let task = runtime.query("request").limit(8 * MIB).start().unwrap();
        let hog = async { (black_box(vec![0u8; 20 * MIB]), std::future::pending::<()>().await) };
        let error = task.run(async { tokio::spawn(hog).await.is_ok() }).await.unwrap_err();
        assert!(error.limit_report().is_some(), "{error}");
    });
}

#[test]
fn a_future_that_outlives_its_request_holds_no_task_and_is_charged_to_none() {
    on_each_scheduler(async |runtime| {
        let (sender, receiver) = oneshot::channel();
        let task = runtime.query("request").start().unwrap();
        let connection = task.in_scope(|| {
            tokio::spawn(async {
                receiver.await.unwrap();
                // A poll that began while the task ran may have found the message.
                yield_now().await;
                MemTracker::current().is_none()
            })
        });
        drop(task);
        sender.send(()).unwrap();
        assert!(connection.await.unwrap() && runtime.active_tasks().is_empty());
    });
}
