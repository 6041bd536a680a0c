//! [`Allocator`] for collections that keep only a pointer and a layout.
//!
//! What an [`Allocation`] would remember is kept aside: a chunk's owner in an owner map, and the
//! few mappings in a table.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr::NonNull;

use allocator_api2::alloc::AllocError;
use memweir_tracker::Lock;
use memweir_tracker::untracked;

use super::chunks::{Chunk, ChunkAllocator};
use super::{Allocation, Allocator, Route, admit};
use crate::owner_map::OwnerMap;

static CHUNK_OWNERS: OwnerMap = OwnerMap::new();
static MAPPINGS: Lock<BTreeMap<usize, Allocation>> = Lock::new(BTreeMap::new());

fn route(layout: Layout) -> (Route, usize) {
    Route::of(layout.size(), layout.align())
}

fn keep(mapping: Allocation) -> NonNull<u8> {
    let start = mapping.as_ptr();
    untracked(|| MAPPINGS.lock().insert(start.addr().get(), mapping));
    start
}

fn reclaim(start: NonNull<u8>) -> Option<Allocation> {
    untracked(|| MAPPINGS.lock().remove(&start.addr().get()))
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
        (Route::Mapping, _) => keep(Allocation::new(layout, zeroed).map_err(|_| AllocError)?),
        _ => std::mem::ManuallyDrop::new(Allocation::new(layout, zeroed).map_err(|_| AllocError)?)
            .as_ptr(),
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
            (Route::Mapping, _) => drop(reclaim(start)),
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
            let mut mapping = reclaim(start).ok_or(AllocError)?;
            let grown = mapping.grow(new.size(), old.size());
            let start = keep(mapping);
            return grown
                .map(|()| NonNull::slice_from_raw_parts(start, new.size()))
                .map_err(|_| AllocError);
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
