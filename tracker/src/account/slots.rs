//! A growable table whose entries never move, and the set of its free indexes.
//!
//! Any index can be read without a lock. The lowest free index is used first, so that after a burst
//! the high ones stay free and their pages can be given back.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::sync::{AllAtomic, Pages};

/// Segment `n` holds `FIRST_SEGMENT << n` entries.
const FIRST_SEGMENT: usize = if cfg!(memweir_loom) { 16 } else { 1024 };
/// Indexes stay under 2^30, above which are the ids of sampled blocks.
const SEGMENTS: usize = 20;

/// Fewer freed bytes than this are not worth system calls.
const LEAST_TRIM_BYTES: usize = 64 << 10;

pub(super) struct Slots<T: 'static>([OnceLock<Pages<T>>; SEGMENTS]);

/// The segment of an index, and the offset in it.
#[inline]
fn locate(index: u32) -> (usize, usize) {
    let position = index as usize + FIRST_SEGMENT;
    let segment = (position.ilog2() - FIRST_SEGMENT.ilog2()) as usize;
    (segment, position - (FIRST_SEGMENT << segment))
}

impl<T: AllAtomic> Slots<T> {
    pub(super) const fn new() -> Self {
        Self([const { OnceLock::new() }; SEGMENTS])
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&'static T> {
        let (segment, offset) = locate(index);
        self.0.get(segment)?.get()?.items().get(offset)
    }

    /// The lowest free index, and its entry as it was left or zeroed.
    pub(super) fn take(&self, free: &mut FreeSet) -> (u32, &'static T) {
        let index = free.take();
        let (segment, offset) = locate(index);
        let pages = self.0[segment].get_or_init(|| Pages::new(FIRST_SEGMENT << segment));
        (index, &pages.items()[offset])
    }

    /// Gives back the pages that hold free entries alone.
    pub(super) fn trim(&self, free: &mut FreeSet) {
        if free.freed_since_trim * size_of::<T>() < LEAST_TRIM_BYTES {
            return;
        }
        free.freed_since_trim = 0;
        for (&end, &start) in &free.ranges {
            let (first, last) = (locate(start), locate(end));
            for segment in first.0..=last.0 {
                let Some(pages) = self.0.get(segment).and_then(OnceLock::get) else { break };
                let from = if segment == first.0 { first.1 } else { 0 };
                pages.discard(from..if segment == last.0 { last.1 } else { pages.items().len() });
            }
        }
    }
}

/// The free indexes of one table.
pub(super) struct FreeSet {
    /// The start of each range by its end. The last one is open-ended, and is missing until first used.
    ranges: BTreeMap<u32, u32>,
    first: u32,
    pub(super) taken: usize,
    freed_since_trim: usize,
}

impl FreeSet {
    pub(super) const fn starting_at(first: u32) -> Self {
        Self { ranges: BTreeMap::new(), first, taken: 0, freed_since_trim: 0 }
    }

    fn take(&mut self) -> u32 {
        self.taken += 1;
        let Some(mut lowest) = self.ranges.first_entry() else {
            self.ranges.insert(u32::MAX, self.first + 1);
            return self.first;
        };
        let index = *lowest.get();
        *lowest.get_mut() += 1;
        if index + 1 == *lowest.key() {
            lowest.remove();
        }
        index
    }

    pub(super) fn insert(&mut self, index: u32) {
        self.taken -= 1;
        self.freed_since_trim += 1;
        let start = self.ranges.remove(&index).unwrap_or(index);
        match self.ranges.range_mut(index + 1..).next() {
            Some((_, next_start)) if *next_start == index + 1 => *next_start = start,
            _ => _ = self.ranges.insert(index + 1, start),
        }
    }
}

#[cfg(all(test, not(memweir_loom)))]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn the_lowest_free_index_is_taken_and_a_trim_spares_every_entry_in_use() {
        let mut rng = memweir_testing::seeded_rng();
        let (slots, mut free) = (Slots::<AtomicU64>::new(), FreeSet::starting_at(2));
        let mut unused: BTreeSet<u32> = (2..40_000).collect();
        for _ in 0..4 {
            while let Some(lowest) = unused.pop_first() {
                let (index, entry) = slots.take(&mut free);
                assert_eq!(index, lowest);
                entry.store(1, Relaxed);
            }
            let start = rng.u32(2..20_000);
            unused.extend((start..start + 15_000).chain((0..500).map(|_| rng.u32(2..40_000))));
            let mut order = Vec::from_iter(unused.clone());
            rng.shuffle(&mut order);
            order.into_iter().for_each(|index| free.insert(index));
            slots.trim(&mut free);
            let is_zero = |index: &u32| slots.get(*index).unwrap().load(Relaxed) == 0;
            let zeroed: BTreeSet<u32> = (2..40_000).filter(is_zero).collect();
            assert!(zeroed.is_subset(&unused) && !zeroed.is_empty());
        }
    }
}
