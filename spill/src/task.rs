//! A limiter together with what its drivers share: a spill quota, a profile and one outcome.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use memweir_tracker::{MemLimiter, MemTracker, TaskOutcome, untracked};

use crate::driver::OperatorContext;
use crate::error::Error;
use crate::lock::Mutex;
use crate::profile::{OperatorProfile, TaskProfile};
use crate::storage::SpillQuota;

/// A running query, load or compaction. It is a [`MemLimiter`] that [`Driver`](crate::Driver)s can
/// run in, and ends when its last clone and its last driver are dropped.
#[derive(Clone)]
pub struct Task(Arc<TaskState>);

struct TaskState {
    limiter: MemLimiter,
    quota: Option<SpillQuota>,
    force_spill: bool,
    stages: Arc<Mutex<Vec<Stage>>>,
    failure: OnceLock<Error>,
}

impl Task {
    /// Without a `quota` it cannot spill. With `force_spill`, each operator is revoked after every
    /// input batch, however much memory is free.
    pub fn new(limiter: MemLimiter, quota: Option<SpillQuota>, force_spill: bool) -> Self {
        let force_spill = force_spill && limiter.spill_enabled();
        if let Some(quota) = &quota {
            quota.report_to(limiter.spill_counter());
        }
        untracked(|| {
            let (stages, failure) = Default::default();
            Self(Arc::new(TaskState { limiter, quota, force_spill, stages, failure }))
        })
    }

    /// Its limiter, which it also dereferences to.
    pub fn limiter(&self) -> &MemLimiter {
        &self.0.limiter
    }

    /// Its share of the spill store.
    pub fn spill_quota(&self) -> Option<&SpillQuota> {
        self.0.quota.as_ref()
    }

    /// Names one operator of the task. Several drivers may each run an instance of it.
    pub fn stage(&self, label: impl AsRef<str>) -> Stage {
        untracked(|| {
            let (tracker, quota) = (self.0.limiter.tracker(label), self.0.quota.clone());
            let stage = Stage(Arc::new(StageState { tracker, quota, instances: Mutex::default() }));
            self.0.stages.lock().push(stage.clone());
            stage
        })
    }

    /// What it has done so far.
    pub fn profile(&self) -> TaskProfile {
        let TaskState { limiter, quota, stages, .. } = &*self.0;
        untracked(|| TaskProfile {
            label: limiter.label().to_owned(),
            peak_bytes: limiter.peak_bytes(),
            paused_time: limiter.paused_time(),
            spill_written_bytes: quota.as_ref().map_or(0, SpillQuota::written_bytes),
            spill_read_bytes: quota.as_ref().map_or(0, SpillQuota::read_bytes),
            operators: stages.lock().iter().map(Stage::profile).collect(),
        })
    }

    /// Lets another thread read its operators' profiles without keeping it from ending.
    pub fn watch_operators(&self) -> OperatorWatch {
        OperatorWatch(Arc::downgrade(&self.0.stages))
    }

    /// The first error of any of its drivers, or else its cancellation.
    pub fn failure(&self) -> Option<Error> {
        let cancellation = self.0.limiter.cancellation()?;
        Some(self.0.failure.get().cloned().unwrap_or(Error::Memory(cancellation)))
    }

    /// Stops the task's other drivers, and returns the error that all of them report.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let first = self
            .0
            .failure
            .get_or_init(|| self.0.limiter.cancellation().map_or(error, Error::Memory));
        let outcome = match first {
            Error::Memory(error) => TaskOutcome::of(error),
            _ => TaskOutcome::Failed,
        };
        self.0.limiter.cancel_as(outcome, first);
        first.clone()
    }

    pub(crate) fn forces_spill(&self) -> bool {
        self.0.force_spill
    }
}

impl Deref for Task {
    type Target = MemLimiter;

    fn deref(&self) -> &MemLimiter {
        &self.0.limiter
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.0.limiter).finish()
    }
}

/// A view of a [`Task`]'s operators, for as long as the task lives.
#[derive(Clone, Debug)]
pub struct OperatorWatch(Weak<Mutex<Vec<Stage>>>);

impl OperatorWatch {
    /// Whether the task is gone.
    pub fn is_over(&self) -> bool {
        self.0.strong_count() == 0
    }

    /// What each operator has done so far. It is empty once the task is gone.
    pub fn profiles(&self) -> Vec<OperatorProfile> {
        let Some(stages) = self.0.upgrade() else { return Vec::new() };
        untracked(|| stages.lock().iter().map(Stage::profile).collect())
    }
}

/// One operator of a [`Task`]: the tracker and the profile that its instances share.
#[derive(Clone, Debug)]
pub struct Stage(Arc<StageState>);

#[derive(Debug)]
struct StageState {
    tracker: MemTracker,
    quota: Option<SpillQuota>,
    instances: Mutex<Vec<OperatorContext>>,
}

impl Stage {
    /// The context of one more instance. [`Driver::add`](crate::Driver::add) calls this.
    pub fn context(&self) -> OperatorContext {
        untracked(|| {
            let mut instances = self.0.instances.lock();
            let tracker = self.0.tracker.tracker(format!("driver {}", instances.len()));
            let context =
                OperatorContext::new(tracker, self.0.quota.as_ref().map(SpillQuota::space));
            instances.push(context.clone());
            context
        })
    }

    /// What its instances have done so far.
    pub fn profile(&self) -> OperatorProfile {
        let tracker = &self.0.tracker;
        let mut profile = OperatorProfile {
            label: tracker.label().to_owned(),
            used_bytes: tracker.used_bytes(),
            peak_bytes: tracker.peak_bytes(),
            ..OperatorProfile::default()
        };
        for context in self.0.instances.lock().iter() {
            let spill = context.space().map(|space| space.stats()).unwrap_or_default();
            profile.add_driver(&context.counters(), spill);
        }
        profile.spilled = profile.spilled();
        profile
    }
}
