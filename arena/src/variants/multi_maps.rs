//! Many rows per key, for the build side of a join.
//!
//! Rows are numbered from 0 in the order that they are added, and the caller keeps their data. A
//! key's value is its newest row and its number of rows; one array links each row to the key's
//! previous one. The count ends the walk, so a key with one row never reads that array.

use std::iter::FusedIterator;

use bytemuck::{Pod, Zeroable};
use memweir_tracker::MemoryError;

use crate::{BytesMap, IntKey, IntMap, KeyHasher, PodArray};

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Chain {
    newest_row: u32,
    rows: u32,
}

/// Each row's predecessor with the same key.
#[derive(Debug, Default)]
struct Links(PodArray<u32>);

impl Links {
    fn try_reserve(&mut self, rows: usize) -> Result<(), MemoryError> {
        if rows > u32::MAX as usize - self.0.len() {
            return Err(MemoryError::CapacityOverflow);
        }
        self.0.try_reserve(rows)
    }

    /// Adds the next row, for which room is reserved, to `chain`.
    #[inline(always)]
    fn push(&mut self, chain: &mut Chain) {
        let row = self.0.len() as u32;
        let pushed = self.0.try_push(chain.newest_row);
        debug_assert!(pushed.is_ok(), "room was reserved");
        *chain = Chain { newest_row: row, rows: chain.rows + 1 };
    }

    #[inline(always)]
    fn rows(&self, chain: Option<&Chain>) -> Rows<'_> {
        Rows { links: &self.0, chain: chain.copied().unwrap_or_default() }
    }
}

/// The rows of one key, newest first.
#[derive(Clone, Debug)]
pub struct Rows<'a> {
    links: &'a [u32],
    chain: Chain,
}

impl Iterator for Rows<'_> {
    type Item = u32;

    #[inline]
    fn next(&mut self) -> Option<u32> {
        let row = self.chain.newest_row;
        self.chain.rows = self.chain.rows.checked_sub(1)?;
        if self.chain.rows > 0 {
            self.chain.newest_row = self.links[row as usize];
        }
        Some(row)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.chain.rows as usize, Some(self.chain.rows as usize))
    }
}

impl ExactSizeIterator for Rows<'_> {}
impl FusedIterator for Rows<'_> {}

/// A map from integer keys to the numbers of the rows that have them, for up to `u32::MAX` rows.
///
/// ```
/// let mut build = memweir_arena::IntMultiMap::<i64>::new();
/// build.try_push_batch(&[10, 20, 10])?;
///
/// let mut pairs = Vec::new();
/// build.get_batch(&[30, 10], |probe, rows| pairs.extend(rows.map(|row| (probe, row))));
/// assert_eq!(pairs, [(1, 2), (1, 0)]);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug)]
pub struct IntMultiMap<K: IntKey> {
    chains: IntMap<K, Chain>,
    links: Links,
}

impl<K: IntKey> IntMultiMap<K> {
    /// An empty map with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty map with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { chains: IntMap::with_hasher(hasher), links: Links::default() }
    }

    /// The number of rows, which is also the next row's number.
    pub fn row_count(&self) -> usize {
        self.links.0.len()
    }

    /// The number of distinct keys.
    pub fn key_count(&self) -> usize {
        self.chains.len()
    }

    /// The bytes that the map is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.chains.allocated_bytes() + self.links.0.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `rows` are added.
    pub fn bytes_to_add(&self, rows: usize) -> usize {
        self.chains.bytes_to_add(rows).saturating_add(self.links.0.bytes_to_add(rows))
    }

    /// Sizes the map for `rows` more rows with distinct keys. See [`IntMap::try_reserve`].
    pub fn try_reserve(&mut self, rows: usize) -> Result<(), MemoryError> {
        self.links.try_reserve(rows)?;
        self.chains.try_reserve(rows)
    }

    /// Adds one row for each of `keys`. After a refusal, [`row_count`](Self::row_count) tells how
    /// many were added.
    pub fn try_push_batch(&mut self, keys: &[K]) -> Result<(), MemoryError> {
        self.links.try_reserve(keys.len())?;
        self.chains.try_upsert_batch(keys, |_, chain| self.links.push(chain))
    }

    /// The rows that have `key`.
    #[inline]
    pub fn get(&self, key: K) -> Rows<'_> {
        self.links.rows(self.chains.get(key))
    }

    /// Calls `visit` with each position in `keys`, in order, and the rows that have that key.
    pub fn get_batch<'a>(&'a self, keys: &[K], mut visit: impl FnMut(usize, Rows<'a>)) {
        self.chains.get_batch(keys, |probe, chain| visit(probe, self.links.rows(chain)));
    }

    /// Removes every row and keeps the capacity.
    pub fn clear(&mut self) {
        self.chains.clear();
        self.links.0.clear();
    }
}

impl<K: IntKey> Default for IntMultiMap<K> {
    fn default() -> Self {
        Self::new()
    }
}

/// A map from byte keys to the numbers of the rows that have them, for up to `u32::MAX` rows.
///
/// ```
/// let trees = ["oak", "elm", "oak"];
/// let mut build = memweir_arena::BytesMultiMap::new();
/// build.try_push_batch(trees.len(), |row| trees[row].as_bytes())?;
/// assert_eq!(build.get(b"oak").collect::<Vec<_>>(), [2, 0]);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug, Default)]
pub struct BytesMultiMap {
    chains: BytesMap<Chain>,
    links: Links,
}

impl BytesMultiMap {
    /// An empty map with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty map with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { chains: BytesMap::with_hasher(hasher), links: Links::default() }
    }

    /// The number of rows, which is also the next row's number.
    pub fn row_count(&self) -> usize {
        self.links.0.len()
    }

    /// The number of distinct keys.
    pub fn key_count(&self) -> usize {
        self.chains.len()
    }

    /// The bytes that the map is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.chains.allocated_bytes() + self.links.0.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `rows` with keys
    /// of `key_bytes` in all are added.
    pub fn bytes_to_add(&self, rows: usize, key_bytes: usize) -> usize {
        self.chains.bytes_to_add(rows, key_bytes).saturating_add(self.links.0.bytes_to_add(rows))
    }

    /// Sizes the map for `rows` more rows with distinct keys. See [`BytesMap::try_reserve`].
    pub fn try_reserve(&mut self, rows: usize, key_bytes: usize) -> Result<(), MemoryError> {
        self.links.try_reserve(rows)?;
        self.chains.try_reserve(rows, key_bytes)
    }

    /// Adds `rows` rows, with the keys `key_at(0)` onwards. After a refusal,
    /// [`row_count`](Self::row_count) tells how many were added.
    pub fn try_push_batch<'k>(
        &mut self,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Result<(), MemoryError> {
        self.links.try_reserve(rows)?;
        self.chains.try_upsert_batch(rows, key_at, |_, chain| self.links.push(chain))
    }

    /// The rows that have `key`.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Rows<'_> {
        self.links.rows(self.chains.get(key))
    }

    /// Calls `visit` with each position below `probes`, in order, and the rows that have the key
    /// `key_at` gives for it.
    pub fn get_batch<'a, 'k>(
        &'a self,
        probes: usize,
        key_at: impl Fn(usize) -> &'k [u8],
        mut visit: impl FnMut(usize, Rows<'a>),
    ) {
        self.chains.get_batch(probes, key_at, |probe, chain| visit(probe, self.links.rows(chain)));
    }

    /// See [`BytesMap::clear`].
    pub fn clear(&mut self) {
        self.chains.clear();
        self.links.0.clear();
    }
}
