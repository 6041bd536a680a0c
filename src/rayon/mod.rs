//! Charges rayon's jobs to the task that they work for.
//!
//! A rayon thread that waits for one job runs others meanwhile, which may be another task's. So on a
//! shared pool, [`join`] and [`tracked`](TrackedParallelExt::tracked) enter the scope in each job, and
//! leave it while they wait. Code that calls rayon itself, such as a library or `par_sort`, needs a
//! [`pool`] that runs nothing else.
//!
//! ```
//! use memweir::rayon::TrackedParallelExt;
//! use rayon::prelude::*;
//!
//! fn names(task: &memweir::Task) -> Vec<String> {
//!     task.in_scope(|| (0..1000).into_par_iter().map(|n| n.to_string()).tracked(task).collect())
//! }
//! ```

mod iter;

pub use iter::{TrackedParallel, TrackedParallelExt};
use memweir_tracker::{MemTracker, carry_scope, untracked};
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};

/// `rayon::join`, with both closures in the caller's scope.
pub fn join<A: Send, B: Send>(
    left: impl FnOnce() -> A + Send,
    right: impl FnOnce() -> B + Send,
) -> (A, B) {
    let (left, right) = (carry_scope(left), carry_scope(right));
    untracked(|| rayon::join(left, right))
}

/// Starts a pool whose threads stay in `scope`, so that all rayon code under its `install` is charged
/// there. Zero `threads` stands for rayon's default number. The threads end when the pool is dropped.
pub fn pool(scope: &MemTracker, threads: usize) -> Result<ThreadPool, ThreadPoolBuildError> {
    let builder = ThreadPoolBuilder::new().num_threads(threads).spawn_handler(|worker| {
        let scope = scope.detached();
        let thread = std::thread::Builder::new().name("memweir-rayon".into());
        thread.spawn(move || scope.in_scope(|| worker.run())).map(drop)
    });
    builder.build()
}
