//! Describes a task before it starts.

use std::sync::Arc;
use std::time::Duration;

use memweir_spill::{SpillStore, Task};
use memweir_tracker::{MemoryError, WorkloadGroup};

use crate::operator_index::OperatorIndex;

/// A task that has not started. [`Runtime::query`](crate::Runtime::query) makes one.
#[derive(Debug)]
#[must_use = "the task does not exist until it is started"]
pub struct TaskBuilder {
    limiter: memweir_tracker::TaskBuilder,
    store: Option<SpillStore>,
    spill_quota_bytes: Option<u64>,
    force_spill: bool,
    operators: Arc<OperatorIndex>,
}

impl TaskBuilder {
    pub(crate) fn new(
        limiter: memweir_tracker::TaskBuilder,
        store: Option<SpillStore>,
        force_spill: bool,
        operators: Arc<OperatorIndex>,
    ) -> Self {
        Self { limiter, store, spill_quota_bytes: None, force_spill, operators }
    }

    /// The most that the task may use and reserve.
    pub fn limit(self, limit_bytes: usize) -> Self {
        Self { limiter: self.limiter.limit(limit_bytes), ..self }
    }

    /// Memory that is held for the task until it ends. It queues until that much is free.
    pub fn minimum(self, minimum_bytes: usize) -> Self {
        Self { limiter: self.limiter.minimum(minimum_bytes), ..self }
    }

    /// Runs the task in a workload group.
    pub fn group(self, group: &WorkloadGroup) -> Self {
        Self { limiter: self.limiter.group(group), ..self }
    }

    /// How many of its group's slots the task takes: one by default, and at most all of them.
    pub fn slots(self, slots: usize) -> Self {
        Self { limiter: self.limiter.slots(slots), ..self }
    }

    /// Cancels the task this long after it is submitted, whether it is queued or running.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { limiter: self.limiter.timeout(timeout), ..self }
    }

    /// Whether the task may pass its own limit while there is room. The default is the runtime's.
    pub fn overcommit(self, overcommit: bool) -> Self {
        Self { limiter: self.limiter.overcommit(overcommit), ..self }
    }

    /// Whether the task may spill, if its group and its runtime allow it. On by default.
    pub fn spill(self, spill: bool) -> Self {
        Self { limiter: self.limiter.spill(spill), ..self }
    }

    /// Revokes each operator after every input batch, for tests. The default is the runtime's.
    pub fn force_spill(self, force_spill: bool) -> Self {
        Self { force_spill, ..self }
    }

    /// Spills to `store`, such as one from
    /// [`Runtime::spill_store_in`](crate::Runtime::spill_store_in), and not to the runtime's own.
    pub fn spill_store(self, store: SpillStore) -> Self {
        Self { store: Some(store), ..self }
    }

    /// The most spill data that the task may have on disk.
    pub fn spill_quota(self, quota_bytes: u64) -> Self {
        Self { spill_quota_bytes: Some(quota_bytes), ..self }
    }

    /// Starts the task, and blocks while it is queued.
    pub fn start(self) -> Result<Task, MemoryError> {
        let quota = self.store.map(|store| store.quota(self.spill_quota_bytes));
        Ok(self.operators.add(Task::new(self.limiter.start()?, quota, self.force_spill)))
    }

    /// Starts the task once its group has a slot for it and its minimum is free.
    ///
    /// Fails if the task times out in the queue, or if its minimum could never fit.
    pub async fn start_async(self) -> Result<Task, MemoryError> {
        let quota = self.store.map(|store| store.quota(self.spill_quota_bytes));
        let limiter = self.limiter.start_async().await?;
        Ok(self.operators.add(Task::new(limiter, quota, self.force_spill)))
    }
}
