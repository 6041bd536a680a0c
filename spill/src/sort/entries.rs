//! Orders the records of some blocks without moving them.
//!
//! What is sorted is one 64-bit entry for each record: bits of its key, then its position. Bits
//! that are the same in every key are left out, so the high zeros of small integers and the common
//! start of strings cost nothing. Entries that tie are sorted again on later bits.

use memweir_arena::{PodArray, prefetch};
use memweir_tracker::MemoryError;

use super::prefix::{LAST_PREFIX, PREFIX_BYTES, Prefix, prefix_of, word_at};
use super::radix;
use crate::record::Record;
use crate::storage::Block;

/// What each record takes to be sorted: its entry, and the radix sort's copy.
pub(super) const ENTRY_BYTES: usize = 2 * size_of::<u64>();

/// Fewer ties than this are sorted by comparing their keys.
const FEW_TIES: usize = 8;
const PREFETCH_DISTANCE: usize = 16;

/// Every method must be given the blocks that were last [listed](Self::list).
#[derive(Debug, Default)]
pub(super) struct Entries {
    entries: PodArray<u64>,
    format: Format,
}

/// A position is a block's number, above the record's offset.
#[derive(Clone, Copy, Debug, Default)]
struct Format {
    offset_bits: u32,
    position_bits: u32,
}

impl Entries {
    /// Listing and sorting up to `rows` records then allocates no entries.
    pub fn with_capacity(rows: usize) -> Result<Self, MemoryError> {
        let mut entries = PodArray::new();
        entries.try_reserve(2 * rows)?;
        Ok(Self { entries, format: Format::default() })
    }

    pub fn rows(&self) -> usize {
        self.entries.len()
    }

    pub fn capacity(&self) -> usize {
        self.entries.capacity() / 2
    }

    pub fn allocated_bytes(&self) -> usize {
        self.entries.allocated_bytes()
    }

    /// Lists the records of `blocks` as they lie. All start before `offset_limit`, and their
    /// positions must fit in 32 bits.
    pub fn list(&mut self, blocks: &[Block], offset_limit: usize) -> Result<Survey, MemoryError> {
        let bits = |count: usize| count.next_power_of_two().ilog2();
        let offset_bits = bits(offset_limit);
        self.format = Format { offset_bits, position_bits: offset_bits + bits(blocks.len()) };
        self.entries.clear();
        let mut survey = Survey::at(0);
        for (index, block) in blocks.iter().enumerate() {
            let mut records = block.records();
            while let (offset, Some(record)) = (records.offset(), records.next()) {
                survey.add(record.key);
                self.entries.try_push((index << offset_bits | offset) as u64)?;
            }
        }
        Ok(survey)
    }

    /// `survey` is what [`list`](Self::list) returned.
    pub fn sort(&mut self, blocks: &[Block], survey: &Survey) -> Result<(), MemoryError> {
        let (rows, format) = (self.entries.len(), self.format);
        self.entries.try_resize(2 * rows, 0)?;
        let (entries, scratch) = self.entries.split_at_mut(rows);
        let key = |entry: u64| format.record(blocks, entry).key;
        let tie = |left: u64, right: u64| (left ^ right) >> format.position_bits == 0;

        // Sorted spans of entries whose ties may still differ, from an offset in their keys.
        let (mut spans, mut prefetched) = (Vec::new(), 0);
        spans.extend(format.sort(blocks, entries, scratch, survey).map(|at| (0..rows, at)));
        while let Some((span, key_offset)) = spans.pop() {
            let mut pairs = entries[span.clone()].windows(2);
            let Some(skipped) = pairs.position(|pair| tie(pair[0], pair[1])) else { continue };
            let start = span.start + skipped;
            let end = start + 2 + pairs.take_while(|pair| tie(pair[0], pair[1])).count();
            spans.push((end..span.end, key_offset));
            // Ties are met in rising order, and where there is one, more are likely to follow.
            let ahead = prefetched.max(start)..rows.min(start + 2 * PREFETCH_DISTANCE);
            prefetched = ahead.end;
            ahead.for_each(|at| prefetch(format.address(blocks, entries[at])));
            let ties = &mut entries[start..end];
            if ties.len() < FEW_TIES {
                ties.sort_unstable_by_key(|&entry| key(entry));
                continue;
            }
            let mut survey = Survey::at(key_offset);
            ties.iter().for_each(|&entry| survey.add(key(entry)));
            spans.extend(format.sort(blocks, ties, scratch, &survey).map(|at| (start..end, at)));
        }
        self.entries.truncate(rows);
        Ok(())
    }

    /// The number of the `rank`th record's block.
    pub fn block_of(&self, rank: usize) -> usize {
        self.format.locate(self.entries[rank]).0
    }

    #[inline(always)]
    pub fn record<'a>(&self, blocks: &'a [Block], rank: usize) -> Record<'a> {
        self.format.record(blocks, self.entries[rank])
    }

    /// Appends the records from `first_rank` on while they fit, and returns how many did. `output`
    /// has the layout of `blocks`.
    pub fn copy(&self, blocks: &[Block], first_rank: usize, output: &mut Block) -> usize {
        let (entries, format) = (&self.entries[first_rank..], self.format);
        for (copied, &entry) in entries.iter().enumerate() {
            if let Some(&ahead) = entries.get(copied + PREFETCH_DISTANCE) {
                prefetch(format.address(blocks, ahead));
                prefetch(format.address(blocks, ahead).wrapping_add(63));
            }
            let (block, offset) = format.locate(entry);
            let mut records = blocks[block].records_from(offset);
            if records.next().is_none()
                || !output.append([&blocks[block][offset..records.offset()]])
            {
                return copied;
            }
        }
        entries.len()
    }
}

impl Format {
    #[inline(always)]
    fn position(self, entry: u64) -> u64 {
        entry & !(u64::MAX << self.position_bits)
    }

    #[inline(always)]
    fn locate(self, entry: u64) -> (usize, usize) {
        let position = self.position(entry) as usize;
        (position >> self.offset_bits, position & !(usize::MAX << self.offset_bits))
    }

    #[inline(always)]
    fn address(self, blocks: &[Block], entry: u64) -> *const u8 {
        let (block, offset) = self.locate(entry);
        blocks[block].as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    fn record(self, blocks: &[Block], entry: u64) -> Record<'_> {
        let (block, offset) = self.locate(entry);
        blocks[block].record_at(offset)
    }

    /// Sorts entries by the first bits in which their keys differ. If ties may still differ, returns
    /// the offset that they agree up to.
    fn sort(
        self,
        blocks: &[Block],
        entries: &mut [u64],
        scratch: &mut [u64],
        survey: &Survey,
    ) -> Option<usize> {
        let Survey { offset, shortest, longest, .. } = *survey;
        if offset >= longest {
            // Only trailing zeros are left to tell them apart.
            entries.sort_unstable_by_key(|&entry| self.record(blocks, entry).key.len());
            return None;
        }
        let (fields, next_offset) = survey.fields(u64::BITS - self.position_bits);
        let fields = &fields[..fields.partition_point(|field| field.mask != 0)];
        if !fields.is_empty() {
            for entry in entries.iter_mut() {
                let (key, position) = (self.record(blocks, *entry).key, self.position(*entry));
                *entry = fields.iter().fold(position, |bits, field| bits | field.of(key));
            }
            radix::sort(entries, scratch, self.position_bits);
        }
        (next_offset < longest || shortest < longest).then_some(next_offset)
    }
}

/// Which bits differ among some keys, in the prefix from an offset that they agree up to.
pub(super) struct Survey {
    offset: usize,
    set_in_any: Prefix,
    set_in_all: Prefix,
    shortest: usize,
    longest: usize,
}

/// Adjacent bits of a key, and their place in an entry.
#[derive(Clone, Copy, Default)]
struct Field {
    word_offset: usize,
    rotation: u32,
    mask: u64,
}

/// Each field costs every record a load, so bits in further fields are left to the ties.
const FIELDS: usize = 6;

impl Field {
    #[inline(always)]
    fn of(&self, key: &[u8]) -> u64 {
        word_at(key, self.word_offset).rotate_left(self.rotation) & self.mask
    }
}

impl Survey {
    fn at(offset: usize) -> Self {
        let (set_in_any, set_in_all) = (Prefix::default(), LAST_PREFIX);
        Self { offset, set_in_any, set_in_all, shortest: usize::MAX, longest: 0 }
    }

    #[inline(always)]
    fn add(&mut self, key: &[u8]) {
        let prefix = prefix_of(key.get(self.offset..).unwrap_or_default());
        for (at, word) in prefix.into_iter().enumerate() {
            self.set_in_any[at] |= word;
            self.set_in_all[at] &= word;
        }
        (self.shortest, self.longest) = (self.shortest.min(key.len()), self.longest.max(key.len()));
    }

    /// Fields for the top `entry_bits` of an entry, of which the last may be empty, and the offset
    /// of the first byte with a differing bit that they leave out.
    fn fields(&self, entry_bits: u32) -> ([Field; FIELDS], usize) {
        let (mut fields, mut count, mut used_bits) = ([Field::default(); FIELDS], 0, 0);
        for (at, (any, all)) in self.set_in_any.into_iter().zip(self.set_in_all).enumerate() {
            let (word_offset, mut differing) = (self.offset + 8 * at, any ^ all);
            while differing != 0 {
                let start = differing.leading_zeros();
                if count == FIELDS || used_bits == entry_bits {
                    return (fields, word_offset + start as usize / 8);
                }
                // A field ends before eight equal bits in a row, or with its word.
                let near = [1, 2, 4].iter().fold(differing, |near, by| near | near >> by);
                let field = top_bits((near << start).leading_ones()) & differing << start;
                let bits = (u64::BITS - field.trailing_zeros()).min(entry_bits - used_bits);
                let rotation = start.wrapping_sub(used_bits) % u64::BITS;
                fields[count] = Field { word_offset, rotation, mask: top_bits(bits) >> used_bits };
                differing &= !(top_bits(bits) >> start);
                (count, used_bits) = (count + 1, used_bits + bits);
            }
        }
        (fields, self.offset + PREFIX_BYTES)
    }
}

fn top_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shr(count)
}
