//! A map from integers to plain values.
//!
//! The key and the value lie together in the bucket, so a lookup is one cache miss. A zero key
//! marks a vacant bucket, so the value of the real key 0 is kept beside the table.

use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};
use memweir_tracker::MemoryError;

use crate::table::{Cursor, SEEK_ROWS};
use crate::{Bucket, Entry, KeyHasher, PartitionedHashTable};

/// A primitive integer, as the key of an [`IntMap`]. Short compound keys can be packed into one.
pub trait IntKey: Pod + Eq + Hash + Send + Sync + fmt::Debug + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! int_keys {
    ($($int:ty)*) => {$(
        impl sealed::Sealed for $int {}
        impl IntKey for $int {}
    )*};
}

int_keys!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);

#[derive(Clone, Copy, Zeroable)]
struct IntBucket<K, V> {
    key: K,
    value: V,
}

impl<K: IntKey, V: Pod> Bucket for IntBucket<K, V> {
    #[inline(always)]
    fn is_vacant(&self) -> bool {
        self.key == K::zeroed()
    }

    #[inline(always)]
    fn hash(&self, hasher: &KeyHasher) -> u64 {
        hasher.hash_one(self.key)
    }
}

type Table<K, V> = PartitionedHashTable<IntBucket<K, V>>;

/// A [`PartitionedHashTable`] from integer keys to plain values.
///
/// ```
/// use memweir_arena::IntMap;
///
/// let mut counts = IntMap::<u64, u32>::new();
/// counts.try_upsert_batch(&[7, 0, 7], |_row, count| *count += 1)?;
/// assert_eq!(counts.get(7), Some(&2));
///
/// let mut matches = Vec::new();
/// counts.get_batch(&[0, 5], |row, count| matches.push((row, count.copied())));
/// assert_eq!(matches, [(0, Some(1)), (1, None)]);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct IntMap<K, V> {
    table: Table<K, V>,
    value_of_zero: Option<V>,
}

impl<K: IntKey, V: Pod> IntMap<K, V> {
    /// An empty map with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty map with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { table: Table::with_hasher(hasher), value_of_zero: None }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.table.len() + usize::from(self.value_of_zero.is_some())
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that the map is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.table.allocated_bytes()
    }

    /// See [`PartitionedHashTable::bytes_to_add`].
    pub fn bytes_to_add(&self, keys: usize) -> usize {
        self.table.bytes_to_add(keys)
    }

    /// See [`PartitionedHashTable::try_reserve`].
    pub fn try_reserve(&mut self, keys: usize) -> Result<(), MemoryError> {
        self.table.try_reserve(keys)
    }

    #[inline(always)]
    fn hash(&self, key: K) -> u64 {
        self.table.hasher().hash_one(key)
    }

    /// The value of `key`.
    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&V> {
        if key == K::zeroed() {
            return self.value_of_zero.as_ref();
        }
        self.table.find(self.hash(key), |bucket| bucket.key == key).map(|bucket| &bucket.value)
    }

    /// The value of `key`, to change.
    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut V> {
        if key == K::zeroed() {
            return self.value_of_zero.as_mut();
        }
        let found = self.table.find_mut(self.hash(key), |bucket| bucket.key == key);
        found.map(|bucket| &mut bucket.value)
    }

    /// The value of `key`, which starts as zero if the key is new, and whether it is.
    #[inline(always)]
    pub fn try_upsert(&mut self, key: K) -> Result<(&mut V, bool), MemoryError> {
        let value = V::zeroed();
        if key == K::zeroed() {
            let is_new = self.value_of_zero.is_none();
            return Ok((self.value_of_zero.get_or_insert(value), is_new));
        }
        Ok(match self.table.try_entry(self.hash(key), |bucket| bucket.key == key)? {
            Entry::Occupied(bucket) => (&mut bucket.value, false),
            Entry::Vacant(slot) => (&mut slot.insert(IntBucket { key, value }).value, true),
        })
    }

    /// Sets the value of `key`, and returns the one that it had.
    #[inline]
    pub fn try_insert(&mut self, key: K, value: V) -> Result<Option<V>, MemoryError> {
        let (slot, is_new) = self.try_upsert(key)?;
        let old = std::mem::replace(slot, value);
        Ok((!is_new).then_some(old))
    }

    /// Calls `update` with each row, in order, and the value of its key, which starts as zero if
    /// the key is new. After a refusal, `update` has seen just the rows before the refused one.
    pub fn try_upsert_batch(
        &mut self,
        keys: &[K],
        mut update: impl FnMut(usize, &mut V),
    ) -> Result<(), MemoryError> {
        // While the table fits in cache, one pass is faster than several.
        let mut done = 0;
        while !self.table.is_split() {
            let Some(&key) = keys.get(done) else { return Ok(()) };
            update(done, self.try_upsert(key)?.0);
            done += 1;
        }
        self.try_upsert_blocks(&keys[done..], |row, value| update(done + row, value))
    }

    fn try_upsert_blocks(
        &mut self,
        keys: &[K],
        mut update: impl FnMut(usize, &mut V),
    ) -> Result<(), MemoryError> {
        let mut cursors = [Cursor::default(); SEEK_ROWS];
        cursors.iter_mut().zip(keys).for_each(|(cursor, key)| self.start_probe(cursor, Some(key)));
        for (first, block) in (0..).step_by(SEEK_ROWS).zip(keys.chunks(SEEK_ROWS)) {
            self.seek(block, &mut cursors);
            let mut has_grown = false;
            for (row, (&key, next)) in (first..).zip(block.iter().zip(&mut cursors)) {
                let cursor = *next;
                self.start_probe(next, keys.get(row + SEEK_ROWS));
                if !has_grown
                    && key != K::zeroed()
                    && let Some(bucket) = self.table.claim_at(cursor, |bucket| bucket.key == key)
                {
                    bucket.key = key;
                    update(row, &mut bucket.value);
                } else {
                    // The cursor is stale, an earlier row took its slot, or the table is full.
                    let was_full = self.table.is_full_at(cursor);
                    let (value, is_new) = self.try_upsert(key)?;
                    update(row, value);
                    has_grown |= was_full && is_new;
                }
            }
        }
        Ok(())
    }

    /// Calls `visit` with each row, in order, and the value of its key if any.
    pub fn get_batch<'a>(&'a self, keys: &[K], mut visit: impl FnMut(usize, Option<&'a V>)) {
        let (mut cursors, mut values) = ([Cursor::default(); SEEK_ROWS], [None; SEEK_ROWS]);
        cursors.iter_mut().zip(keys).for_each(|(cursor, key)| self.start_probe(cursor, Some(key)));
        for (first, block) in (0..).step_by(SEEK_ROWS).zip(keys.chunks(SEEK_ROWS)) {
            self.seek(block, &mut cursors);
            // A pass of its own, so that a branch on the value in `visit` waits for no lookup.
            for ((value, &key), &cursor) in values.iter_mut().zip(block).zip(&cursors) {
                *value = if key == K::zeroed() {
                    self.value_of_zero.as_ref()
                } else {
                    self.table.bucket_at(cursor).and_then(|bucket| {
                        select_unpredictable(bucket.is_vacant(), None, Some(&bucket.value))
                    })
                };
            }
            for (row, (&value, next)) in
                (first..).zip(values[..block.len()].iter().zip(&mut cursors))
            {
                self.start_probe(next, keys.get(row + SEEK_ROWS));
                visit(row, value);
            }
        }
    }

    /// Points `cursor` at a key of the next block, and prefetches that key's bucket.
    #[inline(always)]
    fn start_probe(&self, cursor: &mut Cursor, key: Option<&K>) {
        if let Some(&key) = key {
            *cursor = self.table.cursor(self.hash(key));
        }
    }

    /// Moves each cursor to the slot of its key, or the vacant one where that would go.
    #[inline]
    fn seek(&self, keys: &[K], cursors: &mut [Cursor; SEEK_ROWS]) {
        self.table.seek(&mut cursors[..keys.len()], |row, bucket| bucket.key == keys[row]);
    }

    /// The keys and values, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> + Clone {
        let zero = self.value_of_zero.iter().map(|value| (K::zeroed(), value));
        zero.chain(self.table.iter().map(|bucket| (bucket.key, &bucket.value)))
    }

    /// Removes every key and keeps the capacity.
    pub fn clear(&mut self) {
        self.table.clear();
        self.value_of_zero = None;
    }

    /// The sub-table that `key` belongs to, below [`SUB_TABLES`](crate::SUB_TABLES).
    #[inline]
    pub fn sub_table_of(&self, key: K) -> usize {
        Table::<K, V>::sub_table_of(self.hash(key))
    }

    /// Moves the keys of one sub-table, with their memory, into a map of their own.
    /// See [`PartitionedHashTable::try_take_sub_table`].
    pub fn try_take_sub_table(&mut self, index: usize) -> Result<Self, MemoryError> {
        let table = Table::from_sub_table(index, self.table.try_take_sub_table(index)?);
        let has_zero = self.sub_table_of(K::zeroed()) == index;
        Ok(Self { table, value_of_zero: self.value_of_zero.take_if(|_| has_zero) })
    }
}

impl<K: IntKey, V: Pod> Default for IntMap<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: IntKey, V: Pod + fmt::Debug> fmt::Debug for IntMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
