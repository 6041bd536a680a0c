//! The rows of one build partition, which stay in their blocks.
//!
//! A record's *place* is its block's number and its offset in that block. A small build side is also
//! *numbered*, and its index knows a row by its number instead. Once enough pairs have read its
//! records, it is decoded, so that the others take their values from columns.

use std::sync::OnceLock;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::ArrayRef;
use memweir::containers::prefetch;
use memweir::spill::{Block, Partition, Record, SpillLayout};

use super::side::{Side, read_integer};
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
    pub(super) numbered: Option<Numbered>,
    /// The offset of an average record's last byte, or of its second cache line.
    prefetched_bytes: usize,
}

pub(super) struct Numbered {
    places: Vec<u32>,
    row_bytes: Vec<u32>,
    /// The keys, if they are integers that are hashed. A lookup then reads no record.
    keys: Vec<i64>,
    /// The most that decoding allocates.
    decoding_bytes: usize,
    /// How many more pairs may read records before decoding is worth its time.
    reads_left: AtomicIsize,
    columns: OnceLock<Vec<ArrayRef>>,
}

#[derive(Clone, Copy)]
pub(super) struct Decoded<'a> {
    /// The columns that the build side carries.
    pub(super) columns: &'a [ArrayRef],
    pub(super) row_bytes: &'a [u32],
}

/// So few rows are decoded for the first pair.
const FEW_ROWS: usize = 4096;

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
        Self { blocks, count, largest_block_bytes, offset_bits, numbered: None, prefetched_bytes }
    }

    /// The most that [`decode`](Self::decode) allocates, or `None` if that would be of no use or
    /// cannot be told.
    pub(super) fn bytes_to_decode(side: &Side, partition: &Partition) -> Option<usize> {
        let columns = side.flat_columns().filter(|&columns| columns > 0)?;
        Some(2 * partition.bytes() + partition.rows() as usize * (64 + 24 * columns))
    }

    /// The most that [`number`](Self::number) and [`list_keys`](Self::list_keys) allocate.
    pub(super) fn bytes_to_number(rows: usize) -> usize {
        (2 * size_of::<u32>() + size_of::<i64>()) * rows
    }

    /// `decoding_bytes` is from [`bytes_to_decode`](Self::bytes_to_decode).
    pub(super) fn number(&mut self, decoding_bytes: usize) {
        let [mut places, mut row_bytes] = [(); 2].map(|()| Vec::with_capacity(self.count));
        for (place, Record { key, value }) in self.places(Position::default()) {
            places.push(place);
            row_bytes.push((key.len() + value.len()) as u32);
        }
        let reads_left = AtomicIsize::new((self.count.saturating_sub(FEW_ROWS) / 4) as isize);
        let (keys, columns) = Default::default();
        self.numbered =
            Some(Numbered { places, row_bytes, keys, decoding_bytes, reads_left, columns });
    }

    /// Lists the keys of numbered rows, which must be integers.
    pub(super) fn list_keys(&mut self) {
        if let Some(mut numbered) = self.numbered.take() {
            let keys = numbered.places.iter().map(|&place| read_integer(self.record_at(place).key));
            numbered.keys = keys.collect();
            self.numbered = Some(numbered);
        }
    }

    /// The key of each row, or none.
    pub(super) fn listed_keys(&self) -> &[i64] {
        self.numbered.as_ref().map_or(&[], |numbered| &numbered.keys)
    }

    pub(super) fn count_reads(&self, pairs: usize) {
        if let Some(numbered) = &self.numbered {
            numbered.reads_left.fetch_sub(pairs as isize, Relaxed);
        }
    }

    /// Tells only one caller that it is time to [`decode`](Self::decode), and the bytes for that.
    pub(super) fn claim_decoding(&self) -> Option<usize> {
        let Numbered { reads_left, decoding_bytes, .. } = self.numbered.as_ref()?;
        let claim = |left| (left <= 0).then_some(isize::MAX);
        reads_left.fetch_update(Relaxed, Relaxed, claim).ok().map(|_| *decoding_bytes)
    }

    /// Gives a claim back, until as many pairs again as there are rows have read records.
    pub(super) fn postpone_decoding(&self) {
        if let Some(numbered) = &self.numbered {
            numbered.reads_left.store(self.count.max(FEW_ROWS) as isize, Relaxed);
        }
    }

    /// The rows must be numbered.
    pub(super) fn decode(&self, side: &Side) -> Result<Vec<ArrayRef>> {
        side.decode_each(self.count, |row| self.record(row as u32))
    }

    pub(super) fn set_decoded(&self, columns: Vec<ArrayRef>) {
        if let Some(numbered) = &self.numbered {
            numbered.columns.get_or_init(|| columns);
        }
    }

    pub(super) fn decoded(&self) -> Option<Decoded<'_>> {
        let Numbered { columns, row_bytes, .. } = self.numbered.as_ref()?;
        Some(Decoded { columns: columns.get()?, row_bytes })
    }

    pub(super) fn decoded_bytes(&self) -> usize {
        let columns = self.decoded().into_iter().flat_map(|decoded| decoded.columns);
        columns.map(|column| column.get_buffer_memory_size()).sum()
    }

    /// Without the [`decoded_bytes`](Self::decoded_bytes).
    pub(super) fn allocated_bytes(&self) -> usize {
        let list_bytes = self.numbered.as_ref().map_or(0, |it| 8 * (self.count + it.keys.len()));
        self.blocks.iter().map(Block::capacity).sum::<usize>() + list_bytes
    }

    /// Each record, with what an index knows it by.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, Record<'_>)> {
        let is_numbered = self.numbered.is_some();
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
        self.numbered.as_ref().map_or(row, |numbered| numbered.places[row as usize])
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
