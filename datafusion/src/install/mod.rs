//! The public entry point: a session's settings, and their installation in a `SessionContext`.

mod prepared;

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::Result;
use datafusion::common::runtime::set_join_set_tracer;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use memweir::Runtime;
use memweir::limits::WorkloadGroup;
use prepared::OldStatements;

use crate::optimizer::{self, PlanNeeds};
use crate::query::most_partitions;
use crate::session::{Session, SessionSettings};
use crate::storage::{ReservingRegistry, SpillLocator};
use crate::tracer::ScopeTracer;

/// The share of the runtime's capacity that DataFusion's cache of file metadata may take.
const METADATA_SHARE: usize = 16;

/// How the queries of a DataFusion session use a memweir [`Runtime`].
///
/// Any number of sessions can share one runtime, and so one limit.
#[derive(Clone, Debug)]
#[must_use = "call `install`"]
pub struct SessionMemory(SessionSettings);

impl SessionMemory {
    /// Queries are bound by the runtime's limit alone.
    pub fn new(runtime: &Runtime) -> Self {
        Self(SessionSettings {
            runtime: runtime.clone(),
            label: "datafusion".to_owned(),
            query_limit_bytes: None,
            spill_quota_bytes: None,
            group: None,
            timeout: None,
            concurrency: 1,
        })
    }

    /// The label of the session's queries in snapshots, errors and events. A query whose
    /// `TaskContext` has a task id uses that instead.
    pub fn label(self, label: impl Into<String>) -> Self {
        Self(SessionSettings { label: label.into(), ..self.0 })
    }

    /// The most that each query may use and reserve.
    pub fn query_limit(self, limit_bytes: usize) -> Self {
        Self(SessionSettings { query_limit_bytes: Some(limit_bytes), ..self.0 })
    }

    /// The most spill data that each query may have on disk.
    pub fn spill_quota(self, quota_bytes: u64) -> Self {
        Self(SessionSettings { spill_quota_bytes: Some(quota_bytes), ..self.0 })
    }

    /// Runs the queries in a workload group.
    pub fn group(self, group: &WorkloadGroup) -> Self {
        Self(SessionSettings { group: Some(group.clone()), ..self.0 })
    }

    /// Cancels each query this long after it is first polled, whether it is queued or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(SessionSettings { timeout: Some(timeout), ..self.0 })
    }

    /// Sizes each query's buffers so that this many fit side by side, where they would otherwise take
    /// turns. A query can still fill memory that the others leave free.
    pub fn concurrency(self, queries: usize) -> Self {
        Self(SessionSettings { concurrency: queries.max(1), ..self.0 })
    }

    /// The same session, with its tables, functions and prepared statements, under these settings.
    ///
    /// Add the host's own physical optimizer rules and query planner first: memweir's rule has to
    /// run last, and its planner wraps the host's. `target_partitions` and the limit of the file
    /// metadata cache are lowered if memory is too short for them. The session's own memory pool
    /// and disk manager still bound its queries, and say where they spill.
    pub fn install(self, context: SessionContext) -> SessionContext {
        // This fails if the host has set its own tracer, which then stays.
        let _ = set_join_set_tracer(&ScopeTracer);

        let shared_state = context.state_ref();
        let old = shared_state.read().clone();
        let statements = OldStatements::of(&old);
        let (locator, environment) = self.environment(old.runtime_env());
        let session = Arc::new(Session::new(self.0, locator, &environment));
        let most_partitions = most_partitions(session.limits().ceiling_bytes);
        let (planner, session_id) = (Arc::clone(old.query_planner()), old.session_id().to_owned());
        let state = SessionStateBuilder::from(old).with_session_id(session_id);
        let mut state = optimizer::add_to(state, planner, session);

        let execution = &mut state.config().get_or_insert_default().options_mut().execution;
        execution.target_partitions = execution.target_partitions.min(most_partitions);
        if statements.is_some() {
            state.analyzer().get_or_insert_default().rules.insert(0, Arc::new(prepared::Unwrap));
        }
        let state = state.with_runtime_env(Arc::new(environment)).build();

        // Clones of the context must stay unchanged, so they force a new context. Without clones,
        // the state is replaced in place, which keeps weak references such as those of URL tables
        // working.
        let context = match Arc::strong_count(&shared_state) {
            2 => {
                *shared_state.write() = state;
                context
            }
            _ => SessionContext::new_with_state(state),
        };
        if let Some(Err(error)) = statements.map(|statements| statements.prepare_in(&context)) {
            tracing::warn!(%error, "a prepared statement could not be kept");
        }
        context
    }

    /// As [`install`](Self::install), for a host that builds its own `SessionState`.
    pub fn install_in_state(self, state: SessionState) -> SessionState {
        self.install(SessionContext::new_with_state(state)).state_ref().read().clone()
    }

    /// For a host that builds or receives physical plans: `plan` with memweir's operators, scans and
    /// trackers, and with the same schema and number of partitions.
    ///
    /// No optimizer rule may run afterwards, and the result cannot be serialized. Execute it in
    /// `context`, or one like it. Its `target_partitions` is how many drivers each operator gets.
    pub fn rewrite(
        self,
        plan: Arc<dyn ExecutionPlan>,
        context: &TaskContext,
        needs: PlanNeeds,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let _ = set_join_set_tracer(&ScopeTracer);
        let environment = context.runtime_env();
        self.limit_metadata_cache(&environment);
        let (locator, _) = SpillLocator::new(&self.0.runtime, &environment.disk_manager, false);
        let session = Arc::new(Session::new(self.0, locator, &environment).wrapping_stores());
        let plan = optimizer::hide_rewritten(plan)?;
        optimizer::rewrite(&plan, context.session_config().options(), needs, &session)
    }

    fn limit_metadata_cache(&self, environment: &RuntimeEnv) {
        let metadata = environment.cache_manager.get_file_metadata_cache();
        let metadata_bytes = self.0.runtime.capacity_bytes() / METADATA_SHARE;
        metadata.update_cache_limit(metadata.cache_limit().min(metadata_bytes));
    }

    fn environment(&self, old: &Arc<RuntimeEnv>) -> (SpillLocator, RuntimeEnv) {
        self.limit_metadata_cache(old);
        let is_private = Arc::strong_count(old) == 1 && Arc::strong_count(&old.disk_manager) == 1;
        let (locator, disk_manager) =
            SpillLocator::new(&self.0.runtime, &old.disk_manager, is_private);
        let object_store_registry =
            ReservingRegistry::around(&old.object_store_registry, &self.0.runtime);
        (locator, RuntimeEnv { disk_manager, object_store_registry, ..RuntimeEnv::clone(old) })
    }
}
