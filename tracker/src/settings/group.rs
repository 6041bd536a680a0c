//! A workload group's settings, and the arithmetic of its slots.

use serde::{Deserialize, Serialize};

use super::size::Size;
use super::{SettingsError, require};
use crate::account::UNLIMITED;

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

/// The settings of a [`WorkloadGroup`](crate::WorkloadGroup).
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
    pub(crate) fn validate(&self, runtime_bytes: usize) -> Result<(), SettingsError> {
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
