//! A table of row numbers for keys that live elsewhere.
//!
//! A bucket is a 32-bit tag made from the key's hash, and a 32-bit value. The tag alone places the
//! bucket, so the table grows without reading a key, and it rejects nearly every other key
//! without a call to the caller's comparison.

use std::hint::select_unpredictable;

use bytemuck::Zeroable;
use memweir_tracker::MemoryError;

use crate::{Bucket, Entry, HashTable, KeyHasher};

/// The 32 bits of a hash that a bucket stores. Never zero, except in a vacant bucket.
#[derive(Clone, Copy, PartialEq, Eq, Zeroable)]
pub(super) struct Tag(u32);

impl Tag {
    /// Mixes all 64 bits, because the hashes in one spill partition may have some bits in common.
    #[inline(always)]
    pub(super) fn of(hash: u64) -> Self {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        Self(((hash.wrapping_mul(GOLDEN_RATIO) >> 32) as u32).max(1))
    }

    /// The hash that the table sees: the tag's top bits choose a sub-table, its low bits a slot.
    #[inline(always)]
    pub(super) fn table_hash(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(align(8))]
pub(super) struct IndexBucket {
    pub(super) tag: Tag,
    pub(super) value: u32,
}

impl Bucket for IndexBucket {
    #[inline(always)]
    fn is_vacant(&self) -> bool {
        self.tag.0 == 0
    }

    #[inline(always)]
    fn hash(&self, _: &KeyHasher) -> u64 {
        self.tag.table_hash()
    }
}

/// A [`HashTable`] of 8-byte buckets from hashes to `u32` values, such as the rows of a join's
/// build side. The caller keeps the keys, and compares them when given a value. For many rows
/// with one key, store the head of a [`RowChains`](crate::RowChains) chain.
///
/// ```
/// use memweir_arena::{HashIndex, KeyHasher};
///
/// let rows: [&[u8]; 3] = [b"oak", b"elm", b"oak"];
/// let hasher = KeyHasher::default();
/// let mut index = HashIndex::try_with_capacity(rows.len())?;
/// for (row, key) in (0..).zip(rows) {
///     let same_key = |other: u32| rows[other as usize] == key;
///     if let Some(latest) = index.try_find_or_insert(hasher.hash_bytes(key), same_key, row)? {
///         *latest = row;
///     }
/// }
/// assert_eq!(index.find(hasher.hash_bytes(b"oak"), |row| rows[row as usize] == b"oak"), Some(2));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug, Default)]
pub struct HashIndex {
    table: HashTable<IndexBucket>,
}

impl HashIndex {
    /// An empty index. It allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The smallest index that holds `rows` distinct keys without growing.
    pub fn try_with_capacity(rows: usize) -> Result<Self, MemoryError> {
        Ok(Self { table: HashTable::try_with_capacity(rows)? })
    }

    /// The bytes that [`try_with_capacity`](Self::try_with_capacity) allocates.
    pub fn bytes_for(rows: usize) -> usize {
        HashTable::<IndexBucket>::bytes_for(rows)
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// The bytes that the index is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.table.allocated_bytes()
    }

    /// See [`HashTable::bytes_to_add`].
    pub fn bytes_to_add(&self, keys: usize) -> usize {
        self.table.bytes_to_add(keys)
    }

    /// Starts loading the slot where a lookup of `hash` begins. Call it some 16 rows ahead.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        // `find` reads two slots, and the second may be on the next cache line.
        let hash = Tag::of(hash).table_hash();
        self.table.prefetch(hash);
        self.table.prefetch(hash.wrapping_add(1));
    }

    /// The value stored under `hash` for which `eq` is true.
    #[inline]
    pub fn find(&self, hash: u64, mut eq: impl FnMut(u32) -> bool) -> Option<u32> {
        let tag = Tag::of(hash);
        // Most probes end in one of two slots, and choosing between those takes no branch.
        let [&first, &second] = self.table.first_slots(tag.table_hash())?;
        let is_other = |bucket: IndexBucket| (bucket.tag != tag) & !bucket.is_vacant();
        let bucket = select_unpredictable(is_other(first), second, first);
        if !is_other(bucket) && (bucket.is_vacant() || eq(bucket.value)) {
            return select_unpredictable(bucket.is_vacant(), None, Some(bucket.value));
        }
        let rest = tag.table_hash().wrapping_add(1 + u64::from(is_other(first)));
        let found = self.table.find(rest, |bucket| bucket.tag == tag && eq(bucket.value));
        found.map(|bucket| bucket.value)
    }

    /// Returns the value stored under `hash` for which `eq` is true, which may be overwritten with
    /// another for the same key. If there is none, inserts `value` and returns `None`.
    #[inline]
    pub fn try_find_or_insert(
        &mut self,
        hash: u64,
        mut eq: impl FnMut(u32) -> bool,
        value: u32,
    ) -> Result<Option<&mut u32>, MemoryError> {
        let tag = Tag::of(hash);
        let same_key = |bucket: &IndexBucket| bucket.tag == tag && eq(bucket.value);
        Ok(match self.table.try_entry(tag.table_hash(), same_key)? {
            Entry::Occupied(bucket) => Some(&mut bucket.value),
            Entry::Vacant(slot) => {
                slot.insert(IndexBucket { tag, value });
                None
            }
        })
    }

    /// The values, in no particular order.
    pub fn values(&self) -> impl Iterator<Item = u32> {
        self.table.iter().map(|bucket| bucket.value)
    }

    /// The values, each of which may be overwritten with another for the same key.
    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut u32> {
        self.table.iter_mut().map(|bucket| &mut bucket.value)
    }

    /// Removes every key and keeps the capacity.
    pub fn clear(&mut self) {
        self.table.clear();
    }
}
