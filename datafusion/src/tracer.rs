//! Carries a query's scope into the tasks that DataFusion spawns.

use std::any::Any;

use datafusion::common::runtime::JoinSetTracer;
use futures::FutureExt;
use futures::future::BoxFuture;
use memweir::{MemTracker, TrackedFutureExt, carry_scope};

type Output = Box<dyn Any + Send>;

/// Runs each task that DataFusion spawns in the scope that spawned it.
///
/// DataFusion has one tracer for the whole process, and [`install`](crate::SessionMemory::install)
/// sets this one if there is none. A host that has its own should call this one from it. If it does
/// not, operators are still tracked, and only what a task does between them is charged to the process.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScopeTracer;

impl JoinSetTracer for ScopeTracer {
    fn trace_future(&self, future: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        match MemTracker::current() {
            Some(tracker) => future.tracked(&tracker).boxed(),
            None => future,
        }
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        Box::new(carry_scope(work))
    }
}
