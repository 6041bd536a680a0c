//! Probing for a block of rows at once.
//!
//! Whether a probe ends at a slot is unpredictable, and a mispredicted branch costs more than the
//! rest of a lookup. So every row takes one step, the unfinished rows are listed without a branch,
//! and the list is walked again until it is empty.

use std::{mem, ptr};

use memweir_alloc::prefetch;

use super::{Bucket, PartitionedHashTable};

/// Rows probed together: few enough that their buckets stay in the L1 cache between passes.
pub(crate) const SEEK_ROWS: usize = 256;

/// A position in a probe sequence: a hash plus the steps taken. Growth or a split invalidates it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cursor(u64);

impl Cursor {
    /// No table is large enough to use this bit. Clearing it keeps a step from carrying into the
    /// bits that choose the sub-table.
    const CARRY_STOP: u64 = 1 << 59;
}

impl<B: Bucket> PartitionedHashTable<B> {
    /// A cursor where a lookup of `hash` begins. It prefetches that slot.
    #[inline(always)]
    pub(crate) fn cursor(&self, hash: u64) -> Cursor {
        self.prefetch(hash);
        Cursor(hash & !Cursor::CARRY_STOP)
    }

    /// Moves each of up to [`SEEK_ROWS`] cursors to the first slot that is vacant or for which
    /// `is_match(row, bucket)` is true. `is_match` also sees vacant buckets, and should not branch.
    #[inline(always)]
    pub(crate) fn seek(&self, cursors: &mut [Cursor], is_match: impl Fn(usize, &B) -> bool) {
        const { assert!(SEEK_ROWS <= 1 << u8::BITS) };
        let rows = cursors.len();
        assert!(rows <= SEEK_ROWS);
        let mut step = |row: usize| {
            let Some(bucket) = self.bucket_at(cursors[row]) else { return false };
            let goes_on = !bucket.is_vacant() & !is_match(row, bucket);
            cursors[row].0 += u64::from(goes_on);
            // The next slot may be on another cache line.
            prefetch(ptr::from_ref(bucket).wrapping_add(goes_on.into()).cast());
            goes_on
        };

        // The first step may miss the cache. It only collects a bit for each row, so that no
        // row's load depends on the row before.
        let (mut pending, mut pending_len) = ([0_u8; SEEK_ROWS], 0);
        for first in (0..rows).step_by(u64::BITS as usize) {
            let word = first..rows.min(first + u64::BITS as usize);
            let mut bits = word.rev().fold(0, |bits, row| bits << 1 | u64::from(step(row)));
            while bits != 0 {
                pending[pending_len % SEEK_ROWS] = first as u8 + bits.trailing_zeros() as u8;
                pending_len += 1;
                bits &= bits - 1;
            }
        }
        while pending_len > 0 {
            for at in 0..mem::take(&mut pending_len) {
                let row = pending[at % SEEK_ROWS];
                pending[pending_len % SEEK_ROWS] = row;
                pending_len += usize::from(step(row.into()));
            }
        }
    }

    /// The bucket under a cursor, vacant or not. `None` if its table has no slots.
    #[inline(always)]
    pub(crate) fn bucket_at(&self, cursor: Cursor) -> Option<&B> {
        self.table_of(cursor.0).first_slot(cursor.0)
    }

    /// Whether a new key at this cursor would make the table grow or split.
    #[inline(always)]
    pub(crate) fn is_full_at(&self, cursor: Cursor) -> bool {
        self.table_of(cursor.0).is_full()
    }

    /// See [`HashTable::claim`](super::HashTable::claim).
    #[inline(always)]
    pub(crate) fn claim_at(
        &mut self,
        cursor: Cursor,
        is_match: impl FnOnce(&B) -> bool,
    ) -> Option<&mut B> {
        self.tables[self.index_of(cursor.0)].claim(cursor.0, is_match)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Entry, KeyHasher};

    /// A bucket whose hash is always the last slot of sub-table 0.
    #[derive(Clone, Copy, bytemuck::Zeroable)]
    struct Collider(usize);

    const HASH: u64 = u64::MAX >> 4;

    impl Bucket for Collider {
        fn is_vacant(&self) -> bool {
            self.0 == 0
        }

        fn hash(&self, _: &KeyHasher) -> u64 {
            HASH
        }
    }

    #[test]
    fn a_cursor_wraps_around_within_its_sub_table() {
        let mut table = PartitionedHashTable::<Collider>::new();
        table.try_split().unwrap();
        for key in 1..=40 {
            if let Entry::Vacant(slot) = table.try_entry(HASH, |_| false).unwrap() {
                slot.insert(Collider(key));
            }
        }
        let mut cursors = [table.cursor(HASH); SEEK_ROWS];
        table.seek(&mut cursors, |row, bucket| bucket.0 == row + 1);
        for (key, cursor) in (1..).zip(cursors) {
            assert_eq!(table.bucket_at(cursor).unwrap().0, if key <= 40 { key } else { 0 });
        }
    }
}
