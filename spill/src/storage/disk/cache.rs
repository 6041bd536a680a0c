//! How much of the page cache spill files may take.
//!
//! Dirty pages count against a cgroup, and cannot be reclaimed until they are written. So cached files
//! take only a small share of the memory that is [spare](SpillCache::spare_bytes). Every byte of such a
//! file counts, free or not, whether or not the kernel still has it.

use std::time::{Duration, Instant};

use memweir_tracker::{Lock, SpillCache};

use crate::storage::faults::SpillFaults;

/// How long a measurement of spare memory is trusted.
pub(super) const MEASURE_INTERVAL: Duration = Duration::from_millis(50);
/// By default, Linux starts to write back when a tenth of the available memory is dirty, and
/// throttles writers soon after. Beyond that share the cache would save no write, and block a core.
const GROWTH_SHARE: u64 = 10;
/// Well above the share for growth, so that noise in the measurements evicts nothing.
const EVICTION_SHARE: u64 = 2;

/// What cached files may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allowance {
    /// Reuse their free ranges, and grow by up to this much.
    Grow(u64),
    /// Take no more blocks, and leave the cache.
    Evict,
}

impl Allowance {
    fn of(spare_bytes: u64, cached_bytes: u64) -> Self {
        if cached_bytes > spare_bytes / EVICTION_SHARE {
            return Self::Evict;
        }
        Self::Grow((spare_bytes / GROWTH_SHARE).saturating_sub(cached_bytes))
    }
}

pub(crate) struct PageCache {
    faults: SpillFaults,
    /// The spare bytes, and when they were measured.
    measured: Lock<Option<(u64, Instant)>>,
}

impl PageCache {
    pub fn new(faults: SpillFaults) -> Self {
        Self { faults, measured: Lock::default() }
    }

    /// `own_bytes` are the cached bytes of the store that asks.
    pub(super) fn allowance(&self, own_bytes: u64) -> Allowance {
        match self.faults.spare_bytes() {
            // Faults are for one store, so other stores must not take from them.
            Some(spare_bytes) => Allowance::of(spare_bytes, own_bytes),
            None => Allowance::of(self.spare_bytes(), SpillCache::cached_bytes()),
        }
    }

    fn spare_bytes(&self) -> u64 {
        let measured = &mut *self.measured.lock();
        measured.take_if(|(_, at)| at.elapsed() >= MEASURE_INTERVAL);
        measured.get_or_insert_with(|| (SpillCache::spare_bytes().unwrap_or(0), Instant::now())).0
    }
}

#[cfg(test)]
mod tests {
    use super::Allowance::{Evict, Grow};
    use super::*;

    #[test]
    fn the_cache_grows_to_a_tenth_of_spare_memory_and_is_evicted_above_half() {
        let allowances = [0, 60, 100, 500, 501].map(|cached| Allowance::of(1000, cached));
        assert_eq!(allowances, [Grow(100), Grow(40), Grow(0), Grow(0), Evict]);
        assert_eq!([Allowance::of(0, 0), Allowance::of(0, 1)], [Grow(0), Evict]);
    }
}
