//! A map from integer keys to many rows each.
//!
//! Rows are numbered from 0 in the order that they are added, and the caller keeps their data.

use std::iter::FusedIterator;

use bytemuck::{Pod, Zeroable};
use memweir_tracker::MemoryError;

use super::{IntKey, IntMap, RowChains};
use crate::KeyHasher;

/// The value of a key. `link` has no meaning while `rows` is 0.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Head {
    link: u32,
    rows: u32,
}

/// The rows of one key, newest first.
#[derive(Clone, Debug)]
pub struct Rows<'a> {
    chains: &'a RowChains,
    head: Head,
}

impl Iterator for Rows<'_> {
    type Item = u32;

    #[inline]
    fn next(&mut self) -> Option<u32> {
        let rows = self.head.rows.checked_sub(1)?;
        let (row, link) = self.chains.follow(self.head.link);
        self.head = Head { link, rows };
        Some(row)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.head.rows as usize, Some(self.head.rows as usize))
    }
}

impl ExactSizeIterator for Rows<'_> {}
impl FusedIterator for Rows<'_> {}

/// A map from integer keys to the numbers of the rows that have them, for up to
/// [`RowChains::MAX_ROWS`] rows.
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
    heads: IntMap<K, Head>,
    chains: RowChains,
    row_count: usize,
}

impl<K: IntKey> IntMultiMap<K> {
    /// An empty map with the process's hasher. It allocates nothing.
    pub fn new() -> Self {
        Self::with_hasher(KeyHasher::default())
    }

    /// An empty map with the given hasher. It allocates nothing.
    pub fn with_hasher(hasher: KeyHasher) -> Self {
        Self { heads: IntMap::with_hasher(hasher), chains: RowChains::default(), row_count: 0 }
    }

    /// The number of rows, which is also the next row's number.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The number of distinct keys.
    pub fn key_count(&self) -> usize {
        self.heads.len()
    }

    /// The bytes that the map is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.heads.allocated_bytes() + self.chains.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `rows` are added.
    pub fn bytes_to_add(&self, rows: usize) -> usize {
        self.heads.bytes_to_add(rows).saturating_add(self.chains.bytes_to_add(rows))
    }

    /// Sizes the map for `rows` more rows with distinct keys. See [`IntMap::try_reserve`].
    pub fn try_reserve(&mut self, rows: usize) -> Result<(), MemoryError> {
        self.try_reserve_chains(rows)?;
        self.heads.try_reserve(rows)
    }

    fn try_reserve_chains(&mut self, rows: usize) -> Result<(), MemoryError> {
        if rows > RowChains::MAX_ROWS - self.row_count {
            return Err(MemoryError::CapacityOverflow);
        }
        self.chains.try_reserve(rows)
    }

    /// Adds one row for each of `keys`. After a refusal, [`row_count`](Self::row_count) tells how
    /// many were added.
    pub fn try_push_batch(&mut self, keys: &[K]) -> Result<(), MemoryError> {
        self.try_reserve_chains(keys.len())?;
        self.heads.try_upsert_batch(keys, |_, head| {
            let row = self.row_count as u32;
            head.link = match head.rows {
                0 => row,
                _ => self.chains.try_prepend(row, head.link).expect("the node was reserved"),
            };
            head.rows += 1;
            self.row_count += 1;
        })
    }

    /// The rows that have `key`.
    #[inline]
    pub fn get(&self, key: K) -> Rows<'_> {
        self.rows(self.heads.get(key))
    }

    #[inline(always)]
    fn rows(&self, head: Option<&Head>) -> Rows<'_> {
        Rows { chains: &self.chains, head: head.copied().unwrap_or_default() }
    }

    /// Calls `visit` with each position in `keys`, in order, and the rows that have that key.
    pub fn get_batch<'a>(&'a self, keys: &[K], mut visit: impl FnMut(usize, Rows<'a>)) {
        self.heads.get_batch(keys, |probe, head| visit(probe, self.rows(head)));
    }

    /// Removes every row and keeps the capacity.
    pub fn clear(&mut self) {
        self.heads.clear();
        self.chains.clear();
        self.row_count = 0;
    }
}

impl<K: IntKey> Default for IntMultiMap<K> {
    fn default() -> Self {
        Self::new()
    }
}
