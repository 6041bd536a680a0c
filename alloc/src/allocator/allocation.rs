//! [`Allocation`]: owns one block from any of the three routes.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions};
use memweir_tracker::MemoryError;
use memweir_tracker::hook::{self, Owner};

use super::chunks::ChunkAllocator;
use super::{Allocator, Route, admit, thread_chunks};
use crate::poison::unpoison;

/// A block of raw bytes. Dropping it frees them and credits their owner, on any thread.
#[derive(Debug)]
pub struct Allocation {
    start: NonNull<u8>,
    size: usize,
    align: usize,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    Empty,
    /// The global allocator does the counting.
    Heap,
    Chunk(Owner),
    Mapping(MmapRaw, Owner),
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
        Self { start, size: 0, align, backing: Backing::Empty }
    }

    #[inline(always)]
    pub(super) fn new(layout: Layout, zeroed: bool) -> Result<Self, MemoryError> {
        let align = layout.align();
        if layout.size() == 0 {
            return Ok(Self::empty(align));
        }
        let (route, size) = Route::of(layout.size(), align);
        admit(size)?;
        if route == Route::Chunk
            && !zeroed
            && let Some((start, owner)) = thread_chunks::take(size)
        {
            return Ok(Self { start, size, align, backing: Backing::Chunk(owner) });
        }
        Self::from_route(route, size, layout, zeroed)
    }

    #[inline(never)]
    fn from_route(
        route: Route,
        size: usize,
        layout: Layout,
        zeroed: bool,
    ) -> Result<Self, MemoryError> {
        let refused = || MemoryError::OutOfMemory { bytes: size };
        let (start, backing) = match route {
            Route::Heap => {
                // SAFETY: the layout is not empty.
                let start = unsafe {
                    if zeroed { alloc::alloc_zeroed(layout) } else { alloc::alloc(layout) }
                };
                (NonNull::new(start).ok_or_else(refused)?, Backing::Heap)
            }
            Route::Chunk => {
                let chunk = ChunkAllocator::global().take(size, zeroed).ok_or_else(refused)?;
                (chunk.0, Backing::Chunk(hook::charge(size)))
            }
            Route::Mapping => {
                let mapping = map(size).ok_or_else(refused)?;
                let start = NonNull::new(mapping.as_mut_ptr()).ok_or_else(refused)?;
                (start, Backing::Mapping(mapping, hook::charge(size)))
            }
        };
        Ok(Self { start, size, align: layout.align(), backing })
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
        if let Backing::Mapping(mapping, owner) = &mut self.backing {
            let size = Allocator::footprint(new_size);
            admit(hook::growth_bytes(*owner, self.size, size))?;
            // SAFETY: the mapping is anonymous, so it has no file to outgrow. Nothing refers to
            // its bytes across this call, and its old addresses must not stay poisoned.
            unsafe {
                unpoison(self.start.as_ptr(), self.size);
                mapping.remap(size, RemapOptions::new().may_move(true))
            }
            .map_err(|_| MemoryError::OutOfMemory { bytes: size })?;
            *owner = hook::recharge(*owner, self.size, size);
            // SAFETY: a mapping that succeeded is not at address zero.
            (self.start, self.size) =
                (unsafe { NonNull::new_unchecked(mapping.as_mut_ptr()) }, size);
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

#[cold]
fn map(size: usize) -> Option<MmapRaw> {
    let mapping = MmapRaw::from(MmapOptions::new().len(size).map_anon().ok()?);
    // Only a hint, which a kernel without huge pages refuses. It covers the whole mapping, because
    // `mremap` cannot move one that is split.
    let _ = mapping.advise(Advice::HugePage);
    Some(mapping)
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: our own bytes, which their user may have left poisoned.
        unsafe { unpoison(self.start.as_ptr(), self.size) };
        match self.backing {
            Backing::Empty => {}
            // SAFETY: the global allocator gave this block for exactly this layout.
            Backing::Heap => unsafe {
                alloc::dealloc(
                    self.start.as_ptr(),
                    Layout::from_size_align_unchecked(self.size, self.align),
                );
            },
            // SAFETY: the chunk allocator gave this chunk for this size.
            Backing::Chunk(owner) => unsafe {
                thread_chunks::give_back(self.start, self.size, owner)
            },
            Backing::Mapping(_, owner) => {
                // Unmapping takes a while, and nobody may be given the room until it is done.
                self.backing = Backing::Empty;
                hook::credit(owner, self.size);
            }
        }
    }
}
