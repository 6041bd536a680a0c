//! [`Task`]: the handle of a query, a load, a compaction or a global object.

use std::error::Error;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::reservation::Reservation;
use super::running::Running;
use super::stage::Stage;
use super::tracker::MemTracker;
use super::{ScopeHandle, shard_of};
use crate::account::{UNLIMITED, untracked};
use crate::error::MemoryError;
use crate::profile::TaskProfile;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{SpillCounter, TaskKind, TaskOutcome};

/// A query, a load, a compaction or a global object: a scope that may have a limit, and can be
/// cancelled. It is a cheap handle, and has all of [`MemTracker`]'s methods.
///
/// The task ends when its last clone and its last driver are dropped. Its trackers and blocks may
/// live on; their bytes are then shown as leftovers under its label.
#[derive(Clone)]
pub struct Task {
    pub(super) tracker: MemTracker,
    pub(super) running: Arc<Running>,
}

impl MemTracker {
    /// The task that this scope belongs to, unless it has ended.
    pub fn task(&self) -> Option<Task> {
        let account = self.handle.task_account;
        let handle = shard_of(account).lock().get(&account.id())?.upgrade()?;
        let running = handle.running.get()?.upgrade()?;
        Some(Task::new(handle, running))
    }
}

impl Task {
    pub(super) fn new(handle: Arc<ScopeHandle>, running: Arc<Running>) -> Self {
        Self { tracker: MemTracker { handle, _running: Some(Arc::clone(&running)) }, running }
    }

    /// The task that the calling thread is in, unless it has ended.
    pub fn current() -> Option<Self> {
        MemTracker::current()?.task()
    }

    /// A number that no other task of this runtime has. Older tasks have lower ones.
    pub fn id(&self) -> u64 {
        self.running.task.id
    }

    /// What the task is for.
    pub fn kind(&self) -> TaskKind {
        self.running.task.kind
    }

    /// The task's own limit.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.running.task.limit()
    }

    /// Changes or removes the task's own limit. A lower one acts at the task's next safe point.
    pub fn set_limit(&self, limit_bytes: Option<usize>) {
        let arbiter = &self.running.manager.arbiter;
        // The peak so far was reached under the old limit.
        self.running.task.excused_peak_bytes.fetch_max(self.peak_bytes(), SeqCst);
        self.running.task.set_limit(limit_bytes.unwrap_or(UNLIMITED), arbiter.root.limit_bytes());
        arbiter.arbitrate_for(&self.running.task, None);
    }

    /// The minimum that the task started with. A flexible one may be less than it asked for.
    pub fn minimum_bytes(&self) -> usize {
        self.running.task.account.minimum_bytes()
    }

    /// The most that the task could hold if every other task that is not idle ended. Size buffers by it.
    pub fn room_bytes(&self) -> usize {
        let Running { task, manager, .. } = &*self.running;
        manager.arbiter.room_bytes(task)
    }

    /// Whether [`recall_minimum`](Self::recall_minimum) has anything to do. Ask within a worker's poll.
    pub fn has_lent_minimum(&self) -> bool {
        self.running.task.has_lent.load(SeqCst)
    }

    /// Takes back what others took of a [flexible minimum](crate::TaskBuilder::flexible_minimum).
    ///
    /// It waits for the minimums of the task's trackers like [`reserve`](MemTracker::reserve). The
    /// task's own comes back if it fits, or else at a later call. Make one call at a time.
    pub async fn recall_minimum(&self) -> Result<(), MemoryError> {
        let Running { task, manager, .. } = &*self.running;
        manager.arbiter.check_not_forked()?;
        let mut room = None;
        while let Err(bytes) =
            manager.arbiter.recall_minimum(task, room.as_ref().map_or(0, Reservation::bytes))
        {
            drop(room.take());
            room = Some(self.reserve(bytes).await?);
        }
        Ok(())
    }

    /// How long the task's reservations have waited, added up. Time in the queue is included.
    pub fn paused_time(&self) -> Duration {
        self.running.task.paused_time()
    }

    /// Makes the task's safe points fail from now on, and wakes whatever part of it is waiting.
    pub fn cancel(&self, why: impl fmt::Display) {
        self.cancel_as(TaskOutcome::Cancelled, why);
    }

    /// [`cancel`](Self::cancel) for a task that has failed, so that the history and the audit event
    /// give `outcome`. An earlier cancellation stands.
    pub fn cancel_as(&self, outcome: TaskOutcome, why: impl fmt::Display) {
        let Running { task, manager, .. } = &*self.running;
        manager.arbiter.cancel(task, outcome, untracked(|| why.to_string()), || {});
    }

    /// [`cancel_as`](Self::cancel_as), which also keeps `error` for [`failed_with`](Self::failed_with),
    /// unless the task is cancelled already. An error that held the task would keep it from ending, so
    /// it may hold only a [`detached`](MemTracker::detached) handle.
    pub fn fail(&self, outcome: TaskOutcome, error: impl Error + Send + Sync + 'static) {
        let Running { task, manager, failure, .. } = &*self.running;
        let (why, mut error) = (untracked(|| error.to_string()), Some(error));
        // An error that is not kept is dropped here, outside the arbiter's lock.
        let keep = || _ = error.take().map(|error| failure.set(Box::new(error)));
        manager.arbiter.cancel(task, outcome, why, keep);
    }

    /// The error that the task's safe points return, if it was cancelled.
    pub fn cancellation(&self) -> Option<MemoryError> {
        self.running.task.check_cancelled().err()
    }

    /// The error that cancelled the task through [`fail`](Self::fail), such as a driver's. It is
    /// `None` after any other [`cancellation`](Self::cancellation).
    pub fn failed_with(&self) -> Option<&(dyn Error + Send + Sync + 'static)> {
        self.running.failure.get().map(Box::as_ref)
    }

    /// Names one operator of the task. Several drivers may each run an instance of it.
    pub fn stage(&self, label: impl AsRef<str>) -> Stage {
        Stage::new(self.tracker(label), self.running.spill_share.clone())
    }

    /// [`stage`](Self::stage) for an operator that may run any number of times, as in a recursive query.
    /// It continues the profile of an ended stage of the same label, so that those do not accumulate.
    pub fn repeated_stage(&self, label: impl AsRef<str>) -> Stage {
        let stage = self.stage(label);
        untracked(|| stage.core.succeed_ended());
        stage
    }

    /// How many of its stages have an instance that has not ended.
    pub fn live_stages(&self) -> usize {
        let stages = self.running.task.stages.lock();
        stages.iter().filter(|stage| stage.instances.lock().iter().any(|i| !i.has_ended())).count()
    }

    /// What the task and its operators have done so far.
    pub fn profile(&self) -> TaskProfile {
        let spilled = self.spill_counter().totals();
        untracked(|| TaskProfile {
            label: self.label().to_owned(),
            peak_bytes: self.peak_bytes(),
            paused_time: self.paused_time(),
            spill_written_bytes: spilled.written_bytes(),
            spill_read_bytes: spilled.read_bytes(),
            operators: self.running.task.operator_profiles(),
        })
    }

    /// Where the task's spill I/O is counted.
    pub fn spill_counter(&self) -> &SpillCounter {
        &self.running.task.spill_counter
    }

    /// What its [`SpillTarget`](crate::SpillTarget) opened for it, if that is a `T`. memweir's spill
    /// store opens a `SpillQuota`.
    pub fn spill_quota<T: 'static>(&self) -> Option<&T> {
        self.running.spill_share.as_ref()?.downcast_ref()
    }

    /// Whether each of its operators is revoked after every input batch.
    pub fn forces_spill(&self) -> bool {
        self.running.task.force_spill
    }
}

impl Deref for Task {
    type Target = MemTracker;

    #[inline]
    fn deref(&self) -> &MemTracker {
        &self.tracker
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task")
            .field("kind", &self.kind())
            .field("label", &self.label())
            .field("used_bytes", &self.used_bytes())
            .field("limit_bytes", &self.limit_bytes())
            .finish()
    }
}
