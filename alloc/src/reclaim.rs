//! Gives the allocator's idle memory back when the tracker asks: the first reclaim step.

use std::sync::Arc;

use memweir_tracker::{HeapControl, Size};

use crate::chunk_cache::ChunkAllocator;
use crate::{heap, thread_cache, untouched};

struct ProcessHeap {
    chunk_cache: Size,
}

impl HeapControl for ProcessHeap {
    fn set_process_limit(&self, limit_bytes: usize) {
        ChunkAllocator::global().set_capacity(self.chunk_cache.of(limit_bytes));
        #[cfg(feature = "jemalloc")]
        heap::tcache_budget::set_process_limit(limit_bytes);
        #[cfg(all(any(feature = "jemalloc", feature = "mimalloc"), target_os = "linux"))]
        heap::huge_pages::set_process_limit(limit_bytes);
    }

    fn cached_bytes(&self) -> usize {
        ChunkAllocator::global().cached_bytes()
    }

    fn peak_cached_bytes(&self) -> usize {
        ChunkAllocator::global().peak_cached_bytes()
    }

    fn unused_bytes(&self) -> Option<usize> {
        heap::in_use().filter_map(|heap| (heap.unused_bytes)()).reduce(usize::saturating_add)
    }

    fn untouched_bytes(&self) -> Option<usize> {
        untouched::bytes()
    }

    fn release_all(&self) {
        thread_cache::take_back_all();
        #[cfg(feature = "jemalloc")]
        crate::slab::sweep_partial_lists();
        ChunkAllocator::global().release_all();
        heap::in_use().for_each(|heap| (heap.purge)());
    }

    fn decay(&self) {
        thread_cache::take_back_from_ended_threads();
        #[cfg(feature = "jemalloc")]
        crate::slab::sweep_partial_lists();
        ChunkAllocator::global().decay();
        heap::in_use().for_each(|heap| (heap.decay)());
    }
}

/// The chunk cache and the global allocator's heap, for a manager that watches the process.
///
/// `chunk_cache` caps the cache. A percentage is of the process limit.
pub fn heap_control(chunk_cache: Size) -> Arc<dyn HeapControl> {
    Arc::new(ProcessHeap { chunk_cache })
}
