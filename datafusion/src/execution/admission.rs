//! Starts a query once its minimum is free, and records how it ends.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};
use memweir::history::TaskOutcome;
use memweir::{Lock, Worker};

use crate::error::surface_exhaustion;
use crate::exec::MemweirExec;
use crate::nodes::TrackedExec;
use crate::query::{Holders, IsExclusive, Query, Sizing};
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
    let mut admission = Box::pin(async move {
        let location = session.locator.location_of(&host.runtime_env().disk_manager);
        let task = session.describe_query(&host, &location);
        let ceiling_bytes = session.ceiling_bytes(&host.runtime_env());
        let options = host.session_config().options();
        let choose = |bytes| Sizing::choose(&plan, options, bytes, exec::minimum_bytes);
        let (sizing, holders) = (choose(ceiling_bytes)?, Holders::new(keepers(&plan, None)));
        let task = task.flexible_minimum(sizing.task_minimum()).start_async().await;
        let task = task.map_err(|refusal| holders.exhausted(&refusal))?;
        let sizing = sizing.fit_to(&task, choose)?;
        let environment = session.environment_of(&host);
        let (query, context) =
            Query::begin(task, sizing, holders, &location, &host, environment, is_exclusive)
                .await?;
        let _unread = query.task()?.consumer();
        let advice = advice(&host.runtime_env(), &location);
        Ok(Arc::new(AdmittedQuery { query, context, advice, failure: Lock::default(), _unread }))
    });
    let admitted = async move {
        match (&mut admission).now_or_never() {
            Some(outcome) => outcome,
            // The host may not poll again, and only a query that has started can lend its minimum.
            None => SpawnedTask::spawn(admission)
                .await
                .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?,
        }
    };
    admitted.map_err(Arc::new).boxed().shared()
}

/// By label, the nearest node that cannot spill at or above each node. `above` is that of the parent.
fn keepers(node: &Node, above: Option<&str>) -> HashMap<String, String> {
    let tracked = TrackedExec::of(node);
    let id = tracked.map(|tracked| &tracked.id).or(node.downcast_ref().map(MemweirExec::id));
    let own = tracked.filter(|tracked| tracked.cannot_spill());
    let keeper = own.map(|tracked| tracked.id.label.as_str()).or(above);
    let below = node.children().into_iter().flat_map(|child| keepers(child, keeper));
    below.chain(id.zip(keeper).map(|(id, keeper)| (id.label.clone(), keeper.to_owned()))).collect()
}

/// Ends the query when it is dropped.
#[derive(Debug)]
pub(super) struct AdmittedQuery {
    pub(super) query: Arc<Query>,
    pub(super) context: Arc<TaskContext>,
    advice: String,
    failure: Lock<Option<(TaskOutcome, String)>>,
    /// A consumer that never asks, so the query is idle while it has no stream.
    _unread: Worker,
}

impl AdmittedQuery {
    pub(super) fn note_failure(&self, error: DataFusionError) -> DataFusionError {
        // DataFusion's operators can turn a cancellation into an error of their own.
        let error = self.query.check().err().unwrap_or(error);
        let exhausted = |refusal: &_| self.query.holders.exhausted(refusal);
        let (error, outcome) = match surface_exhaustion(error, exhausted) {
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
