//! The bytes charged for a block, at any alignment.
//!
//! [`Allocator::footprint`] covers ordinary alignments. A block that needs more than a chunk or
//! a mapping guarantees comes from the heap with padding, and is copied when it grows.

use memweir_alloc::Allocator;

const CACHE_LINE_BYTES: usize = 64;
pub(crate) const PAGE_BYTES: usize = 4096;

/// The most that a block of `size` is charged. It is never charged less than `size`.
pub(crate) fn block_bytes(size: usize, align: usize) -> usize {
    let footprint = Allocator::footprint(size);
    match size {
        0 => 0,
        // jemalloc serves these from its large classes, which start at four pages.
        _ if align > PAGE_BYTES => footprint.max(4 * PAGE_BYTES).saturating_add(align),
        ..PAGE_BYTES if align > CACHE_LINE_BYTES => footprint + align,
        _ => footprint,
    }
}

/// The most that is charged on top of a block of `old_size` while it grows to `new_size`.
pub(crate) fn growth_bytes(old_size: usize, new_size: usize, align: usize) -> usize {
    if new_size < PAGE_BYTES || align > PAGE_BYTES {
        block_bytes(new_size, align)
    } else {
        Allocator::growth_footprint(old_size, new_size)
    }
}
