//! A map from byte strings to plain values.
//!
//! It is [`KeyIds`], a hasher, and an array of values by id. Batches are hashed a block of rows at
//! a time, into a buffer on the stack, and prefetch the values along with the keys.

use std::fmt;
use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::Pod;
use memweir_alloc::prefetch;
use memweir_tracker::MemoryError;

use super::key_ids::NO_ID;
use crate::table::SEEK_ROWS;
use crate::{KeyHasher, KeyIds, PodArray};

/// A map that copies its byte keys into an [`Arena`](crate::Arena) and keeps them in order of first
/// appearance. It has the limits of [`KeyIds`].
///
/// ```
/// use memweir_arena::BytesMap;
///
/// let words = ["weir", "sluice", "weir"];
/// let mut counts = BytesMap::<u64>::new();
/// counts.try_upsert_batch(words.len(), |row| words[row].as_bytes(), |_, count| *count += 1)?;
/// assert_eq!(counts.get(b"weir"), Some(&2));
/// assert_eq!(counts.values(), [2, 1]);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct BytesMap<V> {
    ids: KeyIds,
    values: PodArray<V>,
    hasher: KeyHasher,
}

impl<V: Pod> BytesMap<V> {
    /// An empty map with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty map with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { ids: KeyIds::new(), values: PodArray::new(), hasher }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The bytes that the map is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.ids.allocated_bytes() + self.values.allocated_bytes()
    }

    /// See [`KeyIds::bytes_to_add`].
    pub fn bytes_to_add(&self, keys: usize, key_bytes: usize) -> usize {
        self.ids.bytes_to_add(keys, key_bytes).saturating_add(self.values.bytes_to_add(keys))
    }

    /// See [`KeyIds::try_reserve`].
    pub fn try_reserve(&mut self, keys: usize, key_bytes: usize) -> Result<(), MemoryError> {
        self.ids.try_reserve(keys, key_bytes)?;
        self.values.try_reserve(keys)
    }

    /// The value of `key`.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&V> {
        let id = self.ids.find(self.hasher.hash_bytes(key), key)?;
        Some(&self.values[id as usize])
    }

    /// The value of `key`, to change.
    #[inline]
    pub fn get_mut(&mut self, key: &[u8]) -> Option<&mut V> {
        let id = self.ids.find(self.hasher.hash_bytes(key), key)?;
        Some(&mut self.values[id as usize])
    }

    /// The value of `key`, which starts as zero if the key is new, and whether it is.
    #[inline]
    pub fn try_upsert(&mut self, key: &[u8]) -> Result<(&mut V, bool), MemoryError> {
        self.try_upsert_hashed(NO_ID, self.hasher.hash_bytes(key), key)
    }

    #[inline(always)]
    fn try_upsert_hashed(
        &mut self,
        guess: u32,
        hash: u64,
        key: &[u8],
    ) -> Result<(&mut V, bool), MemoryError> {
        let id =
            self.ids.try_intern_with(guess, hash, key, || self.values.try_reserve(1))? as usize;
        let is_new = id == self.values.len();
        if is_new {
            self.values.try_push(V::zeroed())?;
        }
        Ok((&mut self.values[id], is_new))
    }

    /// Sets the value of `key`, and returns the one that it had.
    #[inline]
    pub fn try_insert(&mut self, key: &[u8], value: V) -> Result<Option<V>, MemoryError> {
        let (slot, is_new) = self.try_upsert(key)?;
        let old = std::mem::replace(slot, value);
        Ok((!is_new).then_some(old))
    }

    /// Calls `update` with each row below `rows`, in order, and the value of `key_at(row)`, which
    /// starts as zero if the key is new. After a refusal, `update` has seen just the rows before
    /// the refused one.
    pub fn try_upsert_batch<'k>(
        &mut self,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
        mut update: impl FnMut(usize, &mut V),
    ) -> Result<(), MemoryError> {
        let (mut buffer, mut guesses) = ([0; SEEK_ROWS], [NO_ID; SEEK_ROWS]);
        for block in blocks(rows) {
            let hashes = self.hash_block(block.clone(), &key_at, &mut buffer);
            let guesses = &mut guesses[..hashes.len()];
            self.ids.guess_for_intern(hashes, guesses);
            self.prefetch_values(guesses);
            for (row, (&hash, &guess)) in block.zip(hashes.iter().zip(&*guesses)) {
                update(row, self.try_upsert_hashed(guess, hash, key_at(row))?.0);
            }
        }
        Ok(())
    }

    /// Calls `visit` with each row below `rows`, in order, and the value of `key_at(row)` if any.
    pub fn get_batch<'a, 'k>(
        &'a self,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, Option<&'a V>),
    ) {
        let (mut buffer, mut guesses) = ([0; SEEK_ROWS], [NO_ID; SEEK_ROWS]);
        for block in blocks(rows) {
            let hashes = self.hash_block(block.clone(), &key_at, &mut buffer);
            let guesses = &mut guesses[..hashes.len()];
            self.ids.guess_ids(hashes, guesses);
            self.prefetch_values(guesses);
            for (row, (&hash, &guess)) in block.zip(hashes.iter().zip(&*guesses)) {
                let id = self.ids.confirm(guess, hash, key_at(row));
                visit(row, id.map(|id| &self.values[id as usize]));
            }
        }
    }

    #[inline]
    fn hash_block<'b, 'k>(
        &self,
        block: Range<usize>,
        key_at: impl Fn(usize) -> &'k [u8],
        buffer: &'b mut [u64],
    ) -> &'b [u64] {
        let hashes = &mut buffer[..block.len()];
        for (hash, row) in hashes.iter_mut().zip(block) {
            *hash = self.hasher.hash_bytes(key_at(row));
        }
        hashes
    }

    #[inline]
    fn prefetch_values(&self, guesses: &[u32]) {
        if size_of::<V>() > 0 {
            for &guess in guesses {
                // Prefetching an unmapped address would walk the page tables each time.
                let id = select_unpredictable(guess == NO_ID, 0, guess);
                prefetch(self.values.as_ptr().wrapping_add(id as usize).cast());
            }
        }
    }

    /// The keys and values, in order of first appearance.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &V)> + Clone {
        self.ids.iter().zip(&self.values)
    }

    /// The values, in order of their keys' first appearance.
    pub fn values(&self) -> &[V] {
        &self.values
    }

    /// See [`KeyIds::clear`].
    pub fn clear(&mut self) {
        self.ids.clear();
        self.values.clear();
    }
}

fn blocks(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(SEEK_ROWS).map(move |first| first..first + SEEK_ROWS.min(rows - first))
}

impl<V: Pod> Default for BytesMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V: Pod + fmt::Debug> fmt::Debug for BytesMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.iter().map(|(key, value)| (String::from_utf8_lossy(key), value));
        f.debug_map().entries(entries).finish()
    }
}
