//! The heap under the hook, and how its idle memory is given back.

#[cfg(feature = "jemalloc")]
mod jemalloc;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(feature = "jemalloc")]
pub use jemalloc::Jemalloc;
use memweir_tracker::{HeapControl, Size};

use crate::allocator::ChunkAllocator;

/// jemalloc, or the system allocator when the `jemalloc` feature is off.
#[cfg(feature = "jemalloc")]
pub type DefaultHeap = Jemalloc;
/// jemalloc, or the system allocator when the `jemalloc` feature is off.
#[cfg(not(feature = "jemalloc"))]
pub type DefaultHeap = System;

/// An allocator that [`TrackingAllocator`](crate::TrackingAllocator) can sit on.
///
/// Every method has a default, so `impl Heap for MyAllocator {}` is enough to be tracked. Without
/// `purge`, the heap's unused pages count against the process limit until it drops them itself.
pub trait Heap: GlobalAlloc + 'static {
    /// The real size of a block of this layout, which is what gets charged. It must not allocate
    /// or panic, and must give the same answer every time.
    fn block_bytes(&self, layout: Layout) -> usize {
        layout.size()
    }

    /// Returns all unused pages to the kernel.
    fn purge() {}

    /// Returns the pages that have been unused for a while. Called about once a second.
    fn decay() {}

    /// Bytes of pages that `purge` would return, if the heap can tell. Only snapshots ask.
    fn unused_bytes() -> Option<usize> {
        None
    }
}

impl Heap for System {
    /// glibc's rule: an 8-byte header, in steps of 16 from 32.
    #[inline]
    fn block_bytes(&self, layout: Layout) -> usize {
        (layout.size() + 8).next_multiple_of(16).max(32)
    }

    #[cfg(target_env = "gnu")]
    fn purge() {
        // SAFETY: it has no preconditions.
        unsafe { libc::malloc_trim(0) };
    }
}

struct Upkeep {
    purge: fn(),
    decay: fn(),
    unused_bytes: fn() -> Option<usize>,
}

const fn upkeep_of<H: Heap>() -> &'static Upkeep {
    const { &Upkeep { purge: H::purge, decay: H::decay, unused_bytes: H::unused_bytes } }
}

/// The heap of the first hook to allocate, which is the global allocator's.
static INSTALLED: AtomicPtr<Upkeep> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) fn announce<H: Heap>() {
    let upkeep = std::ptr::from_ref(upkeep_of::<H>()).cast_mut();
    let _ = INSTALLED.compare_exchange(std::ptr::null_mut(), upkeep, Relaxed, Relaxed);
}

fn installed() -> &'static Upkeep {
    // SAFETY: null, or a constant that `announce` stored.
    unsafe { INSTALLED.load(Relaxed).as_ref() }.unwrap_or(upkeep_of::<System>())
}

struct ProcessHeap {
    chunk_cache: Size,
}

impl HeapControl for ProcessHeap {
    fn set_process_limit(&self, limit_bytes: usize) {
        ChunkAllocator::global().set_capacity(self.chunk_cache.of(limit_bytes));
    }

    fn cached_bytes(&self) -> usize {
        ChunkAllocator::global().cached_bytes()
    }

    fn peak_cached_bytes(&self) -> usize {
        ChunkAllocator::global().peak_cached_bytes()
    }

    fn unused_bytes(&self) -> Option<usize> {
        (installed().unused_bytes)()
    }

    fn release_all(&self) {
        crate::hook::empty_thread_caches();
        #[cfg(feature = "jemalloc")]
        crate::hook::sweep_shelves();
        ChunkAllocator::global().release_all();
        (installed().purge)();
    }

    fn decay(&self) {
        #[cfg(feature = "jemalloc")]
        crate::hook::sweep_shelves();
        ChunkAllocator::global().decay();
        (installed().decay)();
    }
}

/// The chunk cache and the global allocator's heap, for a manager that watches the process.
///
/// `chunk_cache` caps the cache. A percentage is of the process limit.
pub fn heap_control(chunk_cache: Size) -> Arc<dyn HeapControl> {
    Arc::new(ProcessHeap { chunk_cache })
}
