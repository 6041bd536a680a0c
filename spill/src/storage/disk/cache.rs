//! How much of the page cache spill files may take.
//!
//! Dirty pages count against a cgroup, and cannot be reclaimed until they are written. So cached files
//! take only a small share of the memory that is [spare](SpillCache::spare_bytes). Every byte of such a
//! file counts, free or not, whether or not the kernel still has it.

use std::time::{Duration, Instant};

use memweir_tracker::{Lock, SpillCache};

use crate::storage::faults::SpillFaults;

/// How often the cleaner measures spare memory while blocks are cached.
pub(super) const MEASURE_INTERVAL: Duration = Duration::from_millis(50);
/// The oldest measurement that places a block. It is longer, so that the cleaner does the measuring.
pub(super) const TRUSTED_AGE: Duration = Duration::from_millis(100);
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

#[derive(Clone, Copy)]
struct Measurement {
    /// From the last measurement that succeeded.
    spare_bytes: u64,
    has_failed: bool,
    at: Instant,
}

impl Measurement {
    fn after(last: Option<Self>, spare_bytes: Option<u64>) -> Self {
        let has_failed = spare_bytes.is_none();
        let spare_bytes = spare_bytes.or(last.map(|last| last.spare_bytes)).unwrap_or(0);
        Self { spare_bytes, has_failed, at: Instant::now() }
    }

    fn allowance(self, cached_bytes: u64) -> Allowance {
        match Allowance::of(self.spare_bytes, cached_bytes) {
            Allowance::Grow(_) if self.has_failed => Allowance::Grow(0),
            allowance => allowance,
        }
    }
}

pub(crate) struct PageCache {
    faults: SpillFaults,
    /// Not held while measuring, which reads files.
    last: Lock<Option<Measurement>>,
}

impl PageCache {
    pub fn new(faults: SpillFaults) -> Self {
        Self { faults, last: Lock::default() }
    }

    /// `own_bytes` are the cached bytes of the store that asks. Measures again after `max_age`.
    pub(super) fn allowance(&self, own_bytes: u64, max_age: Duration) -> Allowance {
        if let Some(spare_bytes) = self.faults.spare_bytes() {
            // Faults are for one store, so other stores must not take from them.
            return Allowance::of(spare_bytes, own_bytes);
        }
        let last = *self.last.lock();
        let measurement = last.filter(|last| last.at.elapsed() < max_age).unwrap_or_else(|| {
            let new = Measurement::after(last, SpillCache::spare_bytes().ok());
            *self.last.lock().insert(new)
        });
        measurement.allowance(SpillCache::cached_bytes())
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

    #[test]
    fn a_failed_measurement_neither_grants_nor_evicts_more_than_the_last() {
        let failed = Measurement::after(Some(Measurement::after(None, Some(1000))), None);
        assert_eq!([failed.allowance(60), failed.allowance(501)], [Grow(0), Evict]);
        assert_eq!(Measurement::after(Some(failed), Some(1000)).allowance(60), Grow(40));
    }
}
