//! Starts a query once its minimum is free, and records how it ends.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};
use memweir::Lock;
use memweir::history::TaskOutcome;

use crate::error::{surface_exhaustion, to_datafusion};
use crate::query::{IsExclusive, Query, Sizing};
use crate::session::{Session, advice};
use crate::{Node, exec};

/// Resolves when the query has left the queue. Any of its partitions can poll it.
pub(super) type Admission =
    Shared<BoxFuture<'static, Result<Arc<AdmittedQuery>, Arc<DataFusionError>>>>;

pub(super) fn admit(
    plan: Node,
    session: Arc<Session>,
    host: Arc<TaskContext>,
    is_exclusive: IsExclusive,
) -> Admission {
    let admission = async move {
        let location = session.locator.location_of(&host.runtime_env().disk_manager);
        let task = session.describe_query(&host, &location);
        let ceiling_bytes = session.ceiling_bytes(&host.runtime_env());
        let options = host.session_config().options();
        let sizing = Sizing::choose(&plan, options, ceiling_bytes, exec::minimum_bytes)?;
        let task = task.minimum(sizing.minimum_bytes()).start_async().await;
        let (query, context) =
            Query::begin(task.map_err(to_datafusion)?, sizing, &location, &host, is_exclusive)
                .await?;
        let advice = advice(&host.runtime_env(), &location);
        Ok(Arc::new(AdmittedQuery { query, context, advice, failure: Lock::default() }))
    };
    admission.map_err(Arc::new).boxed().shared()
}

/// Ends the query when it is dropped.
#[derive(Debug)]
pub(super) struct AdmittedQuery {
    pub(super) query: Arc<Query>,
    pub(super) context: Arc<TaskContext>,
    advice: String,
    failure: Lock<Option<(TaskOutcome, String)>>,
}

impl AdmittedQuery {
    pub(super) fn note_failure(&self, error: DataFusionError) -> DataFusionError {
        // DataFusion's operators can turn a cancellation into an error of their own.
        let (error, outcome) = match surface_exhaustion(self.query.check().err().unwrap_or(error)) {
            DataFusionError::ResourcesExhausted(message) => (
                DataFusionError::ResourcesExhausted(message + &self.advice),
                TaskOutcome::OutOfMemory,
            ),
            error => (error, TaskOutcome::Failed),
        };
        let mut failure = self.failure.lock();
        if failure.as_ref().is_none_or(|(earlier, _)| *earlier == TaskOutcome::Cancelled) {
            *failure = Some((outcome, error.to_string()));
        }
        error
    }

    pub(super) fn note_dropped_stream(&self) {
        let dropped = || (TaskOutcome::Cancelled, "its stream was dropped".to_owned());
        self.failure.lock().get_or_insert_with(dropped);
    }

    pub(super) fn has_failed(&self) -> bool {
        let is_error = |(outcome, _): &(_, _)| *outcome != TaskOutcome::Cancelled;
        self.query.check().is_err() || self.failure.lock().as_ref().is_some_and(is_error)
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.failure.lock().is_some()
    }

    /// Whether the query must stay open for partitions that have not been executed yet.
    pub(super) fn is_still_needed(&self) -> bool {
        self.query.has_unfinished_streams() || self.query.pool.blocks_next_query()
    }
}

impl Drop for AdmittedQuery {
    fn drop(&mut self) {
        self.query.end(self.failure.lock().take());
    }
}
