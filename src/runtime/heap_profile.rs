//! The switches of heap sampling, and each task's profiles.

use memweir_tracker::{HeapProfile, ProfileMoment};

use super::Runtime;

impl Runtime {
    /// Samples about one allocation in 512 KiB with its call stack, in every task that has no switch
    /// of its own. It acts at once. Blocks that were allocated while it was off are in no profile.
    pub fn set_heap_sampling(&self, is_on: bool) {
        self.0.manager.set_heap_sampling(is_on);
    }

    /// What [`set_heap_sampling`](Self::set_heap_sampling) last set. It starts off.
    pub fn is_heap_sampling(&self) -> bool {
        self.0.manager.is_heap_sampling()
    }

    /// Overrides the runtime's switch for one task. Returns false if no such task is queued or running.
    pub fn set_task_heap_sampling(&self, task_id: u64, is_on: bool) -> bool {
        self.0.manager.set_task_heap_sampling(task_id, is_on)
    }

    /// Whether this task is queued or running, and is sampled by its own switch or the runtime's.
    pub fn is_task_heap_sampling(&self, task_id: u64) -> bool {
        self.0.manager.is_task_heap_sampling(task_id)
    }

    /// Which code holds the memory of a running or recently ended task.
    ///
    /// It is `None` if the task has no samples and is not being sampled, or has had no such moment.
    /// It reads the program's symbols, which can block for a second.
    pub fn heap_profile(&self, task_id: u64, moment: ProfileMoment) -> Option<HeapProfile> {
        self.0.manager.heap_profile(task_id, moment)
    }
}
