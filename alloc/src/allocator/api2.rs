//! [`Allocator`] for collections that keep only a pointer and a layout.
//!
//! An [`Allocation`] remembers its chunk's owner. Here an owner map does.

use std::alloc::{self, Layout};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use allocator_api2::alloc::AllocError;

use super::{Allocation, Allocator, Route, admit, mapping};
use crate::chunk_cache::{Chunk, ChunkAllocator};
use crate::owner_map::OwnerMap;

static CHUNK_OWNERS: OwnerMap = OwnerMap::new();

fn route(layout: Layout) -> (Route, usize) {
    Route::of(layout.size(), layout.align())
}

/// Reports only the size asked for. A caller may free with any size up to the one reported, and a
/// larger one could lead to another route.
fn allocate(layout: Layout, zeroed: bool) -> Result<NonNull<[u8]>, AllocError> {
    let start = match route(layout) {
        (Route::Chunk, size) if layout.size() > 0 => {
            admit(size).map_err(|_| AllocError)?;
            let chunk = ChunkAllocator::global().take(size, zeroed).ok_or(AllocError)?;
            CHUNK_OWNERS.charge(chunk.0.as_ptr(), size, size);
            chunk.0
        }
        _ => ManuallyDrop::new(Allocation::new(layout, zeroed).map_err(|_| AllocError)?).as_ptr(),
    };
    Ok(NonNull::slice_from_raw_parts(start, layout.size()))
}

// SAFETY: a block stays valid until it is deallocated, through any copy of the allocator, and its
// layout always leads back to the route that it came from.
unsafe impl allocator_api2::alloc::Allocator for Allocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        allocate(layout, false)
    }

    fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        allocate(layout, true)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        match route(layout) {
            _ if layout.size() == 0 => {}
            // SAFETY: the global allocator gave this block for this layout.
            (Route::Heap, _) => unsafe { alloc::dealloc(start.as_ptr(), layout) },
            (Route::Chunk, size) => {
                CHUNK_OWNERS.credit(start.as_ptr(), size, size);
                // SAFETY: the chunk allocator gave this chunk for this size.
                unsafe { ChunkAllocator::global().give_back(Chunk(start), size) };
            }
            // SAFETY: the caller gives up the block, which is a mapping.
            (Route::Mapping, _) => unsafe { mapping::free(start) },
        }
    }

    unsafe fn grow(
        &self,
        start: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        let (from, to) = (route(old), route(new));
        if old.size() > 0 && from == to && from.0 != Route::Heap {
            return Ok(NonNull::slice_from_raw_parts(start, new.size()));
        }
        if from.0 == Route::Mapping && to.0 == Route::Mapping {
            // SAFETY: the caller owns the block, and uses only the new pointer after a success.
            let start = unsafe { mapping::grow(start, to.1) }.map_err(|_| AllocError)?;
            return Ok(NonNull::slice_from_raw_parts(start, new.size()));
        }
        let grown = allocate(new, false)?;
        // SAFETY: two distinct live blocks, and the caller promises that the new is no smaller.
        unsafe {
            grown.cast::<u8>().copy_from_nonoverlapping(start, old.size());
            self.deallocate(start, old);
        }
        Ok(grown)
    }
}
