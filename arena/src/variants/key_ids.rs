//! Dense ids for byte keys: the heart of a hash aggregation.
//!
//! A partitioned table of 8-byte buckets leads from a hash to an id, and the id to the key. The
//! caller keeps its states in plain arrays indexed by id, so growing the table moves none of them.
//!
//! Finding a key in a large table takes up to three dependent cache misses: the bucket, the key's
//! entry, and a long key's bytes. Batches run the three as a pipeline, each some rows ahead of the
//! next.

use std::fmt;
use std::hint::select_unpredictable;

use memweir_tracker::MemoryError;

use super::hash_index::{IndexBucket, Tag};
use super::key_store::{KeyStore, PackedKey};
use crate::prefetch::ROWS_AHEAD;
use crate::{Entry, PartitionedHashTable, PodArray};

/// A tag addresses 2^32 slots, and a table of that size fills to 75%.
const MAX_KEYS: usize = 3 << 30;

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
        self.try_intern_with(hash, key, || Ok(()))
    }

    /// Calls `make_room` before a new key is added, and adds nothing if that fails.
    #[inline(always)]
    pub(super) fn try_intern_with(
        &mut self,
        hash: u64,
        key: &[u8],
        make_room: impl FnOnce() -> Result<(), MemoryError>,
    ) -> Result<u32, MemoryError> {
        let (tag, key) = (Tag::of(hash), PackedKey::new(key));
        let entry = self.table.try_entry(tag.table_hash(), |bucket| {
            bucket.tag == tag && self.keys.matches(bucket.value, &key)
        });
        match entry? {
            Entry::Occupied(bucket) => Ok(bucket.value),
            Entry::Vacant(_) if self.keys.len() == MAX_KEYS => Err(MemoryError::CapacityOverflow),
            Entry::Vacant(slot) => {
                let id = self.keys.len() as u32;
                make_room()?;
                self.keys.try_push(key)?;
                slot.insert(IndexBucket { tag, value: id });
                Ok(id)
            }
        }
    }

    /// Replaces the contents of `ids` with the id of `key_at(row)` for each row of `hashes`.
    ///
    /// After a refusal, the rows before the refused one are interned, and `ids` has just theirs.
    /// Running the whole batch again is harmless.
    pub fn try_intern_batch<'k>(
        &mut self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        ids: &mut PodArray<u32>,
    ) -> Result<(), MemoryError> {
        ids.clear();
        ids.try_resize(hashes.len(), 0)?;
        let mut pipeline = Pipeline::start(self, hashes);
        for (row, (&hash, id)) in hashes.iter().zip(ids.iter_mut()).enumerate() {
            pipeline.advance(self, row);
            match self.try_intern(hash, key_at(row)) {
                Ok(interned) => *id = interned,
                Err(error) => {
                    ids.truncate(row);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Calls `visit` with each row of `hashes`, in order, and the id of `key_at(row)` if any.
    pub fn find_batch<'k>(
        &self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, Option<u32>),
    ) {
        let mut pipeline = Pipeline::start(self, hashes);
        for (row, &hash) in hashes.iter().enumerate() {
            pipeline.advance(self, row);
            visit(row, self.find(hash, key_at(row)));
        }
    }

    /// Forgets every key. It keeps the capacity, except for the arena's older chunks.
    pub fn clear(&mut self) {
        self.table.clear();
        self.keys.clear();
    }

    /// The id that a lookup of `hash` will probably compare first, or 0. A guess is enough for a
    /// prefetch, and unlike a probe it has no branch to mispredict.
    #[inline(always)]
    fn likely_id(&self, hash: u64) -> u32 {
        let tag = Tag::of(hash);
        let hash = tag.table_hash();
        let Some([first, second]) = self.table.table_of(hash).first_slots(hash) else { return 0 };
        let otherwise = select_unpredictable(second.tag == tag, second.value, 0);
        select_unpredictable(first.tag == tag, first.value, otherwise)
    }
}

/// The prefetches of one batch. It does nothing while the table fits in cache.
pub(super) struct Pipeline<'h> {
    hashes: &'h [u64],
    /// The likely ids of the rows whose entries are on their way.
    likely_ids: [u32; ROWS_AHEAD],
}

impl<'h> Pipeline<'h> {
    #[inline]
    pub(super) fn start(ids: &KeyIds, hashes: &'h [u64]) -> Self {
        let mut likely_ids = [0; ROWS_AHEAD];
        if ids.table.is_split() {
            for &hash in hashes.iter().take(3 * ROWS_AHEAD) {
                ids.table.prefetch(Tag::of(hash).table_hash());
            }
            for (row, &hash) in hashes.iter().take(2 * ROWS_AHEAD).enumerate() {
                let likely_id = &mut likely_ids[row % ROWS_AHEAD];
                ids.keys.prefetch_key(*likely_id);
                *likely_id = ids.likely_id(hash);
                ids.keys.prefetch_entry(*likely_id);
            }
        }
        Self { hashes, likely_ids }
    }

    /// Moves each stage on by one row. Returns the likely id of a row that is still some way
    /// ahead, for callers with an array of their own to prefetch.
    #[inline(always)]
    pub(super) fn advance(&mut self, ids: &KeyIds, row: usize) -> Option<u32> {
        if !ids.table.is_split() {
            return None;
        }
        if let Some(&hash) = self.hashes.get(row + 3 * ROWS_AHEAD) {
            ids.table.prefetch(Tag::of(hash).table_hash());
        }
        let likely_id = &mut self.likely_ids[row % ROWS_AHEAD];
        ids.keys.prefetch_key(*likely_id);
        *likely_id = ids.likely_id(*self.hashes.get(row + 2 * ROWS_AHEAD)?);
        ids.keys.prefetch_entry(*likely_id);
        Some(*likely_id)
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
