//! Workload groups: a limit, a concurrency cap and a sharing rule for a class of tasks.

use std::fmt;
use std::sync::Arc;

use super::ManagerCore;
use crate::account::{AccountPin, untracked};
use crate::settings::{GroupSettings, SettingsError, Size};
use crate::sync::Mutex;
use crate::task::{GroupCore, push_weak};

/// A class of tasks that share a limit. Put a task in it with [`group`](crate::TaskBuilder::group).
#[derive(Clone)]
pub struct WorkloadGroup {
    pub(super) manager: Arc<ManagerCore>,
    pub(super) core: Arc<GroupCore>,
}

impl WorkloadGroup {
    pub(crate) fn new(
        manager: &Arc<ManagerCore>,
        name: &str,
        settings: GroupSettings,
    ) -> Result<Self, SettingsError> {
        manager.check_not_forked()?;
        let root = &manager.arbiter.root;
        settings.validate(root.limit_bytes())?;
        let core = untracked(|| {
            let account = AccountPin::open(Some(&root.account), Some(&root.leftovers));
            Arc::new(GroupCore {
                leftovers: AccountPin::open(Some(&account), Some(&root.leftovers)),
                name: name.to_owned(),
                account,
                spill: settings.spill,
                settings: Mutex::new(settings),
            })
        });
        manager.arbiter.update_registry(|registry| {
            core.resize(root.limit_bytes());
            push_weak(&mut registry.groups, &core);
        });
        Ok(Self { manager: Arc::clone(manager), core })
    }

    /// The name that it was created with.
    pub fn name(&self) -> &str {
        &self.core.name
    }

    /// Bytes that its tasks use, leftovers included.
    pub fn used_bytes(&self) -> usize {
        self.core.account.used_bytes()
    }

    /// Its limit.
    pub fn limit_bytes(&self) -> usize {
        self.core.account.limit()
    }

    /// Whether its own switch lets its tasks spill.
    pub fn spill_enabled(&self) -> bool {
        self.core.spill
    }

    /// Changes its limit. A lower one acts at its tasks' next safe points.
    pub fn set_limit(&self, limit: impl Into<Size>) -> Result<(), SettingsError> {
        self.manager.check_not_forked()?;
        let limit = limit.into();
        {
            let mut settings = self.core.settings.lock();
            let changed = GroupSettings { limit, ..settings.clone() };
            changed.validate(self.manager.arbiter.root.limit_bytes())?;
            *settings = changed;
        }
        self.manager.arbiter.limits_changed();
        Ok(())
    }
}

impl fmt::Debug for WorkloadGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadGroup").field("name", &self.name()).finish_non_exhaustive()
    }
}
