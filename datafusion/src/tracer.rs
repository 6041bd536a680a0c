//! Carries a query's scope into the tasks that DataFusion spawns.

use std::any::Any;
use std::future::poll_fn;

use datafusion::common::runtime::JoinSetTracer;
use futures::FutureExt;
use futures::future::BoxFuture;
use memweir::{MemTracker, TrackedFutureExt, carry_scope};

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
        let (worker, mut future) = (tracker.worker(), future);
        poll_fn(move |cx| worker.poll(cx, |cx| future.poll_unpin(cx))).tracked(&tracker).boxed()
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        let worker = MemTracker::current().as_ref().map(MemTracker::worker);
        Box::new(carry_scope(move || {
            let _busy = worker;
            work()
        }))
    }
}
