//! [`Stage`]: the handle of one operator of a task.

use std::fmt;
use std::sync::Arc;

use super::SpillShare;
use super::tracker::MemTracker;
use crate::account::untracked;
use crate::lock::Lock;
use crate::profile::{OperatorProfile, Profiled};
use crate::task::StageCore;

/// One operator of a [`Task`](crate::Task): the tracker and the profile that its instances share.
#[derive(Clone)]
pub struct Stage {
    pub(super) core: Arc<StageCore>,
    tracker: MemTracker,
    spill_share: SpillShare,
}

impl Stage {
    pub(super) fn new(tracker: MemTracker, spill_share: SpillShare) -> Self {
        untracked(|| {
            let scope = Arc::clone(&tracker.handle.scope);
            let (instances, ended) = (Lock::default(), Lock::default());
            let core = Arc::new(StageCore { scope, instances, ended });
            core.scope.task.stages.lock().push(Arc::clone(&core));
            Self { core, tracker, spill_share }
        })
    }

    /// Adds an instance, which `make` builds from a new tracker under the stage's. A driver does this
    /// for each operator that it is given. `make` must not use the stage's profile. The stage keeps a
    /// clone of the instance, which must therefore hold neither the stage nor its task.
    pub fn add_instance<I: Profiled + Clone>(&self, make: impl FnOnce(MemTracker) -> I) -> I {
        untracked(|| {
            let mut instances = self.core.instances.lock();
            let mut ended = self.core.ended.lock();
            for instance in instances.extract_if(.., |instance| instance.has_ended()) {
                ended.drivers += 1;
                instance.add_to(&mut ended);
            }
            let number = ended.drivers + instances.len();
            let instance = make(self.tracker.tracker(format!("driver {number}")));
            instances.push(Box::new(instance.clone()));
            instance
        })
    }

    /// Its task's [`spill_quota`](crate::Task::spill_quota).
    pub fn spill_quota<T: 'static>(&self) -> Option<&T> {
        self.spill_share.as_ref()?.downcast_ref()
    }

    /// What its instances have done so far.
    pub fn profile(&self) -> OperatorProfile {
        self.core.profile()
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stage").field(&self.tracker).finish()
    }
}
