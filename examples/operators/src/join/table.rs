//! One build partition that is ready to be probed: its rows, their index and their match flags.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memweir::MemoryError;
use memweir::containers::RowChains;
use memweir::spill::{Block, Partition, Record};

use super::bound::BoundJoin;
use super::build_rows::{BuildRows, Position, offset_bits};
use super::index::Index;
use super::side::MATCHED;

pub(super) struct JoinTable {
    pub(super) rows: BuildRows,
    pub(super) index: Index,
    /// The match flags: a bit for every second place, since a record takes at least two bytes.
    matched: Vec<AtomicU64>,
    allocated_bytes: usize,
    /// How many [`PinnedTable`](super::state::PinnedTable)s keep it.
    pub(super) pins: AtomicUsize,
}

impl JoinTable {
    /// What the index over so many rows and blocks takes, or `None` if links cannot address them.
    pub(super) fn index_bytes(
        join: &BoundJoin,
        rows: u64,
        blocks: usize,
        largest_block_bytes: usize,
    ) -> Option<usize> {
        let places = blocks << offset_bits(largest_block_bytes);
        let flag_bytes = if join.join_type.flags_build_matches() { places / 16 } else { 0 };
        // The list of blocks may double.
        let list_bytes = 3 * blocks * size_of::<Block>();
        (places <= RowChains::MAX_ROWS)
            .then(|| Index::bytes_for(join, rows as usize) + flag_bytes + list_bytes)
    }

    pub(super) fn index_bytes_of(join: &BoundJoin, partition: &Partition) -> Option<usize> {
        Self::index_bytes(
            join,
            partition.rows(),
            partition.blocks(),
            partition.largest_block_bytes(),
        )
    }

    /// [`index_bytes`](Self::index_bytes) must be `Some`, and it may take `spare_bytes` more.
    pub(super) fn build(
        join: &BoundJoin,
        mut rows: BuildRows,
        spare_bytes: usize,
    ) -> Result<Self, MemoryError> {
        let index = Index::build(join, &rows, spare_bytes)?;
        if join.build.has_integer_keys() && index.as_hashed().is_some() {
            rows.list_keys();
        }
        let flag_words = match join.join_type.flags_build_matches() {
            true => (rows.blocks.len() << rows.offset_bits) / 128,
            false => 0,
        };
        let matched = std::iter::repeat_with(AtomicU64::default).take(flag_words).collect();
        let allocated_bytes = rows.allocated_bytes() + index.allocated_bytes() + 8 * flag_words;
        Ok(Self { rows, index, matched, allocated_bytes, pins: AtomicUsize::new(0) })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows.count == 0
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.allocated_bytes + self.rows.decoded_bytes()
    }

    #[inline]
    pub(super) fn set_matched(&self, row: u32) {
        let place = self.rows.place(row);
        // Reading first keeps a hot row's cache line shared.
        if !self.is_matched_at(place) {
            self.matched[place as usize / 128].fetch_or(1 << (place / 2 % 64), Relaxed);
        }
    }

    #[inline]
    pub(super) fn is_matched(&self, row: u32) -> bool {
        self.is_matched_at(self.rows.place(row))
    }

    #[inline]
    fn is_matched_at(&self, place: u32) -> bool {
        self.matched[place as usize / 128].load(Relaxed) >> (place / 2 % 64) & 1 == 1
    }

    /// The position of `place`, in a table whose first block has the number `first_block`.
    pub(super) fn position(&self, first_block: usize, place: u32) -> Position {
        let Position { block, offset } = self.rows.position(place);
        Position { block: first_block + block, offset }
    }

    /// The places and records at or after `from`, each with whether it was matched here or before it
    /// was spilled. The join must flag build matches.
    pub(super) fn match_flags(
        &self,
        first_block: usize,
        from: Position,
    ) -> impl Iterator<Item = (u32, Record<'_>, bool)> {
        let from = from.block.checked_sub(first_block).map(|block| Position { block, ..from });
        self.rows.places(from.unwrap_or_default()).map(|(place, record)| {
            (place, record, record.value[0] == MATCHED || self.is_matched_at(place))
        })
    }

    /// Drops the index, and moves the match flags into the records.
    pub(super) fn into_partition(mut self) -> Partition {
        let mut partition = Partition::default();
        let mut rows = self.rows.count as u64;
        for (number, mut block) in std::mem::take(&mut self.rows.blocks).into_iter().enumerate() {
            let mut offset = if self.matched.is_empty() { block.len() } else { 0 };
            while offset < block.len() {
                let mut records = block.records_from(offset);
                let value_bytes = records.next().map_or(0, |record| record.value.len());
                let end = records.offset();
                if self.is_matched_at((number << self.rows.offset_bits | offset) as u32) {
                    block[end - value_bytes] = MATCHED;
                }
                offset = end;
            }
            partition.push(block, std::mem::take(&mut rows));
        }
        partition
    }
}
