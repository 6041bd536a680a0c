//! mimalloc as a [`Heap`].

use std::alloc::{GlobalAlloc, Layout};

use libmimalloc_sys as ffi;

use super::Heap;

/// The mimalloc that memweir bundles, with no tracking of its own.
///
/// ```
/// use memweir_alloc::{Mimalloc, TrackingAllocator};
///
/// #[global_allocator]
/// static ALLOC: TrackingAllocator<Mimalloc> = TrackingAllocator::with_heap(Mimalloc);
/// # fn main() {}
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Mimalloc;

// SAFETY: each call goes to the matching mimalloc function, with the layout's alignment.
unsafe impl GlobalAlloc for Mimalloc {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the alignment is a power of two.
        unsafe { ffi::mi_malloc_aligned(layout.size(), layout.align()).cast() }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the alignment is a power of two.
        unsafe { ffi::mi_zalloc_aligned(layout.size(), layout.align()).cast() }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from mimalloc.
        unsafe { ffi::mi_free(block.cast()) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        if new_size >= layout.size() {
            // SAFETY: the block came from mimalloc, with this alignment.
            return unsafe {
                ffi::mi_realloc_aligned(block.cast(), new_size, layout.align()).cast()
            };
        }
        // mimalloc keeps the whole of a block that shrinks by under a half, which nobody would be charged for.
        // SAFETY: both blocks are live and distinct, and have at least `new_size` bytes.
        unsafe {
            let smaller = ffi::mi_malloc_aligned(new_size, layout.align()).cast::<u8>();
            if !smaller.is_null() {
                smaller.copy_from_nonoverlapping(block, new_size);
                ffi::mi_free(block.cast());
            }
            smaller
        }
    }
}

/// Frees the calling thread's empty pages, and returns unused pages to the kernel: all of them, or
/// those whose delay has passed.
fn collect(all: bool) {
    // SAFETY: neither has preconditions. `mi_collect` does nothing on a thread that is not set up.
    unsafe {
        ffi::mi_thread_init();
        ffi::mi_collect(all);
    }
}

impl Heap for Mimalloc {
    #[inline]
    fn block_bytes(&self, layout: Layout) -> usize {
        // SAFETY: it only computes.
        unsafe { ffi::mi_good_size(layout.pad_to_align().size()) }
    }

    fn purge() {
        collect(true);
    }

    fn decay() {
        collect(false);
    }
}
