//! The guard that ends a task when its last handle goes.

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::reservation::Reservation;
use super::{ManagerCore, SpillShare};
use crate::account::untracked;
use crate::history::EndedTask;
use crate::task::{TaskCore, TaskHeap, TaskOutcome};

pub(super) struct Running {
    pub(super) task: Arc<TaskCore>,
    pub(super) manager: Arc<ManagerCore>,
    pub(super) minimum: Option<Reservation>,
    pub(super) spill_share: SpillShare,
    pub(super) failure: OnceLock<Box<dyn Error + Send + Sync>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        // Stages refer back to the task. They drop last, even if a host's code below panics.
        let _stages = std::mem::take(&mut *self.task.stages.lock());
        // Released while the task is listed, or a round could take its bytes for pinned for ever.
        self.minimum = None;
        let (task, ManagerCore { arbiter, history, .. }) = (&self.task, &*self.manager);
        if arbiter.is_forked() {
            return;
        }
        let (leftover_bytes, now) = (task.account.used_bytes(), arbiter.now());
        // One step under the lock, so that an observer finds the task either listed or ended.
        let ended = arbiter.update_registry(|registry| {
            let has_started = registry.running.contains_key(&task.id);
            registry.end(task, now);
            let end_time = history.uptime(Instant::now());
            let ended = EndedTask::new(task, has_started, leftover_bytes, now, end_time);
            history.note_end(&ended);
            ended
        });
        untracked(|| ended.audit(&task.label));
        arbiter.arbitrate_for(task, None);
        // Symbols take memory and time, so they are not read at the cancellation, when memory is full.
        if ended.outcome == TaskOutcome::OutOfMemory {
            untracked(|| task.heap().iter().for_each(TaskHeap::report_top_sites));
        }
    }
}
