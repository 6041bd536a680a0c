//! A workload group's account, and the thresholds that its settings give it.

use crate::account::AccountPin;
use crate::settings::{GroupSettings, SlotPolicy};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;

pub(crate) struct GroupCore {
    pub(crate) name: String,
    pub(crate) account: AccountPin,
    /// As the root's, for the group's tasks.
    pub(crate) leftovers: AccountPin,
    pub(crate) spill: bool,
    pub(crate) settings: Mutex<GroupSettings>,
}

impl GroupCore {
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
