//! The quota over all queries: one that the host set, or 90% of the free space.
//!
//! The counters guard no other data, so they need no ordering.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use super::usage::Usage;
use crate::storage::disk::{self, Directory};
use crate::storage::faults::SpillFaults;
use crate::storage::{QuotaScope, SpillError};

/// Free space is measured again after this many bytes, or a sixteenth of the quota if that is less.
const MEASURE_EVERY_BYTES: u64 = 16 << 20;

pub(super) struct TotalQuota {
    usage: Usage,
    follows_free_space: bool,
    /// Taken since the free space was last measured.
    unmeasured_bytes: AtomicU64,
    /// The disk space of its files, which includes gaps that blocks can reuse.
    allocated_bytes: Arc<AtomicI64>,
}

impl TotalQuota {
    pub fn new(set_bytes: Option<u64>, directories: &[Directory], faults: &SpillFaults) -> Self {
        let quota_bytes = set_bytes.unwrap_or_else(|| disk::usable_bytes(directories, 0, faults));
        Self {
            usage: Usage::new(QuotaScope::Total, quota_bytes),
            follows_free_space: set_bytes.is_none(),
            unmeasured_bytes: AtomicU64::new(0),
            allocated_bytes: Arc::default(),
        }
    }

    pub fn quota_bytes(&self) -> u64 {
        self.usage.quota_bytes.load(Relaxed)
    }

    /// The counter that its files keep up to date.
    pub fn allocated_bytes(&self) -> Arc<AtomicI64> {
        Arc::clone(&self.allocated_bytes)
    }

    /// Takes `bytes` for a block in `directories`. The default quota is measured again for a query's
    /// first block, at intervals, and before it refuses.
    pub fn take(
        &self,
        bytes: u64,
        is_first_block: bool,
        directories: &[Directory],
        faults: &SpillFaults,
    ) -> Result<(), SpillError> {
        if !self.follows_free_space {
            return self.usage.take(bytes);
        }
        let interval_bytes = MEASURE_EVERY_BYTES.min(self.quota_bytes() / 16);
        let is_due = self.unmeasured_bytes.fetch_add(bytes, Relaxed) >= interval_bytes;
        if !is_first_block && !is_due && self.usage.take(bytes).is_ok() {
            return Ok(());
        }
        self.unmeasured_bytes.store(bytes, Relaxed);
        let allocated_bytes = || u64::try_from(self.allocated_bytes.load(Relaxed)).unwrap_or(0);
        let own_bytes = allocated_bytes().max(self.usage.used_bytes.load(Relaxed));
        let quota_bytes = disk::usable_bytes(directories, own_bytes, faults);
        // A file that grew meanwhile has lowered the free space, and is not in `own_bytes`.
        let quota_bytes = quota_bytes + allocated_bytes().saturating_sub(own_bytes) / 10 * 9;
        self.usage.quota_bytes.store(quota_bytes, Relaxed);
        let used_up = |_| SpillError::free_space_used_up(&directories[0].path, quota_bytes);
        self.usage.take(bytes).map_err(used_up)
    }

    pub fn give_back(&self, bytes: u64) {
        self.usage.give_back(bytes);
    }
}
