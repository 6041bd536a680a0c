//! The page cache that spill files hold, and the memory that no limit has a claim on.
//!
//! Every store and every manager of a process shares one container, so the figures are the process's.
//! They guard no other data, and need no ordering.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fs, io};

use super::{SystemMemory, kib_field};

static CACHED_BYTES: AtomicU64 = AtomicU64::new(0);
static DIRTY_BYTES: AtomicU64 = AtomicU64::new(0);
/// The sums over all managers.
static PROCESS_LIMIT_BYTES: AtomicU64 = AtomicU64::new(0);
static BUDGET_BYTES: AtomicU64 = AtomicU64::new(0);

/// More than any machine has, and small enough that the sums cannot overflow.
const MAX_CLAIM_BYTES: u64 = 1 << 46;
/// This share of the container is never spare. It is above the collector's marks.
const RESERVE_SHARE: u64 = 8;

/// What spill storage needs to know and to report in order to use the page cache.
#[derive(Debug)]
pub struct SpillCache(());

impl SpillCache {
    /// The page cache that spill files may be holding.
    pub fn cached_bytes() -> u64 {
        CACHED_BYTES.load(Relaxed)
    }

    /// Changes [`cached_bytes`](Self::cached_bytes).
    pub fn count(change_bytes: i64) {
        CACHED_BYTES.fetch_add(change_bytes.cast_unsigned(), Relaxed);
    }

    /// The part of that which was written since its owner last wrote it back.
    pub fn dirty_bytes() -> u64 {
        DIRTY_BYTES.load(Relaxed)
    }

    /// Changes [`dirty_bytes`](Self::dirty_bytes). They count as available memory, so their owner
    /// must write them back when [`spare_bytes`](Self::spare_bytes) falls.
    pub fn count_dirty(change_bytes: i64) {
        DIRTY_BYTES.fetch_add(change_bytes.cast_unsigned(), Relaxed);
    }

    /// Measures what would be available if every limit and budget of this process were used in
    /// full, less an eighth of the container. The bytes that spill files have cached are part of it.
    pub fn spare_bytes() -> io::Result<u64> {
        let (before, system) = (anonymous_bytes(), SystemMemory::poll()?);
        let own_bytes = before.min(anonymous_bytes());
        let unused_bytes = PROCESS_LIMIT_BYTES.load(Relaxed).saturating_sub(own_bytes);
        Ok(spare_bytes(&system, unused_bytes + BUDGET_BYTES.load(Relaxed)))
    }
}

fn spare_bytes(system: &SystemMemory, claimed_bytes: u64) -> u64 {
    let reserve_bytes = system.total_bytes as u64 / RESERVE_SHARE;
    (system.available_bytes as u64).saturating_sub(claimed_bytes + reserve_bytes)
}

/// The part of a process limit that is in use and not available. Zero, where the system does not
/// tell, errs on the safe side.
fn anonymous_bytes() -> u64 {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    kib_field(&status, "RssAnon:").unwrap_or(0) as u64
}

/// One manager's limit or budget, which is not spare for as long as this lives.
pub(crate) struct Claim {
    sum: &'static AtomicU64,
    bytes: AtomicU64,
}

impl Claim {
    pub(crate) fn new(is_budget: bool) -> Self {
        let sum = if is_budget { &BUDGET_BYTES } else { &PROCESS_LIMIT_BYTES };
        Self { sum, bytes: AtomicU64::new(0) }
    }

    pub(crate) fn set(&self, bytes: usize) {
        let bytes = MAX_CLAIM_BYTES.min(bytes as u64);
        self.sum.fetch_add(bytes, Relaxed);
        self.sum.fetch_sub(self.bytes.swap(bytes, Relaxed), Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::TotalSource;

    #[test]
    fn only_memory_beyond_the_limit_and_an_eighth_of_the_container_is_spare() {
        let spare = |available_bytes, claimed_bytes| {
            let source = TotalSource::Ram;
            spare_bytes(&SystemMemory { total_bytes: 800, source, available_bytes }, claimed_bytes)
        };
        // The default limit of 90%, unused and half used.
        assert_eq!([spare(800, 720), spare(440, 360)], [0, 0]);
        // A limit of 200, alone and beside a neighbour that grows.
        assert_eq!([spare(800, 200), spare(400, 200), spare(250, 200)], [500, 100, 0]);
    }

    #[test]
    fn a_claim_counts_at_its_last_size_until_it_is_dropped() {
        static SUM: AtomicU64 = AtomicU64::new(0);
        let [one, other] = [(); 2].map(|()| Claim { sum: &SUM, bytes: AtomicU64::new(0) });
        one.set(usize::MAX);
        other.set(30);
        one.set(5);
        assert_eq!(SUM.load(Relaxed), 35);
        drop(other);
        assert_eq!(SUM.load(Relaxed), 5);
    }
}
