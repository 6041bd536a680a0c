//! Sets, for DISTINCT and for semi and anti joins: maps whose values take no space.

use memweir_tracker::MemoryError;

use crate::{BytesMap, IntKey, IntMap, KeyHasher, MergeJob};

/// A set of integers, whose buckets are the bare keys.
///
/// ```
/// let mut seen = memweir_arena::IntSet::<i64>::new();
/// let mut first_rows = Vec::new();
/// seen.try_insert_batch(&[4, 4, -1], |row, is_new| first_rows.extend(is_new.then_some(row)))?;
/// assert_eq!(first_rows, [0, 2]);
/// assert!(seen.contains(-1));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug)]
pub struct IntSet<K: IntKey> {
    map: IntMap<K, ()>,
}

impl<K: IntKey> IntSet<K> {
    /// An empty set with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self { map: IntMap::new() }
    }

    /// An empty set with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { map: IntMap::with_hasher(hasher) }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    /// The bytes that the set is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.map.allocated_bytes()
    }

    /// See [`IntMap::bytes_to_add`].
    pub fn bytes_to_add(&self, keys: usize) -> usize {
        self.map.bytes_to_add(keys)
    }

    /// See [`IntMap::try_reserve`].
    pub fn try_reserve(&mut self, keys: usize) -> Result<(), MemoryError> {
        self.map.try_reserve(keys)
    }

    /// Whether `key` is in the set.
    #[inline]
    pub fn contains(&self, key: K) -> bool {
        self.map.get(key).is_some()
    }

    /// Adds `key`, and returns whether it is new.
    #[inline]
    pub fn try_insert(&mut self, key: K) -> Result<bool, MemoryError> {
        Ok(self.map.try_upsert(key)?.1)
    }

    /// Adds `keys`, calling `visit` with each row and whether its key is new. After a refusal, just
    /// the rows that `visit` saw are in.
    pub fn try_insert_batch(
        &mut self,
        keys: &[K],
        mut visit: impl FnMut(usize, bool),
    ) -> Result<(), MemoryError> {
        self.map.try_upsert_each(keys, |row, (), is_new| visit(row, is_new))
    }

    /// Calls `visit` with each row and whether its key is in the set.
    pub fn contains_batch(&self, keys: &[K], mut visit: impl FnMut(usize, bool)) {
        self.map.get_batch(keys, |row, found| visit(row, found.is_some()));
    }

    /// The keys, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = K> + Clone {
        self.map.iter().map(|(key, ())| key)
    }

    /// Removes every key and keeps the capacity.
    pub fn clear(&mut self) {
        self.map.clear();
    }

    /// See [`IntMap::try_take_sub_table`].
    pub fn try_take_sub_table(&mut self, index: usize) -> Result<Self, MemoryError> {
        Ok(Self { map: self.map.try_take_sub_table(index)? })
    }

    /// Jobs that together add the keys of `sources`. See [`IntMap::try_merge_jobs`].
    pub fn try_merge_jobs<'a>(
        &'a mut self,
        sources: impl IntoIterator<Item = &'a Self, IntoIter: Clone>,
    ) -> Result<impl ExactSizeIterator<Item = impl MergeJob>, MemoryError> {
        self.map.try_merge_jobs(sources.into_iter().map(Self::map), |(), ()| ())
    }

    fn map(&self) -> &IntMap<K, ()> {
        &self.map
    }
}

impl<K: IntKey> Default for IntSet<K> {
    fn default() -> Self {
        Self::new()
    }
}

/// A set of byte strings, in order of first appearance.
///
/// ```
/// let mut seen = memweir_arena::BytesSet::new();
/// assert!(seen.try_insert(b"weir")?);
/// assert!(!seen.try_insert(b"weir")?);
/// assert!(!seen.contains(b"sluice"));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug, Default)]
pub struct BytesSet {
    map: BytesMap<()>,
}

impl BytesSet {
    /// An empty set with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty set with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { map: BytesMap::with_hasher(hasher) }
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// Whether there are no keys.
    pub fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    /// The bytes that the set is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.map.allocated_bytes()
    }

    /// See [`BytesMap::bytes_to_add`].
    pub fn bytes_to_add(&self, keys: usize, key_bytes: usize) -> usize {
        self.map.bytes_to_add(keys, key_bytes)
    }

    /// See [`BytesMap::try_reserve`].
    pub fn try_reserve(&mut self, keys: usize, key_bytes: usize) -> Result<(), MemoryError> {
        self.map.try_reserve(keys, key_bytes)
    }

    /// Whether `key` is in the set.
    #[inline]
    pub fn contains(&self, key: &[u8]) -> bool {
        self.map.get(key).is_some()
    }

    /// Adds `key`, and returns whether it is new.
    #[inline]
    pub fn try_insert(&mut self, key: &[u8]) -> Result<bool, MemoryError> {
        Ok(self.map.try_upsert(key)?.1)
    }

    /// Adds `key_at(row)` for each row below `rows`, calling `visit` with the row and whether its
    /// key is new. After a refusal, just the rows that `visit` saw are in.
    pub fn try_insert_batch<'k>(
        &mut self,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, bool),
    ) -> Result<(), MemoryError> {
        self.map.try_upsert_each(rows, key_at, |row, (), is_new| visit(row, is_new))
    }

    /// Calls `visit` with each row below `rows` and whether `key_at(row)` is in the set.
    pub fn contains_batch<'k>(
        &self,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, bool),
    ) {
        self.map.get_batch(rows, key_at, |row, found| visit(row, found.is_some()));
    }

    /// The keys, in order of first appearance.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.map.iter().map(|(key, ())| key)
    }

    /// See [`BytesMap::clear`].
    pub fn clear(&mut self) {
        self.map.clear();
    }
}
