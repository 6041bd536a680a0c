//! [`Allocation`]: owns one block from any of the three routes.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use memweir_tracker::MemoryError;
use memweir_tracker::hook::{self, Owner};

use super::{Allocator, Route, admit, mapping};
use crate::chunk_cache::ChunkAllocator;
use crate::poison::unpoison;
use crate::thread_cache::chunks;

/// A block of raw bytes. Dropping it frees them and credits their owner, on any thread.
#[derive(Debug)]
pub struct Allocation {
    start: NonNull<u8>,
    size: usize,
    align: usize,
    /// `Heap` for a size of zero, which has no memory.
    route: Route,
    /// Only for a chunk. The other routes keep their blocks' owners themselves.
    owner: Owner,
}

// SAFETY: it owns its bytes alone, and gives no access to them without `unsafe`.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// No memory, and a dangling pointer. `align` is rounded up to a power of two.
    pub const fn empty(align: usize) -> Self {
        let align = match align.checked_next_power_of_two() {
            Some(align) => align,
            None => 1 << (usize::BITS - 1),
        };
        // SAFETY: a power of two is not zero.
        let start = unsafe { NonNull::new_unchecked(std::ptr::without_provenance_mut(align)) };
        Self { start, size: 0, align, route: Route::Heap, owner: Owner(0) }
    }

    #[inline(always)]
    pub(super) fn new(layout: Layout, zeroed: bool) -> Result<Self, MemoryError> {
        let align = layout.align();
        if layout.size() == 0 {
            return Ok(Self::empty(align));
        }
        let (route, size) = Route::of(layout.size(), align);
        admit(size)?;
        let spare = if route == Route::Chunk && !zeroed { chunks::take(size) } else { None };
        match spare.or_else(|| obtain(route, size, layout, zeroed)) {
            Some((start, owner)) => Ok(Self { start, size, align, route, owner }),
            None => Err(MemoryError::OutOfMemory { bytes: size }),
        }
    }

    /// The first byte. It stays valid until the block grows or is dropped.
    #[inline]
    pub const fn as_ptr(&self) -> NonNull<u8> {
        self.start
    }

    /// How many bytes may be used, which is at least as many as were asked for.
    #[inline]
    pub const fn size(&self) -> usize {
        self.size
    }

    /// The alignment that was asked for.
    #[inline]
    pub const fn align(&self) -> usize {
        self.align
    }

    /// Grows to at least `new_size`, keeps the first `keep_bytes`, and moves the block to the
    /// calling thread's scope. On failure nothing changes.
    pub fn grow(&mut self, new_size: usize, keep_bytes: usize) -> Result<(), MemoryError> {
        if new_size <= self.size {
            return Ok(());
        }
        let layout = Layout::from_size_align(new_size, self.align)
            .map_err(|_| MemoryError::CapacityOverflow)?;
        if self.route == Route::Mapping {
            let size = Allocator::footprint(new_size);
            // SAFETY: it owns the mapping, and `as_ptr` says that growth ends the old pointer's use.
            self.start = unsafe { mapping::grow(self.start, size) }?;
            self.size = size;
            return Ok(());
        }
        let grown = Self::new(layout, false)?;
        // SAFETY: two distinct blocks that we own, each at least as long as the copy.
        unsafe {
            unpoison(self.start.as_ptr(), self.size);
            grown.start.copy_from_nonoverlapping(self.start, keep_bytes.min(self.size));
        }
        *self = grown;
        Ok(())
    }
}

/// The result fits in two registers. A larger one would put the inlined path through memory too.
#[inline(never)]
fn obtain(route: Route, size: usize, layout: Layout, zeroed: bool) -> Option<(NonNull<u8>, Owner)> {
    match route {
        Route::Heap => {
            // SAFETY: the layout is not empty.
            let start =
                unsafe { if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) } };
            Some((NonNull::new(start)?, Owner(0)))
        }
        Route::Chunk => Some((ChunkAllocator::global().take(size, zeroed)?.0, hook::charge(size))),
        Route::Mapping => Some((mapping::allocate(size)?, Owner(0))),
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        let Self { start, size, align, route, owner } = *self;
        // SAFETY: this route gave the block for exactly this size and alignment. Its user may have
        // left it poisoned.
        unsafe {
            unpoison(start.as_ptr(), size);
            match route {
                Route::Chunk => chunks::give_back(start, size, owner),
                Route::Heap if size == 0 => {}
                Route::Heap => {
                    alloc::dealloc(start.as_ptr(), Layout::from_size_align_unchecked(size, align))
                }
                Route::Mapping => mapping::free(start),
            }
        }
    }
}
