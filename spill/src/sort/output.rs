//! The block that a merge fills: in key order, or with a range of keys in no order.

use super::entries::ENTRY_BYTES;
use super::key_range::KeyRange;
use crate::storage::Block;

/// The waiting chunks may take one part in so many of a range's block.
const WAITING_SHARE: usize = 3;
/// Shorter chunks would save less than it costs to sort their range.
const LEAST_CHUNK_BYTES: usize = 128;
/// Keeps the positions in a range within 32 bits.
const MOST_RANGE_BYTES: usize = 1 << 30;

pub(super) struct Output {
    pub block: Block,
    rows: usize,
    pub chunk_bytes: usize,
    /// What each record counts for besides its own bytes.
    pub entry_bytes: usize,
    /// What is left for whole chunks.
    pub room_bytes: usize,
    /// The run of the last records, and whether any came from another.
    run: usize,
    is_mixed: bool,
}

impl Output {
    pub fn sorted(mut block: Block) -> Self {
        block.clear();
        let room_bytes = block.capacity();
        Self { block, rows: 0, chunk_bytes: 0, entry_bytes: 0, room_bytes, run: 0, is_mixed: false }
    }

    /// Its records and their entries together stay within the block's capacity.
    pub fn unsorted(block: Block, runs: usize) -> Self {
        let bytes = block.capacity().min(MOST_RANGE_BYTES);
        let chunk_bytes = bytes / WAITING_SHARE / runs.max(1);
        let chunk_bytes = if chunk_bytes < LEAST_CHUNK_BYTES { 0 } else { chunk_bytes };
        let room_bytes = bytes - runs * chunk_bytes;
        Self { chunk_bytes, entry_bytes: ENTRY_BYTES, room_bytes, ..Self::sorted(block) }
    }

    pub fn into_block(self) -> (Block, u64) {
        (self.block, self.rows as u64)
    }

    pub fn into_range(self) -> KeyRange {
        let is_sorted = self.chunk_bytes == 0 || !self.is_mixed;
        KeyRange { block: self.block, rows: self.rows, is_sorted }
    }

    #[inline(always)]
    pub fn append(&mut self, run: usize, records: &[u8], rows: usize) {
        self.is_mixed |= (self.rows > 0) & (run != self.run);
        (self.run, self.rows) = (run, self.rows + rows);
        let fits = self.block.append([records]);
        assert!(fits, "an output keeps room for the waiting chunks");
    }
}
