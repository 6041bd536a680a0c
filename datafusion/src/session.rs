//! The limits of a session's queries, from `SessionMemory` and from DataFusion's own settings.

use std::time::Duration;

use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::DEFAULT_MAX_TEMP_DIRECTORY_SIZE;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use memweir::limits::WorkloadGroup;
use memweir::{Bytes, Lock, Runtime, TaskBuilder};

use crate::storage::{ReservingRegistry, SpillLocation, SpillLocator};

/// A smaller pool cannot hold memweir's operators. DataFusion's own run instead, and the pool
/// limits only them.
const LEAST_POOL_BYTES: usize = 8 << 20;

/// What the host set through `SessionMemory`.
#[derive(Clone, Debug)]
pub(crate) struct SessionSettings {
    pub(crate) runtime: Runtime,
    pub(crate) label: String,
    pub(crate) query_limit_bytes: Option<usize>,
    pub(crate) spill_quota_bytes: Option<u64>,
    pub(crate) group: Option<WorkloadGroup>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) concurrency: usize,
}

#[derive(Debug)]
pub(crate) struct Session {
    settings: SessionSettings,
    pub(crate) locator: SpillLocator,
    limits: Lock<PlanningLimits>,
    /// The host's object stores do not reserve yet.
    wraps_stores: bool,
}

/// What the optimizer needs to know of the session.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PlanningLimits {
    /// The most that one query could hold if it ran alone.
    pub(crate) ceiling_bytes: usize,
    /// memweir's operators can run and spill.
    pub(crate) replaces_nodes: bool,
    pub(crate) has_pool_limit: bool,
}

impl Session {
    pub(crate) fn new(
        settings: SessionSettings,
        locator: SpillLocator,
        environment: &RuntimeEnv,
    ) -> Self {
        let session = Self { settings, locator, limits: Lock::default(), wraps_stores: false };
        session.observe(environment);
        session
    }

    /// For plans that run in a context of the host's own.
    pub(crate) fn wrapping_stores(self) -> Self {
        Self { wraps_stores: true, ..self }
    }

    /// The environment that a query starts from, in the context `host`.
    pub(crate) fn environment_of(&self, host: &TaskContext) -> RuntimeEnv {
        let mut environment = RuntimeEnv::clone(&host.runtime_env());
        if self.wraps_stores {
            let stores = &mut environment.object_store_registry;
            *stores = ReservingRegistry::around(stores, &self.settings.runtime);
        }
        environment
    }

    /// As of the latest plan.
    pub(crate) fn limits(&self) -> PlanningLimits {
        *self.limits.lock()
    }

    /// Updates [`limits`](Self::limits) from the pool and the disk manager, which `SET` can replace.
    pub(crate) fn observe(&self, environment: &RuntimeEnv) {
        let SessionSettings { runtime, group, .. } = &self.settings;
        let location = self.locator.location_of(&environment.disk_manager);
        let replaces_nodes = runtime.spill_store().is_some()
            && group.as_ref().is_none_or(WorkloadGroup::spill_enabled)
            && matches!(location, SpillLocation::Runtime | SpillLocation::Store(_))
            && pool_bytes(environment).is_none_or(|bytes| bytes >= LEAST_POOL_BYTES);
        let ceiling_bytes = self.ceiling_bytes(environment);
        let has_pool_limit = pool_bytes(environment).is_some();
        *self.limits.lock() = PlanningLimits { ceiling_bytes, replaces_nodes, has_pool_limit };
    }

    fn query_limit_bytes(&self, environment: &RuntimeEnv) -> Option<usize> {
        let pool_bytes = pool_bytes(environment).filter(|&bytes| bytes >= LEAST_POOL_BYTES);
        self.settings.query_limit_bytes.into_iter().chain(pool_bytes).min()
    }

    pub(crate) fn ceiling_bytes(&self, environment: &RuntimeEnv) -> usize {
        let SessionSettings { runtime, group, concurrency, .. } = &self.settings;
        let shared = group.iter().map(WorkloadGroup::limit_bytes);
        let share_bytes = shared.fold(runtime.capacity_bytes(), usize::min) / concurrency;
        self.query_limit_bytes(environment).into_iter().fold(share_bytes, usize::min)
    }

    /// Describes the task of a query that runs in the context `host`.
    pub(crate) fn describe_query(
        &self,
        host: &TaskContext,
        location: &SpillLocation,
    ) -> TaskBuilder {
        let (settings, environment) = (&self.settings, host.runtime_env());
        let quota_bytes =
            settings.spill_quota_bytes.into_iter().chain(directory_bytes(&environment)).min();

        let mut query = settings.runtime.query(host.task_id().as_ref().unwrap_or(&settings.label));
        query = self.query_limit_bytes(&environment).into_iter().fold(query, TaskBuilder::limit);
        query = quota_bytes.into_iter().fold(query, TaskBuilder::spill_quota);
        query = settings.group.iter().fold(query, TaskBuilder::group);
        query = settings.timeout.into_iter().fold(query, TaskBuilder::timeout);
        match location {
            SpillLocation::Runtime => query,
            SpillLocation::Store(store) => query.spill_store(store.clone()),
            SpillLocation::Factory | SpillLocation::Nowhere(_) => query.spill(false),
        }
    }
}

/// Text to append to an out-of-memory error. It names DataFusion's settings, which memweir does not
/// know.
pub(crate) fn advice(environment: &RuntimeEnv, location: &SpillLocation) -> String {
    let mut advice = String::new();
    if let SpillLocation::Nowhere(why) = location {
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
