//! A session that memweir is installed in: what its own settings and the host's make of a query.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session as HostSession;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::disk_manager::DEFAULT_MAX_TEMP_DIRECTORY_SIZE;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::LogicalPlan;
use memweir::limits::WorkloadGroup;
use memweir::{Bytes, Lock, TaskBuilder};

use crate::disk::{SessionDisk, SpillPlace};
use crate::{Node, SessionMemory};

/// A smaller pool has no room for memweir's operators. DataFusion's own run, and keep to it themselves.
const LEAST_POOL_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Session {
    memory: SessionMemory,
    pub(crate) disk: SessionDisk,
    room: Lock<Room>,
}

/// What the rule may count on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Room {
    /// The most that one query could hold if it ran alone.
    pub(crate) ceiling_bytes: usize,
    /// memweir's operators can run and spill.
    pub(crate) replaces_nodes: bool,
    pub(crate) forces_spill: bool,
    pub(crate) has_pool_limit: bool,
}

impl Session {
    pub(crate) fn new(memory: SessionMemory, disk: SessionDisk, environment: &RuntimeEnv) -> Self {
        let session = Self { memory, disk, room: Lock::default() };
        session.observe(environment);
        session
    }

    /// As of the latest plan.
    pub(crate) fn room(&self) -> Room {
        *self.room.lock()
    }

    fn observe(&self, environment: &RuntimeEnv) {
        let SessionMemory { runtime, group, .. } = &self.memory;
        let place = self.disk.place_of(&environment.disk_manager);
        let replaces_nodes = runtime.spill_store().is_some()
            && group.as_ref().is_none_or(WorkloadGroup::spill_enabled)
            && matches!(place, SpillPlace::Runtime | SpillPlace::Store(_))
            && pool_bytes(environment).is_none_or(|bytes| bytes >= LEAST_POOL_BYTES);
        let (ceiling_bytes, forces_spill) =
            (self.ceiling_bytes(environment), runtime.forces_spill());
        let has_pool_limit = pool_bytes(environment).is_some();
        *self.room.lock() = Room { ceiling_bytes, replaces_nodes, forces_spill, has_pool_limit };
    }

    fn query_limit_bytes(&self, environment: &RuntimeEnv) -> Option<usize> {
        let pool_bytes = pool_bytes(environment).filter(|&bytes| bytes >= LEAST_POOL_BYTES);
        self.memory.query_limit_bytes.into_iter().chain(pool_bytes).min()
    }

    pub(crate) fn ceiling_bytes(&self, environment: &RuntimeEnv) -> usize {
        let SessionMemory { runtime, group, .. } = &self.memory;
        let limits =
            [self.query_limit_bytes(environment), group.as_ref().map(WorkloadGroup::limit_bytes)];
        limits.into_iter().flatten().fold(runtime.capacity_bytes(), usize::min)
    }

    /// The task of a query that runs in `host`.
    pub(crate) fn describe_query(&self, host: &TaskContext, place: &SpillPlace) -> TaskBuilder {
        let (memory, environment) = (&self.memory, host.runtime_env());
        let quota_bytes =
            memory.spill_quota_bytes.into_iter().chain(directory_bytes(&environment)).min();

        let mut query = memory.runtime.query(host.task_id().as_ref().unwrap_or(&memory.label));
        query = self.query_limit_bytes(&environment).into_iter().fold(query, TaskBuilder::limit);
        query = quota_bytes.into_iter().fold(query, TaskBuilder::spill_quota);
        query = memory.group.iter().fold(query, TaskBuilder::group);
        query = memory.timeout.into_iter().fold(query, TaskBuilder::timeout);
        match place {
            SpillPlace::Runtime => query,
            SpillPlace::Store(store) => query.spill_store(store.clone()),
            SpillPlace::Factory | SpillPlace::Nowhere(_) => query.spill(false),
        }
    }
}

/// What to add to an error of memweir's, which knows only its own settings.
pub(crate) fn advice(environment: &RuntimeEnv, place: &SpillPlace) -> String {
    let mut advice = String::new();
    if let SpillPlace::Nowhere(why) = place {
        advice += &format!("; the query could not spill because {why}");
    }
    let pool = pool_bytes(environment).map(|bytes| ("memory_limit", bytes));
    let directory =
        directory_bytes(environment).map(|bytes| ("max_temp_directory_size", bytes as usize));
    for (name, bytes) in pool.into_iter().chain(directory) {
        advice += &format!("; the session's `datafusion.runtime.{name}` is {}", Bytes(bytes));
    }
    advice
}

fn directory_bytes(environment: &RuntimeEnv) -> Option<u64> {
    Some(environment.disk_manager.max_temp_directory_size())
        .filter(|&bytes| bytes != DEFAULT_MAX_TEMP_DIRECTORY_SIZE)
}

fn pool_bytes(environment: &RuntimeEnv) -> Option<usize> {
    match environment.memory_pool.memory_limit() {
        MemoryLimit::Finite(bytes) => Some(bytes),
        MemoryLimit::Infinite | MemoryLimit::Unknown => None,
    }
}

/// Looks at the pool and the disk manager before each plan. `SET` can replace them, and DataFusion
/// shows them to no rule.
#[derive(Debug)]
pub(crate) struct ObservingPlanner {
    pub(crate) session: Arc<Session>,
    pub(crate) planner: Arc<dyn QueryPlanner + Send + Sync>,
}

#[async_trait]
impl QueryPlanner for ObservingPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        host: &dyn HostSession,
    ) -> Result<Node> {
        self.session.observe(host.runtime_env());
        self.planner.create_physical_plan(plan, host).await
    }
}
