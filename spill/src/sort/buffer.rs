//! Records that wait to be sorted, and the sort itself.
//!
//! What is sorted is one 128-bit entry for each record: twelve bytes of its key, then its position.
//! Bytes that are the same in every key are left out, so the high zeros of small integers and the
//! common start of strings cost nothing. Entries that tie are sorted again on later bytes.

use std::ops::Range;

use memweir_alloc::Allocator;
use memweir_arena::{PodArray, prefetch};
use memweir_tracker::MemoryError;

use crate::partition::SpillLayout;
use crate::record::Record;
use crate::storage::Block;

const OFFSET_BITS: u32 = SpillLayout::MAX_OFFSET.ilog2();
const MAX_BLOCKS: usize = 1 << (u32::BITS - OFFSET_BITS);
const PREFIX_BYTES: usize = 12;
const WINDOW_BYTES: usize = 32;
/// Fewer ties than this are sorted by comparing their keys.
const FEW_ENTRIES: usize = 32;
/// One page of entries. From that size on, a power of two is charged exactly.
const LEAST_ENTRIES: usize = 256;
const PREFETCH_DISTANCE: usize = 16;

#[derive(Debug, Default)]
pub(super) struct SortBuffer {
    blocks: Vec<Block>,
    block_bytes: usize,
    rows: usize,
    /// Empty until the sort, with room for every row, so that sorting allocates nothing.
    entries: PodArray<u128>,
}

impl SortBuffer {
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Keeps only the room for entries. Growing that anew for each run would fragment the heap.
    pub fn emptied(mut self) -> Self {
        self.entries.clear();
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
        block_bytes + Allocator::footprint(entries * size_of::<u128>())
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
    ) -> Result<usize, MemoryError> {
        if let Some(capacity) = self.grown_entries(rows.len()) {
            self.entries = PodArray::new();
            self.entries.try_reserve(capacity)?;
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
            let mut block = Block::try_with_capacity(block_bytes)?;
            let added = append(&mut block, next);
            (next, self.rows) = (next + added, self.rows + added);
            self.block_bytes += block.capacity();
            self.blocks.push(block);
        }
        Ok(next)
    }

    pub fn sort(&mut self) -> Result<(), MemoryError> {
        self.entries.clear();
        for (index, block) in self.blocks.iter().enumerate() {
            let mut records = block.records();
            while let (offset, Some(_)) = (records.offset(), records.next()) {
                self.entries.try_push((index << OFFSET_BITS | offset) as u128)?;
            }
        }
        let mut unsorted = vec![(0..self.entries.len(), 0)];
        while let Some((range, key_offset)) = unsorted.pop() {
            let entries = &mut self.entries[range.clone()];
            let Some(next_offset) = sort_by_window(&self.blocks, entries, key_offset) else {
                continue;
            };
            let mut start = range.start;
            for ties in entries.chunk_by_mut(|left, right| left >> 32 == right >> 32) {
                match ties.len() {
                    1 => {}
                    2..FEW_ENTRIES => {
                        ties.sort_unstable_by_key(|&entry| record(&self.blocks, entry).key)
                    }
                    count => unsorted.push((start..start + count, next_offset)),
                }
                start += ties.len();
            }
        }
        Ok(())
    }

    /// Takes out the block of the `rank`th record, if it is above `usual_bytes` and so has no other.
    pub fn take_oversized(&mut self, rank: usize, usual_bytes: usize) -> Option<Block> {
        let block = &mut self.blocks[(self.entries[rank] as u32 >> OFFSET_BITS) as usize];
        (block.capacity() > usual_bytes).then(|| std::mem::take(block))
    }

    /// The `rank`th record in key order, after [`sort`](Self::sort).
    #[inline]
    pub fn sorted(&self, rank: usize) -> Record<'_> {
        if let Some(&ahead) = self.entries.get(rank + PREFETCH_DISTANCE) {
            let (block, offset) = locate(&self.blocks, ahead);
            prefetch(block.as_ptr().wrapping_add(offset));
            prefetch(block.as_ptr().wrapping_add(offset + 63));
        }
        record(&self.blocks, self.entries[rank])
    }
}

#[inline(always)]
fn locate(blocks: &[Block], entry: u128) -> (&Block, usize) {
    let position = entry as u32 as usize;
    (&blocks[position >> OFFSET_BITS], position % SpillLayout::MAX_OFFSET)
}

#[inline(always)]
fn record(blocks: &[Block], entry: u128) -> Record<'_> {
    let (block, offset) = locate(blocks, entry);
    block.record_at(offset)
}

/// The key's bytes from `offset`, padded with zeros.
#[inline(always)]
fn window(key: &[u8], offset: usize) -> [u8; WINDOW_BYTES] {
    let (mut window, rest) = ([0; WINDOW_BYTES], key.get(offset..).unwrap_or_default());
    let length = rest.len().min(WINDOW_BYTES);
    // Two copies of fixed size that overlap, which costs less than one of any size.
    match length {
        16.. => {
            window[..16].copy_from_slice(&rest[..16]);
            window[length - 16..length].copy_from_slice(&rest[length - 16..length]);
        }
        8.. => {
            window[..8].copy_from_slice(&rest[..8]);
            window[length - 8..length].copy_from_slice(&rest[length - 8..length]);
        }
        _ => window[..length].copy_from_slice(&rest[..length]),
    }
    window
}

/// Sorts entries whose keys agree before `offset`. If ties may still differ, returns the offset
/// that they agree up to.
fn sort_by_window(blocks: &[Block], entries: &mut [u128], offset: usize) -> Option<usize> {
    let first = window(record(blocks, *entries.first()?).key, offset);
    let (mut varies, mut shortest, mut longest) = ([0; WINDOW_BYTES], usize::MAX, 0);
    for &entry in entries.iter() {
        let key = record(blocks, entry).key;
        let bytes = window(key, offset);
        (0..WINDOW_BYTES).for_each(|at| varies[at] |= bytes[at] ^ first[at]);
        (shortest, longest) = (shortest.min(key.len()), longest.max(key.len()));
    }
    if offset >= longest {
        // Only trailing zeros are left to tell them apart.
        entries.sort_unstable_by_key(|&entry| record(blocks, entry).key.len());
        return None;
    }
    let mut varying = (0..WINDOW_BYTES).filter(|&at| varies[at] != 0);
    // Unused picks repeat a byte, which changes no order.
    let mut last = 0;
    let picks: [usize; PREFIX_BYTES] = std::array::from_fn(|_| {
        last = varying.next().unwrap_or(last);
        last
    });
    let next_offset = offset + varying.next().unwrap_or(WINDOW_BYTES);
    for entry in entries.iter_mut() {
        let bytes = window(record(blocks, *entry).key, offset);
        let word = |picks: &[usize]| {
            picks.iter().fold(0, |word, &at| word << 8 | u64::from(bytes[at % WINDOW_BYTES]))
        };
        *entry = u128::from(word(&picks[..8])) << 64
            | u128::from(word(&picks[8..]) << 32 | u64::from(*entry as u32));
    }
    entries.sort_unstable();
    (next_offset < longest || shortest < longest).then_some(next_offset)
}
