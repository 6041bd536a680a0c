//! A batch's join keys, and the partition that each belongs to.
//!
//! A key whose encoding is 1, 2, 4 or 8 bytes is an integer. It is hashed and compared as one, and a
//! record keeps only four bytes of it while that is enough.

use std::borrow::Cow;
use std::sync::OnceLock;

use memweir::containers::bytes_equal;
use memweir::spill::{Block, Partitioner, Record, RowLayout};

use super::bound::BoundJoin;
use super::rank_index::PAGE_BITS;
use super::side::read_integer;
use crate::error::Outcome;
use crate::resources::Resources;
use crate::rows::{Encoded, batches_of};

pub(super) trait Key<'a>: Copy {
    fn read(stored: &'a [u8]) -> Self;
    fn is_stored_as(self, stored: &[u8]) -> bool;
    fn hash(self, resources: &Resources) -> u64;
    fn as_integer(self) -> Option<i64>;
}

impl Key<'_> for i64 {
    #[inline(always)]
    fn read(stored: &[u8]) -> Self {
        read_integer(stored)
    }

    #[inline(always)]
    fn is_stored_as(self, stored: &[u8]) -> bool {
        self == Self::read(stored)
    }

    #[inline(always)]
    fn hash(self, resources: &Resources) -> u64 {
        resources.hash(&self.to_le_bytes())
    }

    #[inline(always)]
    fn as_integer(self) -> Option<i64> {
        Some(self)
    }
}

impl<'a> Key<'a> for &'a [u8] {
    #[inline(always)]
    fn read(stored: &'a [u8]) -> Self {
        stored
    }

    #[inline(always)]
    fn is_stored_as(self, stored: &[u8]) -> bool {
        bytes_equal(self, stored)
    }

    #[inline(always)]
    fn hash(self, resources: &Resources) -> u64 {
        resources.hash(self)
    }

    #[inline(always)]
    fn as_integer(self) -> Option<i64> {
        None
    }
}

pub(super) enum KeyValues<'a> {
    Integers(Vec<i64>),
    Bytes(Vec<&'a [u8]>),
}

pub(super) struct Keys<'a> {
    pub(super) values: KeyValues<'a>,
    resources: Resources,
    hashes: OnceLock<Vec<u64>>,
}

impl<'a> Keys<'a> {
    #[inline(always)]
    fn new(join: &BoundJoin, stored: impl Iterator<Item = &'a [u8]>) -> Self {
        let values = match join.build.has_integer_keys() {
            true => KeyValues::Integers(stored.map(i64::read).collect()),
            false => KeyValues::Bytes(stored.collect()),
        };
        Self { values, resources: join.resources, hashes: OnceLock::new() }
    }

    pub(super) fn of_encoded(join: &BoundJoin, keys: &'a Encoded) -> Self {
        match keys.as_fixed() {
            Some((4, keys)) => Self::new(join, keys.as_chunks::<4>().0.iter().map(|key| &key[..])),
            Some((8, keys)) => Self::new(join, keys.as_chunks::<8>().0.iter().map(|key| &key[..])),
            _ => Self::new(join, keys.iter()),
        }
    }

    pub(super) fn of_records(join: &BoundJoin, records: &[Record<'a>]) -> Self {
        Self::new(join, records.iter().map(|record| record.key))
    }

    pub(super) fn len(&self) -> usize {
        match &self.values {
            KeyValues::Integers(keys) => keys.len(),
            KeyValues::Bytes(keys) => keys.len(),
        }
    }

    pub(super) fn hashes(&self) -> &[u64] {
        let resources = &self.resources;
        self.hashes.get_or_init(|| match &self.values {
            KeyValues::Integers(keys) => keys.iter().map(|key| key.hash(resources)).collect(),
            KeyValues::Bytes(keys) => keys.iter().map(|key| key.hash(resources)).collect(),
        })
    }

    /// How many leading bytes of each key are enough to tell it.
    pub(super) fn needed_bytes(&self) -> usize {
        let high_bits = |key: i64| key.wrapping_add(1 << 31) as u64 >> 32;
        match &self.values {
            KeyValues::Integers(keys)
                if keys.iter().fold(0, |any, &key| any | high_bits(key)) == 0 =>
            {
                4
            }
            _ => usize::MAX,
        }
    }
}

/// A batch of one side as records.
#[derive(Clone, Copy)]
pub(super) struct Records<'a> {
    pub(super) keys: &'a Encoded,
    pub(super) values: &'a Encoded,
    /// The most bytes that a record keeps of its key. A change of it ends the open blocks.
    pub(super) key_bytes: usize,
}

/// Match flags, and the smallest chunk's room for an index, allow for no shorter rows.
const LEAST_FIXED_ROW_BYTES: usize = 4;

impl<'a> Records<'a> {
    pub(super) fn layout(self) -> RowLayout {
        let key_bytes = self.keys.width().map(|width| width.min(self.key_bytes));
        match key_bytes.unwrap_or(0) + self.values.width().unwrap_or(0) {
            ..LEAST_FIXED_ROW_BYTES => RowLayout::VARIABLE,
            _ => RowLayout::new(key_bytes, self.values.width()),
        }
    }

    #[inline(always)]
    pub(super) fn get(self, row: usize) -> Record<'a> {
        let key = self.keys.get(row);
        Record { key: &key[..key.len().min(self.key_bytes)], value: self.values.get(row) }
    }
}

/// What decides a row's partition. Both sides of a join use the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Routing {
    /// The build side is small, and all of it is partition 0.
    Single,
    /// The page of a [`RankIndex`](super::rank_index::RankIndex) that its key is in, so that dense
    /// keys are dense in each partition too.
    ByPage,
    ByKey,
}

impl Routing {
    /// The routing for a build side that starts with these integer keys.
    pub(super) fn for_sample(keys: impl Iterator<Item = i64>) -> Self {
        let (mut least, mut most, mut rows, mut seen) = (i64::MAX, i64::MIN, 0, [false; 1024]);
        for key in keys {
            (least, most, rows) = (least.min(key), most.max(key), rows + 1);
            seen[(key >> PAGE_BITS) as usize % seen.len()] = true;
        }
        // Rows that crowd into a few pages would crowd into a few partitions.
        let pages = seen.iter().filter(|&&is_seen| is_seen).count() as u64;
        let is_spread = pages >= (rows >> (PAGE_BITS + 1)).max(32);
        if is_spread && most.abs_diff(least) < 64 * rows { Self::ByPage } else { Self::ByKey }
    }

    /// The routing of probe rows whose table is on disk.
    pub(super) fn on_disk(self) -> Self {
        if self == Self::Single { Self::ByKey } else { self }
    }

    /// The hash by which each of `keys` is partitioned.
    pub(super) fn hashes<'k>(self, keys: &'k Keys<'_>) -> Cow<'k, [u64]> {
        match (self, &keys.values) {
            (Self::Single, _) => vec![0; keys.len()].into(),
            (Self::ByPage, KeyValues::Integers(values)) => {
                values.iter().map(|key| (key >> PAGE_BITS).hash(&keys.resources)).collect()
            }
            _ => keys.hashes().into(),
        }
    }

    /// Copies `rows` of a batch to their partitions.
    pub(super) async fn push(
        self,
        partitioner: &Partitioner,
        keys: &Keys<'_>,
        records: Records<'_>,
        rows: &[u32],
    ) -> Outcome {
        let of_all = self.hashes(keys);
        let hashes: Vec<u64> = rows.iter().map(|&row| of_all[row as usize]).collect();
        drop(of_all);
        partitioner.push_as(records.layout(), &hashes, |at| records.get(rows[at] as usize)).await
    }

    /// Copies the records of `block` to their partitions.
    pub(super) async fn scatter(
        self,
        join: &BoundJoin,
        block: &Block,
        partitioner: &Partitioner,
    ) -> Outcome {
        for (records, _) in batches_of(block.records(), &join.resources) {
            let keys = Keys::of_records(join, &records);
            partitioner.push_as(block.layout(), &self.hashes(&keys), |row| records[row]).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_dense_keys_in_many_pages_are_routed_by_page() {
        let routing = |key: fn(i64) -> i64| Routing::for_sample((0..100_000).map(key));
        assert_eq!([routing(|row| row), routing(|row| -4 * row)], [Routing::ByPage; 2]);
        let crowded = routing(|row| if row == 0 { 999_999 } else { row % 1000 });
        assert_eq!(
            [crowded, routing(|row| row % 40_000), routing(|row| row << 8)],
            [Routing::ByKey; 3]
        );
        assert_eq!(Routing::for_sample(std::iter::empty()), Routing::ByKey);
    }
}
