//! A table that splits into sixteen once it is large.
//!
//! It starts as one [`HashTable`]. Rather than grow past [`SPLIT_TABLE_BYTES`], it moves its
//! buckets into sub-tables by the top four bits of their hashes. Each then grows alone, so one
//! insert moves a sixteenth of the keys at most, and holds a sixteenth of the table twice.
//!
//! The growth rules are applied to sixteen times a sub-table's size, so the whole takes the same
//! steps as a single table would. Otherwise it would grow 4x until the whole had 128 MiB.

use std::{array, fmt, mem};

use memweir_tracker::MemoryError;

use super::peak::peak_bytes;
use super::{Bucket, Entry, HashTable};
use crate::KeyHasher;
use crate::growth::SPLIT_TABLE_BYTES;

/// The number of sub-tables in a [`PartitionedHashTable`] that has split.
pub const SUB_TABLES: usize = 16;

/// A [`HashTable`] whose growth stalls and memory peaks are a sixteenth as large, and whose parts
/// can be spilled or merged apart.
///
/// ```
/// use memweir_arena::{Bucket, Entry, KeyHasher, PartitionedHashTable};
///
/// #[derive(Clone, Copy, bytemuck::Zeroable)]
/// struct Digest(u64);
///
/// impl Bucket for Digest {
///     fn is_vacant(&self) -> bool {
///         self.0 == 0
///     }
///     fn hash(&self, _: &KeyHasher) -> u64 {
///         self.0
///     }
/// }
///
/// let mut table = PartitionedHashTable::<Digest>::new();
/// for digest in [0x3000_0000_0000_0001, 0xa000_0000_0000_0002] {
///     if let Entry::Vacant(slot) = table.try_entry(digest, |seen| seen.0 == digest)? {
///         slot.insert(Digest(digest));
///     }
/// }
/// let to_spill = table.try_take_sub_table(0xa)?;
/// assert_eq!((to_spill.len(), table.len()), (1, 1));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct PartitionedHashTable<B> {
    /// Only the first is in use before the split.
    pub(super) tables: [HashTable<B>; SUB_TABLES],
    /// 0 before the split and `SUB_TABLES - 1` after, so that choosing a table takes no branch.
    pub(super) table_mask: usize,
}

impl<B: Bucket> PartitionedHashTable<B> {
    /// An empty table with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty table with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { tables: array::from_fn(|_| HashTable::with_hasher(hasher)), table_mask: 0 }
    }

    fn empty_and_split(hasher: KeyHasher) -> Self {
        let tables = array::from_fn(|_| HashTable::one_of(SUB_TABLES, hasher));
        Self { tables, table_mask: SUB_TABLES - 1 }
    }

    /// A split table whose sub-table `index` is `table`, and whose others are empty.
    pub(crate) fn from_sub_table(index: usize, table: HashTable<B>) -> Self {
        let mut whole = Self::empty_and_split(*table.hasher());
        whole.tables[index] = table;
        whole
    }

    /// The sub-table that a hash belongs to once the table has split.
    #[inline(always)]
    pub const fn sub_table_of(hash: u64) -> usize {
        (hash >> (u64::BITS - SUB_TABLES.ilog2())) as usize
    }

    #[inline(always)]
    pub(super) fn index_of(&self, hash: u64) -> usize {
        Self::sub_table_of(hash) & self.table_mask
    }

    #[inline(always)]
    pub(crate) fn table_of(&self, hash: u64) -> &HashTable<B> {
        &self.tables[self.index_of(hash)]
    }

    /// The hasher that is passed to [`Bucket::hash`].
    #[inline]
    pub fn hasher(&self) -> &KeyHasher {
        self.tables[0].hasher()
    }

    /// Whether the table has split. Before that it fits in cache, and prefetching does not pay.
    #[inline]
    pub fn is_split(&self) -> bool {
        self.table_mask != 0
    }

    /// The tables in use: one before the split, and [`SUB_TABLES`] after.
    pub fn sub_tables(&self) -> &[HashTable<B>] {
        &self.tables[..=self.table_mask]
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.sub_tables().iter().map(HashTable::len).sum()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.sub_tables().iter().all(HashTable::is_empty)
    }

    /// The bytes that the table is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.sub_tables().iter().map(HashTable::allocated_bytes).sum()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `keys` new keys
    /// are added, whatever their hashes. It counts only as many sub-tables as they can fill.
    pub fn bytes_to_add(&self, keys: usize) -> usize {
        let whole = &self.tables[0];
        if self.is_split() {
            if self.tables.iter().any(|table| table.buckets_to_add(keys).is_none()) {
                return usize::MAX;
            }
            peak_bytes(keys, &self.tables, |table| table.growth_steps(keys))
        } else if self.stays_whole(keys) {
            whole.bytes_to_add(keys)
        } else {
            // The whole table is at its largest, and still held, while the sub-tables fill.
            let before_split =
                whole.growth_steps(keys).take_while(|step| self.stays_whole(step.keys)).last();
            let after_split = self.split_bytes(keys.saturating_add(whole.len()));
            after_split.saturating_add(before_split.map_or(0, |step| step.added_bytes))
        }
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) during
    /// [`try_split`](Self::try_split).
    pub fn bytes_to_split(&self) -> usize {
        if self.is_split() { 0 } else { self.split_bytes(self.len()) }
    }

    /// The most that sixteen new sub-tables take for `keys`.
    fn split_bytes(&self, keys: usize) -> usize {
        Self::empty_and_split(*self.hasher()).bytes_to_add(keys)
    }

    /// Whether a table that has not split can take `keys` more without splitting.
    pub(super) fn stays_whole(&self, keys: usize) -> bool {
        let buckets = self.tables[0].buckets_to_add(keys);
        keys == 0 || buckets.is_some_and(|buckets| buckets * size_of::<B>() <= SPLIT_TABLE_BYTES)
    }

    /// Sizes the table for `keys` new keys. Each sub-table gets room for an even share, so one
    /// that receives more than its share may still grow.
    pub fn try_reserve(&mut self, keys: usize) -> Result<(), MemoryError> {
        if !self.is_split() && self.stays_whole(keys) {
            return self.tables[0].try_reserve(keys);
        }
        let share = keys / SUB_TABLES;
        if self.is_split() {
            self.tables.iter_mut().try_for_each(|table| table.try_reserve(share))
        } else {
            self.split(share)
        }
    }

    /// Splits the table now, if it has not split yet.
    pub fn try_split(&mut self) -> Result<(), MemoryError> {
        if self.is_split() { Ok(()) } else { self.split(0) }
    }

    /// Splits, leaving room for `spare_keys` in each sub-table.
    fn split(&mut self, spare_keys: usize) -> Result<(), MemoryError> {
        let (whole, hasher) = (&self.tables[0], *self.hasher());
        let mut counts = [spare_keys; SUB_TABLES];
        for bucket in whole.iter() {
            counts[Self::sub_table_of(bucket.hash(&hasher))] += 1;
        }
        let mut split = Self::empty_and_split(hasher);
        for (table, keys) in split.tables.iter_mut().zip(counts) {
            table.try_reserve(keys)?;
        }
        for bucket in whole.iter() {
            let hash = bucket.hash(&hasher);
            split.tables[Self::sub_table_of(hash)].place(hash, *bucket);
        }
        *self = split;
        Ok(())
    }

    /// Takes out a sub-table, with its memory, and leaves an empty one. It allocates only if the
    /// table has to split first.
    ///
    /// # Panics
    /// If `index` is not below [`SUB_TABLES`].
    pub fn try_take_sub_table(&mut self, index: usize) -> Result<HashTable<B>, MemoryError> {
        self.try_split()?;
        let empty = HashTable::one_of(SUB_TABLES, *self.hasher());
        Ok(mem::replace(&mut self.tables[index], empty))
    }

    /// Starts loading the slot where a lookup of `hash` begins.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        self.table_of(hash).prefetch(hash);
    }

    /// See [`HashTable::find`].
    #[inline]
    pub fn find(&self, hash: u64, eq: impl FnMut(&B) -> bool) -> Option<&B> {
        self.table_of(hash).find(hash, eq)
    }

    /// See [`HashTable::find_mut`].
    #[inline]
    pub fn find_mut(&mut self, hash: u64, eq: impl FnMut(&B) -> bool) -> Option<&mut B> {
        self.tables[self.index_of(hash)].find_mut(hash, eq)
    }

    /// See [`HashTable::try_entry`].
    #[inline(always)]
    pub fn try_entry(
        &mut self,
        hash: u64,
        eq: impl FnMut(&B) -> bool,
    ) -> Result<Entry<'_, B>, MemoryError> {
        let mut index = self.index_of(hash);
        let mut slot = match self.tables[index].probe(hash, eq) {
            Ok(slot) => return Ok(self.tables[index].occupied(slot)),
            Err(slot) => slot,
        };
        if self.tables[index].is_full() {
            slot = self.make_room(hash)?;
            index = self.index_of(hash);
        }
        Ok(self.tables[index].vacant(slot))
    }

    /// Grows or splits so that one key of this hash fits, and returns its slot.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self, hash: u64) -> Result<usize, MemoryError> {
        if !self.is_split() && !self.stays_whole(1) {
            self.split(0)?;
        }
        let table = &mut self.tables[self.index_of(hash)];
        table.try_reserve(1)?;
        Ok(table.vacant_slot(hash))
    }

    /// The buckets in use, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &B> + Clone {
        self.sub_tables().iter().flat_map(HashTable::iter)
    }

    /// Removes every key and keeps the capacity.
    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(HashTable::clear);
    }
}

impl<B: Bucket> Default for PartitionedHashTable<B> {
    fn default() -> Self {
        Self::new()
    }
}

impl<B> fmt::Debug for PartitionedHashTable<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PartitionedHashTable").field(&&self.tables[..=self.table_mask]).finish()
    }
}
