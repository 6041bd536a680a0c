//! Which parts of one file are in use: pure bookkeeping, with no system calls.
//!
//! Each byte is *live* (holds a block), *free* (allocated on disk and ready for reuse), in the
//! *current* extent (free, and next to be handed out) or *vacant* (past the end, or punched out).
//!
//! Blocks are cut from the current extent in the order they arrive, whatever their stream, so that
//! neighbours in the I/O queue are neighbours on disk and go out as one write. A cached file merges
//! no writes, so it has no current extent, and grows a block at a time.

use std::mem;
use std::ops::Range;

use super::ranges::RangeSet;
use crate::storage::PAGE_BYTES;

const MIB: u64 = 1 << 20;
/// Shorter free ranges break up merged writes, and are not worth a hole in the file.
const MIN_EXTENT_BYTES: u64 = MIB;
/// The current extent cannot be given back to the file system, so it is kept short.
const MAX_CURRENT_BYTES: u64 = 8 * MIB;
/// Larger folios make a cached write no cheaper.
const MAX_FOLIO_BYTES: u64 = 256 << 10;
/// Punching a hole locks the file, so it is done in steps.
const TRIM_STEP_BYTES: u64 = 16 * MIB;

pub(super) struct Extents {
    current: Range<u64>,
    free: RangeSet,
    vacant: RangeSet,
    pub live_bytes: u64,
    /// The size of the range that is being punched out.
    hole_bytes: u64,
}

/// How much to preallocate for a file that has `allocated_bytes`, as far as its budget allows.
fn growth_bytes(allocated_bytes: u64, budget_bytes: u64) -> u64 {
    let step = (allocated_bytes / 4).clamp(4 * MIB, 64 * MIB);
    whole_pages(step.min(budget_bytes.saturating_sub(allocated_bytes)))
}

fn whole_pages(bytes: u64) -> u64 {
    bytes - bytes % PAGE_BYTES as u64
}

impl Extents {
    pub fn new(max_file_bytes: u64) -> Self {
        let mut vacant = RangeSet::default();
        vacant.insert(0..whole_pages(max_file_bytes));
        Self { current: 0..0, free: RangeSet::default(), vacant, live_bytes: 0, hole_bytes: 0 }
    }

    /// All that is not vacant.
    pub fn allocated_bytes(&self) -> u64 {
        self.live_bytes
            + self.free.bytes()
            + (self.current.end - self.current.start)
            + self.hole_bytes
    }

    /// Some file systems lock a file while they write back and punch out a range of it.
    pub fn is_being_punched(&self) -> bool {
        self.hole_bytes > 0
    }

    /// Finds room for `bytes`, a positive number of pages, unless the file is at its largest.
    /// Returns the offset, and any range that the file grew by for it. The file grows past
    /// `budget_bytes` only for a block that fits in no free range.
    pub fn take(&mut self, bytes: u64, budget_bytes: u64) -> Option<(u64, Option<Range<u64>>)> {
        let mut growth = None;
        if self.current.end - self.current.start < bytes {
            self.free.insert(mem::take(&mut self.current));
            growth = self.grow_for(bytes, budget_bytes);
            self.current = self.free.take_longest(bytes, MAX_CURRENT_BYTES)?;
        }
        let offset = self.current.start;
        self.current.start += bytes;
        self.live_bytes += bytes;
        Some((offset, growth))
    }

    /// Adds vacant space to the free space, unless what is free will do.
    fn grow_for(&mut self, bytes: u64, budget_bytes: u64) -> Option<Range<u64>> {
        let step = growth_bytes(self.live_bytes + self.free.bytes(), budget_bytes);
        let longest = self.free.longest_bytes();
        let must_fill_gaps = self.free.bytes() >= self.live_bytes || step < bytes;
        if longest >= bytes && (longest >= MIN_EXTENT_BYTES || must_fill_gaps) {
            return None;
        }
        let growth = self.vacant.take_shortest(bytes, step)?;
        self.free.insert(growth.clone());
        Some(growth)
    }

    /// The offset of `bytes` in the free range that fits them best.
    pub fn take_free(&mut self, bytes: u64) -> Option<u64> {
        let range = self.free.take_shortest(bytes, bytes)?;
        self.live_bytes += bytes;
        Some(range.start)
    }

    /// Grows the file for `bytes`, by at most `room_bytes`. Returns the offset and the growth.
    ///
    /// The page cache gives a block one large folio only if the block is aligned to its size. The
    /// bytes that are skipped for that become free.
    pub fn take_vacant(&mut self, bytes: u64, room_bytes: u64) -> Option<(u64, u64)> {
        let alignment = MAX_FOLIO_BYTES.min(1 << bytes.trailing_zeros());
        let Range { start, end } = self.vacant.take_shortest(bytes, bytes + alignment)?;
        let fits = |offset: &u64| offset + bytes <= end.min(start.saturating_add(room_bytes));
        let offset = Some(start.next_multiple_of(alignment)).filter(fits).unwrap_or(start);
        self.free.insert(start..offset);
        self.vacant.insert(offset + bytes..end);
        self.live_bytes += bytes;
        Some((offset, offset + bytes - start))
    }

    /// Frees a block's range.
    pub fn give_back(&mut self, range: Range<u64>) {
        self.live_bytes -= range.end - range.start;
        self.free.insert(range);
    }

    /// Whether more is free than is likely to be reused, in ranges worth punching out.
    pub fn has_surplus(&self) -> bool {
        self.free.bytes() > (self.live_bytes / 2).max(TRIM_STEP_BYTES)
            && self.free.longest_bytes() >= MIN_EXTENT_BYTES
    }

    /// [`take_hole`](Self::take_hole), if there is a surplus.
    pub fn take_surplus(&mut self) -> Option<Range<u64>> {
        self.has_surplus().then(|| self.take_hole())?
    }

    /// Sets a range aside to be punched out. Nobody gets it until it is [vacated](Self::vacate).
    pub fn take_hole(&mut self) -> Option<Range<u64>> {
        let hole = self.free.take_longest(MIN_EXTENT_BYTES, TRIM_STEP_BYTES)?;
        self.hole_bytes = hole.end - hole.start;
        Some(hole)
    }

    pub fn vacate(&mut self, range: Range<u64>) {
        self.hole_bytes = 0;
        self.vacant.insert(range);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const BLOCK: u64 = 64 << 10;

    /// A file of `bytes` in which each block whose position `is_freed` has been given back.
    fn with_gaps(bytes: u64, is_freed: fn(u64) -> bool) -> Extents {
        let mut extents = Extents::new(u64::MAX);
        for position in 0..bytes / BLOCK {
            assert_eq!(extents.take(BLOCK, u64::MAX).unwrap().0, position * BLOCK);
        }
        for position in (0..bytes / BLOCK).filter(|&position| is_freed(position)) {
            extents.give_back(position * BLOCK..(position + 1) * BLOCK);
        }
        extents
    }

    #[test]
    fn growth_is_a_quarter_between_4_and_64_mib_and_within_budget() {
        let steps = [0, 16, 20, 256, 1024].map(|mib| growth_bytes(mib * MIB, u64::MAX) / MIB);
        assert_eq!(steps, [4, 4, 5, 64, 64]);
        assert_eq!((growth_bytes(MIB, MIB + 5000), growth_bytes(2 * MIB, MIB)), (4096, 0));
    }

    #[test]
    fn small_gaps_are_filled_only_when_space_is_short_or_half_is_free() {
        let next =
            |mut extents: Extents, budget_bytes| extents.take(BLOCK, budget_bytes).unwrap().1;
        assert_eq!(next(with_gaps(8 * MIB, |n| n % 4 == 0), u64::MAX), Some(8 * MIB..12 * MIB));
        assert_eq!(next(with_gaps(8 * MIB, |n| n % 4 == 0), 8 * MIB), None);
        assert_eq!(next(with_gaps(8 * MIB, |n| n % 2 == 0), u64::MAX), None);
    }

    #[test]
    fn a_file_never_passes_its_largest_size() {
        let mut extents = Extents::new(2 * BLOCK + 1);
        assert!(extents.take(3 * BLOCK, u64::MAX).is_none());
        assert!(extents.take(BLOCK, u64::MAX).is_some() && extents.take(BLOCK, u64::MAX).is_some());
        assert!(extents.take(BLOCK, u64::MAX).is_none());
        extents.give_back(0..BLOCK);
        assert_eq!(extents.take(BLOCK, u64::MAX).unwrap().0, 0);
    }

    #[test]
    fn a_cached_block_is_aligned_where_there_is_room_and_a_smaller_one_fills_the_gap() {
        let mut extents = Extents::new(u64::MAX);
        assert_eq!(extents.take_vacant(4096, MIB), Some((0, 4096)));
        assert_eq!(extents.take_vacant(BLOCK, MIB), Some((BLOCK, 2 * BLOCK - 4096)));
        assert_eq!((extents.take_free(BLOCK), extents.take_free(8192)), (None, Some(4096)));
        assert_eq!(extents.take_vacant(4096, MIB), Some((2 * BLOCK, 4096)));
        assert_eq!(extents.take_vacant(BLOCK, BLOCK), Some((2 * BLOCK + 4096, BLOCK)));
    }

    #[test]
    fn no_byte_is_handed_out_twice_or_lost() {
        let mut rng = memweir_testing::seeded_rng();
        let mut extents = Extents::new(1 << 40);
        let mut held = BTreeMap::new();
        let mut live = Vec::new();
        for step in 0..20_000 {
            let is_filling = step / 2500 % 2 == 0;
            let (range, is_surplus) = match rng.u8(..10) {
                0 => (extents.take_surplus(), true),
                choice if live.is_empty() || (choice < 8) == is_filling => {
                    let bytes = rng.u64(1..100) * PAGE_BYTES as u64;
                    let offset = match rng.u8(..4) {
                        0 => extents.take_free(bytes),
                        1 => extents.take_vacant(bytes, MIB).map(|(offset, _)| offset),
                        _ => extents.take(bytes, rng.u64(..1 << 30)).map(|(offset, _)| offset),
                    };
                    (offset.map(|offset| offset..offset + bytes), false)
                }
                _ => {
                    let range: Range<u64> = live.swap_remove(rng.usize(..live.len()));
                    held.remove(&range.start);
                    extents.give_back(range);
                    continue;
                }
            };
            let Some(range) = range else { continue };
            assert!(held.range(..range.end).next_back().is_none_or(|(_, &end)| end <= range.start));
            if is_surplus {
                extents.vacate(range);
            } else {
                held.insert(range.start, range.end);
                live.push(range);
            }
            let Extents { current, free, vacant, live_bytes, .. } = &extents;
            assert_eq!(
                current.end - current.start + free.bytes() + vacant.bytes() + live_bytes,
                1 << 40
            );
        }
    }
}
