//! Dense ids for byte keys, such as the groups of a hash aggregation.
//!
//! A partitioned table of 8-byte buckets leads from a hash to an id, and the id to the key. The
//! caller keeps its states in plain arrays indexed by id, so growing the table moves none of them.

mod batch;

use std::cell::RefCell;
use std::fmt;

use memweir_tracker::MemoryError;

use super::hash_index::{IndexBucket, Tag};
use super::key_store::{KeyStore, PackedKey};
use crate::{Entry, PartitionedHashTable};

/// A tag addresses 2^32 slots, and a table of that size fills to 75%.
const MAX_KEYS: usize = 3 << 30;

/// Stands for no id. It is above every real one.
pub(super) const NO_ID: u32 = u32::MAX;

/// Numbers byte keys 0, 1, 2, ... in order of first appearance.
///
/// The caller supplies the hashes, so that they can also choose a spill partition. Equal keys must
/// have equal hashes. A key costs 16 bytes, its length if that is over 12, and its share of the
/// buckets. More than 3 x 2^30 keys, or a key of 4 GiB, is a `CapacityOverflow`.
///
/// ```
/// use memweir_arena::{KeyHasher, KeyIds, PodArray};
///
/// let rows: [&[u8]; 3] = [b"oak", b"elm", b"oak"];
/// let hashes = rows.map(|key| KeyHasher::default().hash_bytes(key));
///
/// let (mut groups, mut ids) = (KeyIds::new(), PodArray::new());
/// groups.try_intern_batch(&hashes, |row| rows[row], &mut ids)?;
/// assert_eq!(*ids, [0, 1, 0]);
/// assert_eq!(groups.key(1), b"elm");
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Default)]
pub struct KeyIds {
    table: PartitionedHashTable<IndexBucket>,
    keys: KeyStore,
}

impl KeyIds {
    /// No keys. It allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of keys, which is also the next id.
    #[inline]
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether there are no keys.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The sum of the keys' lengths.
    #[inline]
    pub fn key_bytes(&self) -> usize {
        self.keys.key_bytes()
    }

    /// The key with this id.
    ///
    /// # Panics
    /// If `id` is not below [`len`](Self::len).
    #[inline]
    #[track_caller]
    pub fn key(&self, id: u32) -> &[u8] {
        self.keys.key(id)
    }

    /// The keys in order of id.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len() as u32).map(|id| self.key(id))
    }

    /// The bytes that the table and the keys are charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.table.allocated_bytes() + self.keys.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `keys` new keys
    /// of `key_bytes` in all are reserved or added, whatever their hashes.
    pub fn bytes_to_add(&self, keys: usize, key_bytes: usize) -> usize {
        self.table.bytes_to_add(keys).saturating_add(self.keys.bytes_to_add(keys, key_bytes))
    }

    /// Sizes the table for `keys` new keys of `key_bytes` in all, supposing that their hashes and
    /// lengths are even. Uneven ones can still make it grow.
    pub fn try_reserve(&mut self, keys: usize, key_bytes: usize) -> Result<(), MemoryError> {
        if keys > MAX_KEYS - self.len() {
            return Err(MemoryError::CapacityOverflow);
        }
        self.keys.try_reserve(keys, key_bytes)?;
        self.table.try_reserve(keys)
    }

    /// The id of `key`, if it has one.
    #[inline(always)]
    pub fn find(&self, hash: u64, key: &[u8]) -> Option<u32> {
        let (tag, key) = (Tag::of(hash), PackedKey::new(key));
        let found = self.table.find(tag.table_hash(), |bucket| {
            bucket.tag == tag && self.keys.matches(bucket.value, &key)
        });
        found.map(|bucket| bucket.value)
    }

    /// The id of `key`, which is the next one if the key is new.
    #[inline(always)]
    pub fn try_intern(&mut self, hash: u64, key: &[u8]) -> Result<u32, MemoryError> {
        self.try_intern_with(NO_ID, hash, key, || Ok(()))
    }

    /// [`try_intern`](Self::try_intern) that first compares `key` with that of `guess`, unless that
    /// is `NO_ID`. It calls `make_room` before it adds a key, and adds nothing if that fails.
    #[inline(always)]
    pub(super) fn try_intern_with(
        &mut self,
        guess: u32,
        hash: u64,
        key: &[u8],
        make_room: impl FnOnce() -> Result<(), MemoryError>,
    ) -> Result<u32, MemoryError> {
        let key = PackedKey::new(key);
        if guess != NO_ID && self.keys.matches(guess, &key) {
            return Ok(guess);
        }
        let tag = Tag::of(hash);
        let entry = self.table.try_entry(tag.table_hash(), |bucket| {
            bucket.tag == tag && self.keys.matches(bucket.value, &key)
        });
        id_of_entry(entry?, &mut self.keys, tag, key, make_room)
    }

    /// See [`PartitionedHashTable::bytes_to_split`].
    pub fn bytes_to_split(&self) -> usize {
        self.table.bytes_to_split()
    }

    /// Splits the table now, so that reading one sub-table does not scan the others' keys.
    pub fn try_split(&mut self) -> Result<(), MemoryError> {
        self.table.try_split()
    }

    /// The ids of the keys in sub-table `index`, which is below [`SUB_TABLES`](crate::SUB_TABLES).
    pub fn sub_table(&self, index: usize) -> impl Iterator<Item = u32> + Clone {
        self.table.sub_table(index).map(|bucket| bucket.value)
    }

    /// Interns the keys of `source`'s [`sub_table`](Self::sub_table) `index` without hashing them
    /// again, and calls `visit` with each one's id in `source` and its id here. Both tables must
    /// have been given the same hash function. See [`PartitionedHashTable::try_merge_sub_table`].
    pub fn try_merge_sub_table(
        &mut self,
        source: &Self,
        index: usize,
        mut visit: impl FnMut(u32, u32),
    ) -> Result<(), MemoryError> {
        let keys = RefCell::new(&mut self.keys);
        let key_of = |theirs: &IndexBucket| PackedKey::new(source.key(theirs.value));
        let same_key = |ours: &IndexBucket, theirs: &IndexBucket| {
            ours.tag == theirs.tag && keys.borrow().matches(ours.value, &key_of(theirs))
        };
        self.table.try_merge_sub_table(&source.table, index, same_key, |entry, theirs| {
            id_of_entry(entry, &mut keys.borrow_mut(), theirs.tag, key_of(theirs), || Ok(()))
                .map(|id| visit(theirs.value, id))
        })
    }

    /// Removes every key. It keeps the capacity, except for the arena's older chunks.
    pub fn clear(&mut self) {
        self.table.clear();
        self.keys.clear();
    }
}

/// The id in `entry`. If that is vacant, `key` is stored under the next id.
#[inline(always)]
fn id_of_entry(
    entry: Entry<'_, IndexBucket>,
    keys: &mut KeyStore,
    tag: Tag,
    key: PackedKey<'_>,
    make_room: impl FnOnce() -> Result<(), MemoryError>,
) -> Result<u32, MemoryError> {
    match entry {
        Entry::Occupied(bucket) => Ok(bucket.value),
        Entry::Vacant(_) if keys.len() == MAX_KEYS => Err(MemoryError::CapacityOverflow),
        Entry::Vacant(slot) => {
            let id = keys.len() as u32;
            make_room()?;
            keys.try_push(key)?;
            slot.insert(IndexBucket { tag, value: id });
            Ok(id)
        }
    }
}

impl fmt::Debug for KeyIds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyIds")
            .field("len", &self.len())
            .field("key_bytes", &self.key_bytes())
            .field("allocated_bytes", &self.allocated_bytes())
            .finish()
    }
}
