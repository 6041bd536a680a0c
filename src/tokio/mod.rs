//! Spawning on tokio, for work that stays part of the caller's task.
//!
//! Work that [`spawn`] or [`spawn_blocking`] starts is charged to the caller's scope, stops with its
//! task, and keeps that task from ending. Outside a task they only spawn.
//!
//! A library calls `tokio::spawn` itself. Where the host is built with `--cfg tokio_unstable`,
//! `track_spawns` charges that work too.
//!
//! ```
//! async fn count() -> Result<usize, Box<dyn std::error::Error>> {
//!     let rows = memweir::tokio::spawn(async { vec![0u64; 1000] }).await??;
//!     Ok(memweir::tokio::spawn_blocking(move || rows.len()).await??)
//! }
//! ```

#[cfg(tokio_unstable)]
mod hooks;

#[cfg(tokio_unstable)]
pub use hooks::track_spawns;
use memweir_tracker::{MemTracker, MemoryError, Task};
use tokio::task::JoinHandle;

/// `tokio::spawn`, with `future` under [`run`](MemTracker::run) in the caller's scope.
///
/// # Panics
///
/// Outside a tokio runtime, as `tokio::spawn` does.
#[track_caller]
pub fn spawn<F>(future: F) -> JoinHandle<Result<F::Output, MemoryError>>
where
    F: Future<Output: Send> + Send + 'static,
{
    let Some(scope) = MemTracker::current() else {
        return tokio::spawn(async { Ok(future.await) });
    };
    let (run, task) = (scope.run(future), Task::current());
    tokio::spawn(async move {
        let _running = task;
        run.await
    })
}

/// `tokio::task::spawn_blocking`, with `work` under [`run_blocking`](MemTracker::run_blocking) in the
/// caller's scope. Once it has started, it stops only at safe points of its own.
///
/// # Panics
///
/// Outside a tokio runtime, as `tokio::task::spawn_blocking` does.
#[track_caller]
pub fn spawn_blocking<R: Send + 'static>(
    work: impl FnOnce() -> R + Send + 'static,
) -> JoinHandle<Result<R, MemoryError>> {
    let (scope, task) = (MemTracker::current(), Task::current());
    tokio::task::spawn_blocking(move || {
        let _running = task;
        match scope {
            Some(scope) => scope.run_blocking(work),
            None => Ok(work()),
        }
    })
}
