//! [`Allocator`]: the one fallible way to get memory, and the three routes that serve it.

mod allocation;
mod api2;
mod mapping;

use std::alloc::Layout;

pub use allocation::Allocation;
use memweir_tracker::MemoryError;

use crate::chunk_cache::{HUGE_PAGE_BYTES, LEAST_CHUNK_BYTES, MOST_CHUNK_BYTES, PAGE_ALIGN};

/// Where a request is served from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    Heap,
    Chunk,
    Mapping,
}

impl Route {
    /// The route, and the size of the block that it gives.
    #[inline]
    const fn of(size: usize, align: usize) -> (Self, usize) {
        if align > PAGE_ALIGN || (size < LEAST_CHUNK_BYTES && align < PAGE_ALIGN) {
            (Self::Heap, size)
        } else if size < LEAST_CHUNK_BYTES {
            (Self::Chunk, LEAST_CHUNK_BYTES)
        } else if size < MOST_CHUNK_BYTES {
            (Self::Chunk, size.next_power_of_two())
        } else {
            (Self::Mapping, size.saturating_add(HUGE_PAGE_BYTES - 1) & !(HUGE_PAGE_BYTES - 1))
        }
    }
}

/// Allocates for the calling thread's scope, within its limits.
///
/// Each call is a safe point: it checks the limits first, never waits, and leaves everything
/// unchanged when it fails. A request that a reservation covers is not refused.
///
/// | Request | Served by |
/// |---|---|
/// | under 4 KiB | the global allocator |
/// | to under 64 MiB | the [`ChunkAllocator`](crate::ChunkAllocator), rounded up to a power of two |
/// | from 64 MiB | a mapping of transparent huge pages, which grows without a copy |
///
/// Chunks and mappings are charged even when the tracking allocator is not installed.
///
/// It is also an `allocator_api2` allocator, so `hashbrown` and others can run on it.
///
/// ```
/// use std::alloc::Layout;
/// use memweir_alloc::Allocator;
/// use memweir_tracker::{MemoryManager, TaskKind};
///
/// let manager = MemoryManager::with_budget(1 << 20)?;
/// let query = manager.task(TaskKind::Query, "q").start()?;
/// let _entered = query.enter();
///
/// let block = Allocator.allocate(Layout::array::<u8>(600_000)?)?;
/// assert_eq!((block.size(), query.used_bytes()), (1 << 20, 1 << 20));
/// assert!(Allocator.allocate(Layout::array::<u8>(4096)?).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocator;

impl Allocator {
    /// Allocates uninitialised bytes.
    #[inline]
    pub fn allocate(self, layout: Layout) -> Result<Allocation, MemoryError> {
        Allocation::new(layout, false)
    }

    /// Allocates bytes that are all zero, up to [`Allocation::size`].
    pub fn allocate_zeroed(self, layout: Layout) -> Result<Allocation, MemoryError> {
        Allocation::new(layout, true)
    }

    /// The most that a request of `size` bytes is charged. Under 4 KiB it assumes an alignment of
    /// at most 64.
    pub const fn footprint(size: usize) -> usize {
        match Route::of(size, 1) {
            (_, 0) => 0,
            // The owner's tag, then a heap's classes, which are at most a quarter apart.
            (Route::Heap, _) => (size + 4).next_multiple_of(64) / 4 * 5,
            (_, bytes) => bytes,
        }
    }

    /// The most that is charged on top of a block of `old_size` while it grows to `new_size`.
    pub const fn growth_footprint(old_size: usize, new_size: usize) -> usize {
        if new_size <= old_size {
            0
        } else if old_size > MOST_CHUNK_BYTES {
            // A block of exactly 64 MiB may be a chunk, which has to be copied.
            Self::footprint(new_size) - Self::footprint(old_size)
        } else {
            Self::footprint(new_size)
        }
    }
}

/// The check that comes before every route.
#[inline(always)]
fn admit(bytes: usize) -> Result<(), MemoryError> {
    #[cfg(feature = "fault-injection")]
    if crate::faults::fails_now() {
        return Err(MemoryError::OutOfMemory { bytes });
    }
    memweir_tracker::admit(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_change_at_4_kib_and_64_mib() {
        assert_eq!(Route::of(4095, 8), (Route::Heap, 4095));
        assert_eq!(Route::of(4096, 8), (Route::Chunk, 4096));
        assert_eq!(Route::of(4097, 8), (Route::Chunk, 8192));
        assert_eq!(Route::of((64 << 20) - 1, 8), (Route::Chunk, 64 << 20));
        assert_eq!(Route::of(64 << 20, 8), (Route::Mapping, 64 << 20));
        assert_eq!(Route::of((64 << 20) + 1, 8), (Route::Mapping, 66 << 20));
        assert_eq!(Route::of(1, 4096), (Route::Chunk, 4096));
        assert_eq!(Route::of(1 << 20, 8192), (Route::Heap, 1 << 20));
        assert!(Allocator::footprint(usize::MAX) > isize::MAX as usize);
    }
}
