//! What a host sets, and how it gets into a session.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use datafusion::common::runtime::set_join_set_tracer;
use datafusion::execution::disk_manager::DEFAULT_MAX_TEMP_DIRECTORY_SIZE;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::prelude::SessionContext;
use memweir::{Runtime, TaskBuilder, WorkloadGroup};

use crate::disk::{SessionDisk, SpillPlace};
use crate::object_store::ReservingRegistry;
use crate::prepared::{self, OldStatements};
use crate::rule::{FIRST_RULE_NAME, MemweirRule, NoteSorts, RULE_NAME};
use crate::{ScopeTracer, sizing};

/// The share of the runtime's capacity that DataFusion's cache of file metadata may take.
const METADATA_SHARE: usize = 16;

/// A pool's limit leaves scans and batches out, and a query's does not. So a query gets at least this.
const LEAST_POOL_LIMIT_BYTES: usize = 8 << 20;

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
        let pool_limit_bytes = pool_limit_bytes(&environment).unwrap_or(usize::MAX).into();
        let session = Session { memory: self, disk, pool_limit_bytes };
        let session_id = old.session_id().to_owned();
        let mut state = SessionStateBuilder::from(old).with_session_id(session_id);

        let execution = &mut state.config().get_or_insert_default().options_mut().execution;
        execution.target_partitions =
            execution.target_partitions.min(sizing::most_partitions(session.ceiling_bytes()));
        let rules = &mut state.physical_optimizers().get_or_insert_default().rules;
        rules.retain(|rule| ![FIRST_RULE_NAME, RULE_NAME].contains(&rule.name()));
        rules.insert(0, Arc::new(NoteSorts));
        rules.push(Arc::new(MemweirRule(Arc::new(session))));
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

    /// The most that one query could hold if it ran alone.
    fn ceiling_bytes(&self) -> usize {
        let limits = [self.query_limit_bytes, self.group.as_ref().map(WorkloadGroup::limit_bytes)];
        limits.into_iter().flatten().fold(self.runtime.capacity_bytes(), usize::min)
    }
}

/// A session that memweir is installed in.
#[derive(Debug)]
pub(crate) struct Session {
    memory: SessionMemory,
    pub(crate) disk: SessionDisk,
    /// That of its latest query, since a rule is not shown the pool.
    pool_limit_bytes: AtomicUsize,
}

impl Session {
    pub(crate) fn ceiling_bytes(&self) -> usize {
        self.memory.ceiling_bytes().min(self.pool_limit_bytes.load(Relaxed))
    }

    /// Whether memweir's operators should stand in for DataFusion's. A disk manager that is disabled
    /// does not count, since `SET` can replace it without the rule's knowing.
    pub(crate) fn replaces_nodes(&self) -> bool {
        let SessionMemory { runtime, group, .. } = &self.memory;
        runtime.spill_store().is_some()
            && group.as_ref().is_none_or(WorkloadGroup::spill_enabled)
            && !matches!(self.disk.last_place(), SpillPlace::Factory)
    }

    pub(crate) fn forces_spill(&self) -> bool {
        self.memory.runtime.forces_spill()
    }

    /// The task of a query that runs in `host`, and the most that it could hold if it ran alone.
    pub(crate) fn describe_query(
        &self,
        host: &TaskContext,
        place: &SpillPlace,
    ) -> (TaskBuilder, usize) {
        let memory = &self.memory;
        let pool_bytes = pool_limit_bytes(&host.runtime_env());
        self.pool_limit_bytes.store(pool_bytes.unwrap_or(usize::MAX), Relaxed);
        let limit_bytes = memory.query_limit_bytes.into_iter().chain(pool_bytes).min();
        let directory_bytes = Some(host.runtime_env().disk_manager.max_temp_directory_size())
            .filter(|&bytes| bytes != DEFAULT_MAX_TEMP_DIRECTORY_SIZE);
        let quota_bytes = memory.spill_quota_bytes.into_iter().chain(directory_bytes).min();

        let mut query = memory.runtime.query(host.task_id().as_ref().unwrap_or(&memory.label));
        query = limit_bytes.into_iter().fold(query, TaskBuilder::limit);
        query = quota_bytes.into_iter().fold(query, TaskBuilder::spill_quota);
        query = memory.group.iter().fold(query, TaskBuilder::group);
        query = memory.timeout.into_iter().fold(query, TaskBuilder::timeout);
        query = match place {
            SpillPlace::Runtime => query,
            SpillPlace::Store(store) => query.spill_store(store.clone()),
            SpillPlace::Factory | SpillPlace::Nowhere(_) => query.spill(false),
        };
        (query, limit_bytes.into_iter().fold(memory.ceiling_bytes(), usize::min))
    }
}

fn pool_limit_bytes(environment: &RuntimeEnv) -> Option<usize> {
    match environment.memory_pool.memory_limit() {
        MemoryLimit::Finite(bytes) => Some(bytes.max(LEAST_POOL_LIMIT_BYTES)),
        MemoryLimit::Infinite | MemoryLimit::Unknown => None,
    }
}
