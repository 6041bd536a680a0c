//! Records that wait to be sorted.

use std::ops::Range;

use memweir_alloc::Allocator;
use memweir_tracker::MemoryError;

use super::entries::{ENTRY_BYTES, Entries};
use crate::error::Error;
use crate::partition::SpillLayout;
use crate::record::Record;
use crate::row_layout::RowLayout;
use crate::storage::Block;

/// A record's position then fits in 32 bits.
const MAX_BLOCKS: usize = 1 << (u32::BITS - SpillLayout::MAX_OFFSET.ilog2());
/// One page of entries. From that size on, a power of two is charged exactly.
const LEAST_ENTRIES: usize = 256;

#[derive(Debug, Default)]
pub(super) struct SortBuffer {
    blocks: Vec<Block>,
    block_bytes: usize,
    rows: usize,
    /// It has room for every row, so that sorting allocates nothing.
    entries: Entries,
}

impl SortBuffer {
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Keeps only the room for entries. Growing that anew for each run would fragment the heap.
    pub fn emptied(self) -> Self {
        Self { entries: self.entries, ..Self::default() }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub fn allocated_bytes(&self) -> usize {
        self.block_bytes + self.entries.allocated_bytes()
    }

    pub fn is_addressable(&self) -> bool {
        self.blocks.len() < MAX_BLOCKS
    }

    /// What adding a block of `block_bytes` and `rows` rows allocates.
    pub fn bytes_to_add(&self, block_bytes: usize, rows: usize) -> usize {
        // The old entries are freed first, but another task may take those bytes.
        let entries = self.grown_entries(rows).unwrap_or(0);
        block_bytes + Allocator::footprint(entries * ENTRY_BYTES)
    }

    /// The capacity that the entries need for `rows` more, if they lack it.
    fn grown_entries(&self, rows: usize) -> Option<usize> {
        let needed = self.rows + rows;
        (needed > self.entries.capacity()).then(|| needed.next_power_of_two().max(LEAST_ENTRIES))
    }

    /// Appends records to the last block while they fit, then to at most one new block of
    /// `block_bytes`. A block above `usual_bytes` takes one record. Returns the first row left.
    pub fn fill<'r>(
        &mut self,
        rows: Range<usize>,
        record_at: &impl Fn(usize) -> Record<'r>,
        block_bytes: usize,
        usual_bytes: usize,
        layout: RowLayout,
    ) -> Result<usize, Error> {
        if let Some(capacity) = self.grown_entries(rows.len()) {
            self.entries = Entries::default();
            self.entries = Entries::with_capacity(capacity)?;
        }
        let append = |block: &mut Block, from: usize| {
            let end = if block.capacity() > usual_bytes { 1 } else { SpillLayout::MAX_OFFSET };
            let fits = |row: &usize| block.len() < end && block.push_record(record_at(*row));
            (from..rows.end).take_while(fits).count()
        };
        let mut next =
            rows.start + self.blocks.last_mut().map_or(0, |block| append(block, rows.start));
        self.rows += next - rows.start;
        if next < rows.end && record_at(next).max_stored_bytes() <= block_bytes {
            let mut block = Block::try_with_capacity(block_bytes)?.with_layout(layout);
            let added = append(&mut block, next);
            if added == 0 {
                return Err(Error::Driver("a record lacks a width that its sorter's layout fixes"));
            }
            (next, self.rows) = (next + added, self.rows + added);
            self.block_bytes += block.capacity();
            self.blocks.push(block);
        }
        Ok(next)
    }

    pub fn sort(&mut self, usual_bytes: usize) -> Result<(), MemoryError> {
        let survey = self.entries.list(&self.blocks, usual_bytes)?;
        self.entries.sort(&self.blocks, &survey)
    }

    /// Takes out the block of the `rank`th record, if it is above `usual_bytes` and so has no other.
    pub fn take_oversized(&mut self, rank: usize, usual_bytes: usize) -> Option<Block> {
        let block = &mut self.blocks[self.entries.block_of(rank)];
        (block.capacity() > usual_bytes).then(|| std::mem::take(block))
    }

    /// Appends the sorted records from `first_rank` on while they fit, and returns how many did.
    pub fn copy_sorted(&self, first_rank: usize, output: &mut Block) -> usize {
        self.entries.copy(&self.blocks, first_rank, output)
    }
}
