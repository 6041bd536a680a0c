//! Workload groups: a limit, a concurrency cap and a sharing rule for a class of tasks.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::account::{AccountPin, UNLIMITED};
use crate::manager::MemoryManager;
use crate::scope::untracked;
use crate::settings::{SettingsError, Size, require};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::push_weak;

/// How a group's limit is divided among its running tasks. A task's own limit applies as well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlotPolicy {
    /// It is not divided.
    #[default]
    None,
    /// A task may have the limit times its slots, divided by `max_concurrency`.
    Fixed,
    /// A task may have the limit times its slots, divided by the slots now running. This applies
    /// only while the group is above its low watermark.
    Dynamic,
}

/// The settings of a [`WorkloadGroup`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupSettings {
    /// The most that its tasks may hold together. A percentage is of the runtime's limit.
    pub limit: Size,
    /// Spilling aims for this. A percentage is of `limit`; 75% by default.
    pub low_watermark: Size,
    /// Spilling starts above this. A percentage is of `limit`; 85% by default.
    pub high_watermark: Size,
    /// Lets the group's queries spill. On by default.
    pub spill: bool,
    /// How many slots may run at once. Further tasks queue in order.
    pub max_concurrency: Option<usize>,
    /// How the limit is divided.
    pub slot_policy: SlotPolicy,
}

impl Default for GroupSettings {
    fn default() -> Self {
        Self {
            limit: Size::Percent(100.0),
            low_watermark: Size::Percent(75.0),
            high_watermark: Size::Percent(85.0),
            spill: true,
            max_concurrency: None,
            slot_policy: SlotPolicy::None,
        }
    }
}

impl GroupSettings {
    fn validate(&self, runtime_bytes: usize) -> Result<(), SettingsError> {
        let limit = self.limit.of(runtime_bytes);
        let (low, high) = (self.low_watermark.of(limit), self.high_watermark.of(limit));
        require(limit > 0, "limit", "is zero")?;
        require(limit <= runtime_bytes, "limit", "is above the runtime's limit")?;
        require(high <= limit, "high_watermark", "is above `limit`")?;
        require(low <= high, "low_watermark", "is above `high_watermark`")?;
        require(self.max_concurrency != Some(0), "max_concurrency", "is zero")?;
        let divisible = self.slot_policy != SlotPolicy::Fixed || self.max_concurrency.is_some();
        require(divisible, "slot_policy", "is `fixed`, which needs `max_concurrency`")
    }

    /// How many slots a task that asks for `slots` takes.
    pub(crate) fn slots_taken(&self, slots: usize) -> usize {
        slots.min(self.max_concurrency.unwrap_or(usize::MAX)).min(u32::MAX as usize)
    }

    /// The part of `limit_bytes` that a task with `slots` may have.
    pub(crate) fn share_bytes(
        &self,
        limit_bytes: usize,
        slots: usize,
        running_slots: usize,
    ) -> usize {
        let all_slots = match (self.slot_policy, self.max_concurrency) {
            (SlotPolicy::Fixed, Some(cap)) => cap,
            (SlotPolicy::Dynamic, _) => running_slots.max(1),
            _ => return UNLIMITED,
        };
        (limit_bytes as u128 * self.slots_taken(slots).min(all_slots) as u128 / all_slots as u128)
            as usize
    }
}

pub(crate) struct Group {
    pub(crate) name: String,
    pub(crate) account: AccountPin,
    pub(crate) spill: bool,
    pub(crate) settings: Mutex<GroupSettings>,
}

impl Group {
    /// Sets the account's thresholds from the settings.
    pub(crate) fn resize(&self, runtime_bytes: usize) {
        let settings = self.settings.lock();
        let limit = settings.limit.of(runtime_bytes);
        let shares_above = match settings.slot_policy {
            SlotPolicy::Dynamic => settings.low_watermark.of(limit).max(1),
            SlotPolicy::Fixed | SlotPolicy::None => 0,
        };
        self.account.limit_bytes.store(limit, Relaxed);
        self.account.pressure_bytes.store(settings.high_watermark.of(limit), Relaxed);
        self.account.shares_above_bytes.store(shares_above, Relaxed);
    }

    pub(crate) fn low_watermark_bytes(&self) -> usize {
        self.settings.lock().low_watermark.of(self.account.limit())
    }
}

/// A class of tasks that share a limit. Put a task in it with [`group`](crate::TaskBuilder::group).
#[derive(Clone)]
pub struct WorkloadGroup {
    pub(crate) manager: MemoryManager,
    pub(crate) group: Arc<Group>,
}

impl MemoryManager {
    /// Creates a workload group. Groups' limits may add up to more than the runtime's.
    pub fn create_group(
        &self,
        name: impl AsRef<str>,
        settings: GroupSettings,
    ) -> Result<WorkloadGroup, SettingsError> {
        settings.validate(self.limit_bytes())?;
        untracked(|| {
            let group = Arc::new(Group {
                name: name.as_ref().to_owned(),
                account: AccountPin::open(Some(&self.shared.root)),
                spill: settings.spill,
                settings: Mutex::new(settings),
            });
            let mut state = self.shared.state.lock();
            group.resize(self.limit_bytes());
            push_weak(&mut state.registry.groups, &group);
            Ok(WorkloadGroup { manager: self.clone(), group })
        })
    }
}

impl WorkloadGroup {
    /// The name that it was created with.
    pub fn name(&self) -> &str {
        &self.group.name
    }

    /// Bytes that its tasks use, leftovers included.
    pub fn used_bytes(&self) -> usize {
        self.group.account.used_bytes()
    }

    /// Its limit.
    pub fn limit_bytes(&self) -> usize {
        self.group.account.limit()
    }

    /// Whether its own switch lets its tasks spill.
    pub fn spill_enabled(&self) -> bool {
        self.group.spill
    }

    /// Changes its limit. A lower one acts at its tasks' next safe points.
    pub fn set_limit(&self, limit: impl Into<Size>) -> Result<(), SettingsError> {
        let limit = limit.into();
        {
            let mut settings = self.group.settings.lock();
            let changed = GroupSettings { limit, ..settings.clone() };
            changed.validate(self.manager.limit_bytes())?;
            *settings = changed;
        }
        self.manager.shared.limits_changed();
        Ok(())
    }
}

impl fmt::Debug for WorkloadGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WorkloadGroup").field("name", &self.name()).finish_non_exhaustive()
    }
}
