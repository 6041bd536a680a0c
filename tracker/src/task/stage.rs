//! One operator of a task, and the instances whose counters make up its profile.

use std::sync::Arc;

use super::scope::Scope;
use crate::lock::Lock;
use crate::profile::{OperatorProfile, Profiled};

pub(crate) struct StageCore {
    pub(crate) scope: Arc<Scope>,
    pub(crate) instances: Lock<Vec<Box<dyn Profiled>>>,
}

impl StageCore {
    pub(crate) fn profile(&self) -> OperatorProfile {
        let used_bytes = self.scope.account.used_bytes();
        let mut profile = OperatorProfile {
            label: self.scope.label.to_string(),
            used_bytes,
            peak_bytes: used_bytes.max(self.scope.account.peak_bytes()),
            ..OperatorProfile::default()
        };
        for instance in self.instances.lock().iter() {
            profile.drivers += 1;
            instance.add_to(&mut profile);
        }
        profile.spilled = profile.spilled();
        profile
    }
}
