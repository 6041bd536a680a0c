//! The index over one build partition, whose records stay in their blocks.
//!
//! A record's *place* is its block's number and its offset in that block. The index maps a key to a
//! link in [`RowChains`], whose rows are places.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memweir::MemoryError;
use memweir::containers::{HashIndex, RowChains, bytes_equal, prefetch};
use memweir::spill::{Block, Partition, Record, SpillLayout};

use super::bound::BoundJoin;
use super::side::{MATCHED, NULL_KEY};

pub(super) type Link = u32;

/// No record.
pub(super) const END: Link = RowChains::END;

/// Rows hashed, and their buckets prefetched, before any of them is inserted.
const INSERT_BATCH: usize = 64;

/// Where a record is in a build side that may be cut into several tables.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    block: usize,
    offset: usize,
}

pub(super) struct JoinTable {
    blocks: Vec<Block>,
    rows: usize,
    largest_block_bytes: usize,
    /// A place is a block's number above this many bits of offset.
    offset_bits: u32,
    index: HashIndex,
    chains: RowChains,
    /// The match flags: a bit for every second place, since a record takes at least two bytes.
    matched: Vec<AtomicU64>,
    allocated_bytes: usize,
    /// How many [`PinnedTable`](super::state::PinnedTable)s keep it.
    pub(super) pins: AtomicUsize,
}

fn offset_bits(largest_block_bytes: usize) -> u32 {
    largest_block_bytes.clamp(128, SpillLayout::MAX_OFFSET).next_power_of_two().ilog2()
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
        let chain_bytes = if join.visits_pairs() { RowChains::bytes_for(rows as usize) } else { 0 };
        let flag_bytes = if join.join_type.flags_build_matches() { places / 16 } else { 0 };
        // The rows that wait to be inserted, and a list of blocks that may double.
        let list_bytes = 64 * INSERT_BATCH + 3 * blocks * size_of::<Block>();
        (places <= RowChains::MAX_ROWS)
            .then(|| HashIndex::bytes_for(rows as usize) + chain_bytes + flag_bytes + list_bytes)
    }

    pub(super) fn index_bytes_of(join: &BoundJoin, partition: &Partition) -> Option<usize> {
        Self::index_bytes(
            join,
            partition.rows(),
            partition.blocks(),
            partition.largest_block_bytes(),
        )
    }

    /// Indexes `blocks`, which hold `rows` records. [`index_bytes`](Self::index_bytes) must be `Some`.
    pub(super) fn build(
        join: &BoundJoin,
        blocks: Vec<Block>,
        rows: usize,
    ) -> Result<Self, MemoryError> {
        let largest_block_bytes = blocks.iter().map(|block| block.len()).max().unwrap_or(0);
        let offset_bits = offset_bits(largest_block_bytes);
        let (mut index, mut chains) = (HashIndex::try_with_capacity(rows)?, RowChains::default());
        let (has_flags, keeps_duplicates) =
            (join.join_type.flags_build_matches(), join.visits_pairs());

        let mut has_duplicates = false;
        let mut pending = Vec::with_capacity(INSERT_BATCH);
        let mut entries = places(&blocks, offset_bits, Position::default())
            .filter(|(_, record)| !has_flags || record.value[0] != NULL_KEY);
        loop {
            pending.extend(entries.by_ref().take(INSERT_BATCH).map(|(place, record)| {
                let hash = join.resources.hash(record.key);
                index.prefetch(hash);
                (hash, place, record.key)
            }));
            if pending.is_empty() {
                break;
            }
            for (hash, place, key) in pending.drain(..) {
                let rows_left = rows - index.len();
                let has_key = |link| {
                    bytes_equal(record(&blocks, offset_bits, chains.follow(link).0).key, key)
                };
                if let Some(head) =
                    index.try_find_or_insert(hash, has_key, place)?.filter(|_| keeps_duplicates)
                {
                    if !std::mem::replace(&mut has_duplicates, true) {
                        // Reserved in one piece at the first duplicate, so that it never doubles.
                        chains.try_reserve(rows_left)?;
                    }
                    *head = chains.try_prepend(place, *head)?;
                }
            }
        }
        drop((entries, pending));

        let flag_words = if has_flags { (blocks.len() << offset_bits) / 128 } else { 0 };
        let matched: Vec<AtomicU64> =
            std::iter::repeat_with(AtomicU64::default).take(flag_words).collect();
        let block_bytes: usize = blocks.iter().map(Block::capacity).sum();
        let allocated_bytes =
            block_bytes + index.allocated_bytes() + chains.allocated_bytes() + 8 * flag_words;
        Ok(Self {
            blocks,
            rows,
            largest_block_bytes,
            offset_bits,
            index,
            chains,
            matched,
            allocated_bytes,
            pins: AtomicUsize::new(0),
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.allocated_bytes
    }

    #[inline(always)]
    pub(super) fn prefetch_bucket(&self, hash: u64) {
        self.index.prefetch(hash);
    }

    /// The first link with this hash, which is nearly always the key's.
    #[inline(always)]
    pub(super) fn candidate(&self, hash: u64) -> Link {
        self.index.find(hash, |_| true).unwrap_or(END)
    }

    #[inline(always)]
    pub(super) fn prefetch_link(&self, link: Link) {
        self.chains.prefetch(link, |place| {
            let (block, offset) = locate(&self.blocks, self.offset_bits, place);
            prefetch(block.as_ptr().wrapping_add(offset));
        });
    }

    /// The link of `key`, given that it has a [`candidate`](Self::candidate).
    #[inline(always)]
    pub(super) fn confirm(&self, candidate: Link, hash: u64, key: &[u8]) -> Link {
        if self.has_key(candidate, key) { candidate } else { self.find(hash, key) }
    }

    #[inline(always)]
    fn has_key(&self, link: Link, key: &[u8]) -> bool {
        bytes_equal(self.record(self.follow(link).0).key, key)
    }

    #[cold]
    fn find(&self, hash: u64, key: &[u8]) -> Link {
        self.index.find(hash, |link| self.has_key(link, key)).unwrap_or(END)
    }

    /// The place that a link stands for, and the link after it. A key's places come in falling order.
    #[inline(always)]
    pub(super) fn follow(&self, link: Link) -> (u32, Link) {
        self.chains.follow(link)
    }

    #[inline(always)]
    pub(super) fn record(&self, place: u32) -> Record<'_> {
        record(&self.blocks, self.offset_bits, place)
    }

    #[inline]
    pub(super) fn set_matched(&self, place: u32) {
        // Reading first keeps a hot row's cache line shared.
        if !self.is_matched(place) {
            self.matched[place as usize / 128].fetch_or(1 << (place / 2 % 64), Relaxed);
        }
    }

    #[inline]
    pub(super) fn is_matched(&self, place: u32) -> bool {
        self.matched[place as usize / 128].load(Relaxed) >> (place / 2 % 64) & 1 == 1
    }

    /// The position of `place`, in a table whose first block has the number `first_block`.
    pub(super) fn position(&self, first_block: usize, place: u32) -> Position {
        let offset = locate(&self.blocks, self.offset_bits, place).1;
        Position { block: first_block + (place >> self.offset_bits) as usize, offset }
    }

    /// No record is longer than this.
    pub(super) fn largest_block_bytes(&self) -> usize {
        self.largest_block_bytes
    }

    /// The places and records at or after `from`, each with whether it was matched here or before it
    /// was spilled. The join must flag build matches.
    pub(super) fn match_flags(
        &self,
        first_block: usize,
        from: Position,
    ) -> impl Iterator<Item = (u32, Record<'_>, bool)> {
        let from = from.block.checked_sub(first_block).map(|block| Position { block, ..from });
        places(&self.blocks, self.offset_bits, from.unwrap_or_default()).map(|(place, record)| {
            (place, record, record.value[0] == MATCHED || self.is_matched(place))
        })
    }

    /// Drops the index, and moves the match flags into the records.
    pub(super) fn into_partition(mut self) -> Partition {
        let mut partition = Partition::default();
        let mut rows = self.rows as u64;
        for (number, mut block) in std::mem::take(&mut self.blocks).into_iter().enumerate() {
            let mut offset = if self.matched.is_empty() { block.len() } else { 0 };
            while offset < block.len() {
                let mut records = block.records_from(offset);
                let value_bytes = records.next().map_or(0, |record| record.value.len());
                let end = records.offset();
                if self.is_matched((number << self.offset_bits | offset) as u32) {
                    block[end - value_bytes] = MATCHED;
                }
                offset = end;
            }
            partition.push(block, std::mem::take(&mut rows));
        }
        partition
    }
}

fn places(
    blocks: &[Block],
    offset_bits: u32,
    from: Position,
) -> impl Iterator<Item = (u32, Record<'_>)> {
    let mut number = from.block;
    let mut records = blocks.get(number).map(|block| block.records_from(from.offset));
    std::iter::from_fn(move || {
        loop {
            let in_block = records.as_mut()?;
            if let (offset, Some(record)) = (in_block.offset(), in_block.next()) {
                return Some(((number << offset_bits | offset) as u32, record));
            }
            number += 1;
            records = blocks.get(number).map(Block::records);
        }
    })
}

#[inline(always)]
fn locate(blocks: &[Block], offset_bits: u32, place: u32) -> (&Block, usize) {
    (&blocks[(place >> offset_bits) as usize], (place & ((1 << offset_bits) - 1)) as usize)
}

#[inline(always)]
fn record(blocks: &[Block], offset_bits: u32, place: u32) -> Record<'_> {
    let (block, offset) = locate(blocks, offset_bits, place);
    block.record_at(offset)
}
