//! Carries a query's scope into the tasks that DataFusion spawns.

use std::any::Any;
use std::future::poll_fn;

use datafusion::common::runtime::JoinSetTracer;
use futures::FutureExt;
use futures::future::BoxFuture;
use memweir::{MemTracker, TrackedFutureExt, Worker, carry_scope};

type Output = Box<dyn Any + Send>;

/// Runs each task that DataFusion spawns in the scope that spawned it, and as a worker of its query.
///
/// DataFusion has one tracer for the whole process, and [`install`](crate::SessionMemory::install)
/// sets this one if there is none. A host that has its own should call this one from it. If it does
/// not, operators are still tracked, but what a task does between them is charged to the process, and
/// a query that is short of memory may fail where it could have waited.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScopeTracer;

impl JoinSetTracer for ScopeTracer {
    fn trace_future(&self, future: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        let Some(tracker) = MemTracker::current() else { return future };
        // The future is dropped before the worker, so the query counts as busy while its memory is
        // freed.
        let mut work = (future, tracker.worker());
        let polled = poll_fn(move |cx| {
            let (future, worker) = &mut work;
            worker.poll(cx, |cx| future.poll_unpin(cx))
        });
        polled.tracked(&tracker).boxed()
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        let worker = busy_worker();
        Box::new(carry_scope(move || {
            let _busy = worker;
            work()
        }))
    }
}

/// A guard that keeps the current query from counting as deadlocked while it waits for I/O.
pub(crate) fn busy_worker() -> Option<Worker> {
    MemTracker::current().as_ref().map(MemTracker::worker)
}
