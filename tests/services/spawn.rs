use memweir::MemTracker;
use memweir::tokio::{spawn, spawn_blocking};
use tokio::sync::oneshot;

use super::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn spawned_work_is_charged_to_the_scope_that_spawned_it() {
    let runtime = runtime();
    let task = limited(&runtime, 64);
    let tracker = task.tracker("children");
    let children = tracker.run(async {
        let nested = spawn(async { spawn_blocking(|| block(20)).await });
        (spawn(async { block(10) }).await, nested.await)
    });
    let blocks = children.await.unwrap();
    assert_eq!((tracker.used_bytes() / MIB, task.used_bytes() / MIB), (30, 30));
    drop(blocks);
    assert!(spawn(async { MemTracker::current() }).await.unwrap().unwrap().is_none());
    assert!(spawn_blocking(MemTracker::current).await.unwrap().unwrap().is_none());
}

#[tokio::test]
async fn a_child_that_passes_the_limit_stops_its_parent_and_its_siblings() {
    let runtime = runtime();
    let task = limited(&runtime, 8);
    let sibling = task.in_scope(|| spawn(std::future::pending::<()>()));
    let parent = task.run(async {
        drop(spawn_blocking(|| block(20).len()));
        std::future::pending::<()>().await
    });
    assert_own_limit(&parent.await.unwrap_err());
    assert_own_limit(&sibling.await.unwrap().unwrap_err());
}

#[tokio::test]
async fn a_child_keeps_its_task_running_until_it_ends() {
    let runtime = runtime();
    let (sender, receiver) = oneshot::channel();
    let child = limited(&runtime, 8).in_scope(|| spawn(receiver));
    assert_eq!(runtime.active_tasks().len(), 1);
    sender.send(7).unwrap();
    assert_eq!(child.await.unwrap().unwrap(), Ok(7));
    assert!(runtime.active_tasks().is_empty());
}
