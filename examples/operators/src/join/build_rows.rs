//! The rows of one build partition, which stay in their blocks.
//!
//! A record's *place* is its block's number and its offset in that block. A small build side is also
//! decoded once, so that pairs take their values from columns. An index then knows a row by its
//! number, and otherwise by its place.

use arrow::array::ArrayRef;
use memweir::containers::prefetch;
use memweir::spill::{Block, Partition, Record, SpillLayout};

use super::side::Side;
use crate::error::Result;

/// Where a record is in a build side that may be cut into several tables.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub(super) block: usize,
    pub(super) offset: usize,
}

pub(super) struct BuildRows {
    pub(super) blocks: Vec<Block>,
    pub(super) count: usize,
    /// No record is longer than this.
    pub(super) largest_block_bytes: usize,
    /// A place is a block's number above this many bits of offset.
    pub(super) offset_bits: u32,
    pub(super) decoded: Option<Decoded>,
    /// The offset of an average record's last byte, or of its second cache line.
    prefetched_bytes: usize,
}

pub(super) struct Decoded {
    /// The columns that the build side carries.
    pub(super) columns: Vec<ArrayRef>,
    pub(super) row_bytes: Vec<u32>,
    places: Vec<u32>,
}

pub(super) fn offset_bits(largest_block_bytes: usize) -> u32 {
    largest_block_bytes.clamp(128, SpillLayout::MAX_OFFSET).next_power_of_two().ilog2()
}

impl BuildRows {
    /// `blocks` hold `count` records.
    pub(super) fn new(blocks: Vec<Block>, count: usize) -> Self {
        let largest_block_bytes = blocks.iter().map(|block| block.len()).max().unwrap_or(0);
        let offset_bits = offset_bits(largest_block_bytes);
        let bytes: usize = blocks.iter().map(|block| block.len()).sum();
        let prefetched_bytes = (bytes.saturating_sub(1) / count.max(1)).min(64);
        Self { blocks, count, largest_block_bytes, offset_bits, decoded: None, prefetched_bytes }
    }

    /// The most that [`decode`](Self::decode) allocates, or `None` if that would be of no use or
    /// cannot be told.
    pub(super) fn bytes_to_decode(side: &Side, partition: &Partition) -> Option<usize> {
        let columns = side.flat_columns().filter(|&columns| columns > 0)?;
        Some(2 * partition.bytes() + partition.rows() as usize * (64 + 24 * columns))
    }

    pub(super) fn decode(&mut self, side: &Side) -> Result<()> {
        let [mut places, mut row_bytes] = [(); 2].map(|()| Vec::with_capacity(self.count));
        for (place, Record { key, value }) in self.places(Position::default()) {
            places.push(place);
            row_bytes.push((key.len() + value.len()) as u32);
        }
        let columns = side.decode_each(places.len(), |row| self.record_at(places[row]))?;
        self.decoded = Some(Decoded { columns, row_bytes, places });
        Ok(())
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        let decoded_bytes =
            self.decoded.as_ref().map_or(0, |Decoded { columns, places, .. }| {
                8 * places.len()
                    + columns.iter().map(|it| it.get_buffer_memory_size()).sum::<usize>()
            });
        self.blocks.iter().map(Block::capacity).sum::<usize>() + decoded_bytes
    }

    /// Each record, with what an index knows it by.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, Record<'_>)> {
        let is_numbered = self.decoded.is_some();
        (0..).zip(self.places(Position::default())).map(move |(number, (place, record))| {
            (if is_numbered { number } else { place }, record)
        })
    }

    /// The records at or after `from`, with their places.
    pub(super) fn places(&self, from: Position) -> impl Iterator<Item = (u32, Record<'_>)> {
        let mut number = from.block;
        let mut records = self.blocks.get(number).map(|block| block.records_from(from.offset));
        std::iter::from_fn(
            #[inline(always)]
            move || {
                loop {
                    let in_block = records.as_mut()?;
                    if let (offset, Some(record)) = (in_block.offset(), in_block.next()) {
                        return Some(((number << self.offset_bits | offset) as u32, record));
                    }
                    number += 1;
                    records = self.blocks.get(number).map(Block::records);
                }
            },
        )
    }

    #[inline(always)]
    pub(super) fn place(&self, row: u32) -> u32 {
        self.decoded.as_ref().map_or(row, |decoded| decoded.places[row as usize])
    }

    #[inline(always)]
    pub(super) fn position(&self, place: u32) -> Position {
        let offset = place & ((1 << self.offset_bits) - 1);
        Position { block: (place >> self.offset_bits) as usize, offset: offset as usize }
    }

    #[inline(always)]
    fn record_at(&self, place: u32) -> Record<'_> {
        let Position { block, offset } = self.position(place);
        self.blocks[block].record_at(offset)
    }

    #[inline(always)]
    pub(super) fn record(&self, row: u32) -> Record<'_> {
        self.record_at(self.place(row))
    }

    #[inline(always)]
    pub(super) fn prefetch(&self, row: u32) {
        let Position { block, offset } = self.position(self.place(row));
        let start = self.blocks[block].as_ptr().wrapping_add(offset);
        prefetch(start);
        prefetch(start.wrapping_add(self.prefetched_bytes));
    }
}
