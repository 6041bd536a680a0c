//! Linked lists of the rows that share a key.

use memweir_alloc::{Allocator, prefetch};
use memweir_tracker::MemoryError;

use crate::{PodArray, growth};

/// Set in a link that is the index of a node.
const NODE: u32 = 1 << 31;

/// The duplicate chains of a multimap, whose hash table stores one *link* for each key.
///
/// A row is any number below [`MAX_ROWS`](Self::MAX_ROWS), and is also the link to a chain of just
/// that row. So a unique key takes no memory here, and no second cache miss. Each further row takes
/// a node of 8 bytes.
///
/// ```
/// use memweir_arena::RowChains;
///
/// let mut chains = RowChains::default();
/// let head = chains.try_prepend(9, 4)?;
/// assert_eq!(chains.follow(head), (9, 4));
/// assert_eq!(chains.follow(4), (4, RowChains::END));
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Debug, Default)]
pub struct RowChains {
    /// A row, and the link to the rest of its chain.
    nodes: PodArray<[u32; 2]>,
}

impl RowChains {
    /// The link that ends a chain.
    pub const END: u32 = u32::MAX;
    /// The bound on a row's number, and on the number of nodes.
    pub const MAX_ROWS: usize = NODE as usize - 1;

    /// The most that new chains take once they have reserved for `rows` in one call.
    pub fn bytes_for(rows: usize) -> usize {
        growth::array_bytes(rows, size_of::<[u32; 2]>()).map_or(usize::MAX, Allocator::footprint)
    }

    /// The bytes that the nodes are charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.nodes.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `rows` are prepended.
    pub fn bytes_to_add(&self, rows: usize) -> usize {
        self.nodes.bytes_to_add(rows)
    }

    /// Makes room to prepend `rows` more rows.
    pub fn try_reserve(&mut self, rows: usize) -> Result<(), MemoryError> {
        self.nodes.try_reserve(rows)
    }

    /// Returns the link to a chain of `row`, followed by the chain at `head`.
    #[inline]
    pub fn try_prepend(&mut self, row: u32, head: u32) -> Result<u32, MemoryError> {
        let node = self.nodes.len();
        if node.max(row as usize) >= Self::MAX_ROWS {
            return Err(MemoryError::CapacityOverflow);
        }
        self.nodes.try_push([row, head])?;
        Ok(NODE | node as u32)
    }

    /// The first row of the chain at `link`, and the link to the rest.
    ///
    /// # Panics
    /// If `link` is [`END`](Self::END).
    #[inline(always)]
    pub fn follow(&self, link: u32) -> (u32, u32) {
        if link < NODE { (link, Self::END) } else { self.nodes[(link - NODE) as usize].into() }
    }

    /// Prefetches the node at `link`. If the link has no node, calls `prefetch_row` with its row.
    #[inline(always)]
    pub fn prefetch(&self, link: u32, prefetch_row: impl FnOnce(u32)) {
        match link.checked_sub(NODE) {
            Some(node) => prefetch(self.nodes.as_ptr().wrapping_add(node as usize).cast()),
            None => prefetch_row(link),
        }
    }

    /// Removes every node and keeps the capacity.
    pub fn clear(&mut self) {
        self.nodes.clear();
    }
}
