//! The bytes in use under one quota. The counters guard no other data, so they need no ordering.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::storage::{QuotaScope, SpillError};

pub(super) struct Usage {
    scope: QuotaScope,
    pub quota_bytes: AtomicU64,
    pub used_bytes: AtomicU64,
}

impl Usage {
    pub fn new(scope: QuotaScope, quota_bytes: u64) -> Self {
        Self { scope, quota_bytes: quota_bytes.into(), used_bytes: AtomicU64::new(0) }
    }

    pub fn take(&self, requested_bytes: u64) -> Result<(), SpillError> {
        let (scope, quota_bytes) = (self.scope, self.quota_bytes.load(Relaxed));
        let add = |used: u64| used.checked_add(requested_bytes).filter(|&sum| sum <= quota_bytes);
        self.used_bytes.try_update(Relaxed, Relaxed, add).map(drop).map_err(|used_bytes| {
            SpillError::QuotaExceeded { scope, quota_bytes, used_bytes, requested_bytes }
        })
    }

    pub fn give_back(&self, bytes: u64) {
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }
}
