//! What a host sets, and how it gets into a session.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::runtime::set_join_set_tracer;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::prelude::SessionContext;
use memweir::Runtime;
use memweir::limits::WorkloadGroup;

use crate::disk::SessionDisk;
use crate::object_store::ReservingRegistry;
use crate::prepared::{self, OldStatements};
use crate::rule::{FIRST_RULE_NAME, MemweirRule, NoteSorts, RULE_NAME};
use crate::session::{ObservingPlanner, Session};
use crate::{ScopeTracer, sizing};

/// The share of the runtime's capacity that DataFusion's cache of file metadata may take.
const METADATA_SHARE: usize = 16;

/// How the queries of a DataFusion session use a memweir [`Runtime`].
///
/// Any number of sessions can share one runtime, and so one limit.
#[derive(Clone, Debug)]
#[must_use = "call `install`"]
pub struct SessionMemory {
    pub(crate) runtime: Runtime,
    pub(crate) label: String,
    pub(crate) query_limit_bytes: Option<usize>,
    pub(crate) spill_quota_bytes: Option<u64>,
    pub(crate) group: Option<WorkloadGroup>,
    pub(crate) timeout: Option<Duration>,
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

    /// The same session, with its tables, functions and prepared statements, under these settings.
    ///
    /// Add the host's own physical optimizer rules first, since this one has to run last. It lowers
    /// `target_partitions` and the limit of the file metadata cache where memory is too short for them.
    /// The session's own memory pool and disk manager still bound its queries, and say where they spill.
    pub fn install(self, context: SessionContext) -> SessionContext {
        // A host's own tracer stays.
        let _ = set_join_set_tracer(&ScopeTracer);

        let shared_state = context.state_ref();
        let old = shared_state.read().clone();
        let statements = OldStatements::of(&old);
        let (disk, environment) = self.environment(old.runtime_env());
        let session = Arc::new(Session::new(self, disk, &environment));
        let planner = Arc::clone(old.query_planner());
        let planner = Arc::new(ObservingPlanner { session: Arc::clone(&session), planner });
        let session_id = old.session_id().to_owned();
        let mut state =
            SessionStateBuilder::from(old).with_session_id(session_id).with_query_planner(planner);

        let execution = &mut state.config().get_or_insert_default().options_mut().execution;
        execution.target_partitions =
            execution.target_partitions.min(sizing::most_partitions(session.room().ceiling_bytes));
        let rules = &mut state.physical_optimizers().get_or_insert_default().rules;
        rules.retain(|rule| ![FIRST_RULE_NAME, RULE_NAME].contains(&rule.name()));
        rules.insert(0, Arc::new(NoteSorts));
        rules.push(Arc::new(MemweirRule(session)));
        if statements.is_some() {
            state.analyzer().get_or_insert_default().rules.insert(0, Arc::new(prepared::Unwrap));
        }
        let state = state.with_runtime_env(Arc::new(environment)).build();

        // Clones of the context stay as they are. Without any, what refers to it weakly keeps working,
        // as URL tables do.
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

    fn environment(&self, old: &Arc<RuntimeEnv>) -> (SessionDisk, RuntimeEnv) {
        let metadata = old.cache_manager.get_file_metadata_cache();
        let metadata_bytes = self.runtime.capacity_bytes() / METADATA_SHARE;
        metadata.update_cache_limit(metadata.cache_limit().min(metadata_bytes));
        let is_private = Arc::strong_count(old) == 1 && Arc::strong_count(&old.disk_manager) == 1;
        let (disk, disk_manager) = SessionDisk::new(&self.runtime, &old.disk_manager, is_private);
        let object_store_registry = ReservingRegistry::around(&old.object_store_registry);
        (disk, RuntimeEnv { disk_manager, object_store_registry, ..RuntimeEnv::clone(old) })
    }
}
