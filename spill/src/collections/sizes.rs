//! What items take in memory: the estimate from their shape, corrected by measuring a sample.
//!
//! A shape cannot see the width of a `None`, a small variant or a tree's node. Items of very different
//! sizes are seldom made of the same parts, so each power of two has its own correction.

use std::mem::needs_drop;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use memweir_tracker::{Lock, MemTracker};

use super::item::{Item, decode, unstorable};
use super::shape::Shape;
use crate::error::Error;

/// A ratio of one.
const UNIT: usize = 16;

pub(super) struct Sizes {
    /// The largest ratio of measured to estimated bytes. Zero before the first sample.
    ratios: [AtomicU32; usize::BITS as usize],
    /// Holds one sample at a time, and nothing else.
    pub(super) tracker: MemTracker,
    sampling: Lock<()>,
}

impl Sizes {
    pub(super) fn new(tracker: MemTracker) -> Self {
        Self { ratios: [const { AtomicU32::new(0) }; _], tracker, sampling: Lock::default() }
    }

    #[inline(always)]
    fn ratio<T>(&self, shape: Shape) -> &AtomicU32 {
        &self.ratios[(shape.memory_bytes::<T>() | 1).ilog2() as usize]
    }

    /// Whether no item of about this size has been measured.
    #[inline(always)]
    pub(super) fn needs_sample<T>(&self, shape: Shape) -> bool {
        needs_drop::<T>() && self.ratio::<T>(shape).load(Relaxed) == 0
    }

    /// The memory of a decoded `T` of this shape, its heap included.
    #[inline(always)]
    pub(super) fn memory_bytes<T>(&self, shape: Shape) -> usize {
        let ratio = if needs_drop::<T>() { self.ratio::<T>(shape).load(Relaxed) } else { 0 };
        shape.memory_bytes::<T>().saturating_mul(UNIT.max(ratio as usize)) / UNIT
    }

    /// Encodes `item` in at most `stored_bytes`, decodes it and measures the copy. A type that cannot
    /// be stored thus fails before anything spills.
    pub(super) fn sample<T: Item>(
        &self,
        item: &T,
        shape: Shape,
        stored_bytes: usize,
    ) -> Result<(), Error> {
        let (_sampling, _scope) = (self.sampling.lock(), self.tracker.enter());
        let bytes = Vec::with_capacity(stored_bytes);
        let (bytes, mut copy) = (postcard::to_extend(item, bytes).map_err(unstorable::<T>)?, None);
        decode::<T>(&bytes, shape.fingerprint(), &mut copy)?;
        if needs_drop::<T>() {
            let with_copy_bytes = self.tracker.used_bytes();
            drop(copy);
            let heap_bytes = with_copy_bytes.saturating_sub(self.tracker.used_bytes());
            let ratio = (size_of::<T>() + heap_bytes) * UNIT / shape.memory_bytes::<T>();
            self.ratio::<T>(shape).fetch_max(ratio.max(UNIT).try_into().unwrap_or(!0), Relaxed);
        }
        Ok(())
    }
}
