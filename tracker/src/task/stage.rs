//! One operator of a task, and the instances whose counters make up its profile.

use std::sync::Arc;

use super::scope::Scope;
use crate::lock::Lock;
use crate::profile::{OperatorProfile, Profiled};

pub(crate) struct StageCore {
    pub(crate) scope: Arc<Scope>,
    pub(crate) instances: Lock<Vec<Box<dyn Profiled>>>,
    /// The figures of the instances that were dropped. It is locked after `instances`.
    pub(crate) ended: Lock<OperatorProfile>,
}

impl StageCore {
    pub(crate) fn profile(&self) -> OperatorProfile {
        let used_bytes = self.scope.account.used_bytes();
        let instances = self.instances.lock();
        let ended = self.ended.lock().clone();
        let mut profile = OperatorProfile {
            label: self.scope.label.to_string(),
            used_bytes,
            peak_bytes: used_bytes.max(self.scope.account.peak_bytes()).max(ended.peak_bytes),
            ..ended
        };
        for instance in instances.iter() {
            profile.drivers += 1;
            instance.add_to(&mut profile);
        }
        profile.spilled = profile.spilled();
        profile
    }

    /// Takes over the figures of an earlier stage of its label that has ended, and drops that.
    pub(crate) fn succeed_ended(&self) {
        let has_ended = |other: &Arc<Self>| {
            Arc::strong_count(other) == 1
                && other.scope.label == self.scope.label
                && other.instances.lock().iter().all(|instance| instance.has_ended())
        };
        let mut stages = self.scope.task.stages.lock();
        let earlier = stages.iter().position(has_ended).map(|at| stages.remove(at));
        drop(stages);
        if let Some(profile) = earlier.map(|earlier| earlier.profile()) {
            *self.ended.lock() = profile;
        }
    }
}
