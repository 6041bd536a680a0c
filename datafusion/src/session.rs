//! What a host sets, and how it gets into a session.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::runtime::set_join_set_tracer;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::SessionContext;
use memweir::{Runtime, TaskBuilder, WorkloadGroup};

use crate::object_store::ReservingRegistry;
use crate::rule::{FIRST_RULE_NAME, MemweirRule, NoteSorts, RULE_NAME};
use crate::{ScopeTracer, sizing};

/// The share of the runtime's capacity that DataFusion's cache of file metadata may take.
const METADATA_SHARE: usize = 16;

/// How the queries of a DataFusion session use a memweir [`Runtime`].
///
/// Any number of sessions can share one runtime, and so one limit.
#[derive(Clone, Debug)]
#[must_use = "call `install`"]
pub struct SessionMemory {
    runtime: Runtime,
    label: String,
    query_limit_bytes: Option<usize>,
    spill_quota_bytes: Option<u64>,
    group: Option<WorkloadGroup>,
    timeout: Option<Duration>,
}

impl SessionMemory {
    /// Queries are bound by the runtime's limit alone.
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            runtime: runtime.clone(),
            label: "datafusion".to_owned(),
            query_limit_bytes: None,
            spill_quota_bytes: None,
            group: None,
            timeout: None,
        }
    }

    /// What snapshots, errors and events call the session's queries. A query whose `TaskContext`
    /// has a task id is called by that.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self { label: label.into(), ..self }
    }

    /// The most that each query may use and reserve.
    pub fn query_limit(self, limit_bytes: usize) -> Self {
        Self { query_limit_bytes: Some(limit_bytes), ..self }
    }

    /// The most spill data that each query may have on disk.
    pub fn spill_quota(self, quota_bytes: u64) -> Self {
        Self { spill_quota_bytes: Some(quota_bytes), ..self }
    }

    /// Runs the queries in a workload group.
    pub fn group(self, group: &WorkloadGroup) -> Self {
        Self { group: Some(group.clone()), ..self }
    }

    /// Cancels each query this long after it is first polled, whether it is queued or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The same session, with its tables and functions, under these settings.
    ///
    /// Add the host's own physical optimizer rules first, since this one has to run last. It lowers
    /// `target_partitions` and the limit of the file metadata cache where memory is too short for them.
    /// While a query runs, the session's own memory pool and disk manager are not used.
    pub fn install(self, context: SessionContext) -> SessionContext {
        // A host's own tracer stays.
        let _ = set_join_set_tracer(&ScopeTracer);

        let (session_id, environment) = (context.session_id(), context.runtime_env());
        let metadata = environment.cache_manager.get_file_metadata_cache();
        let metadata_bytes = self.runtime.capacity_bytes() / METADATA_SHARE;
        metadata.update_cache_limit(metadata.cache_limit().min(metadata_bytes));
        let environment = RuntimeEnv {
            object_store_registry: ReservingRegistry::around(&environment.object_store_registry),
            ..RuntimeEnv::clone(&environment)
        };

        let mut state = context.into_state_builder().with_session_id(session_id);
        let execution = &mut state.config().get_or_insert_default().options_mut().execution;
        execution.target_partitions =
            execution.target_partitions.min(sizing::most_partitions(self.ceiling_bytes()));
        let rules = &mut state.physical_optimizers().get_or_insert_default().rules;
        rules.retain(|rule| ![FIRST_RULE_NAME, RULE_NAME].contains(&rule.name()));
        rules.insert(0, Arc::new(NoteSorts));
        rules.push(Arc::new(MemweirRule(Arc::new(self))));
        SessionContext::new_with_state(state.with_runtime_env(Arc::new(environment)).build())
    }

    /// The most that one query could hold if it ran alone.
    pub(crate) fn ceiling_bytes(&self) -> usize {
        let limits = [self.query_limit_bytes, self.group.as_ref().map(WorkloadGroup::limit_bytes)];
        limits.into_iter().flatten().fold(self.runtime.capacity_bytes(), usize::min)
    }

    pub(crate) fn may_spill(&self) -> bool {
        self.runtime.spill_store().is_some()
            && self.group.as_ref().is_none_or(WorkloadGroup::spill_enabled)
    }

    pub(crate) fn forces_spill(&self) -> bool {
        self.runtime.forces_spill()
    }

    pub(crate) fn describe_query(&self, task_id: Option<&str>) -> TaskBuilder {
        let mut query = self.runtime.query(task_id.unwrap_or(&self.label));
        query = self.query_limit_bytes.into_iter().fold(query, TaskBuilder::limit);
        query = self.spill_quota_bytes.into_iter().fold(query, TaskBuilder::spill_quota);
        query = self.group.iter().fold(query, TaskBuilder::group);
        self.timeout.into_iter().fold(query, TaskBuilder::timeout)
    }
}
