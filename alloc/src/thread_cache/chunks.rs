//! One spare chunk of each small size for each thread.
//!
//! For a chunk of a few pages, the atomics of a per-core list would cost more than the heap does.

use std::cell::Cell;
use std::ptr::NonNull;

use memweir_tracker::hook::{self, Owner, ThreadCounters};

use super::Entered;
use crate::chunk_cache::{Chunk, ChunkAllocator, LEAST_CHUNK_BYTES};
use crate::poison::{poison, unpoison};

/// 4 KiB to 32 KiB.
const SIZES: usize = 4;

#[derive(Default)]
pub(super) struct Spares([Cell<Option<NonNull<u8>>>; SIZES]);

impl Spares {
    /// Puts `chunk` in the slot for `size`, and returns what was there. With no such slot, it returns
    /// `chunk` itself.
    #[inline(always)]
    fn swap(&self, size: usize, chunk: Option<NonNull<u8>>) -> Option<NonNull<u8>> {
        let slot = (size / LEAST_CHUNK_BYTES).trailing_zeros() as usize;
        self.0.get(slot).map_or(chunk, |spare| spare.replace(chunk))
    }

    /// It calls the hook, so the calling thread must not have entered its own cache.
    pub(super) fn empty(&self, counters: ThreadCounters) {
        for size in (0..SIZES).map(|slot| LEAST_CHUNK_BYTES << slot) {
            if let Some(start) = self.swap(size, None) {
                counters.remove_cached(size);
                // SAFETY: the slot for this size held it.
                unsafe { crate::chunk_cache::to_heap(Chunk(start), size) };
            }
        }
    }
}

/// The thread's spare chunk of this size, charged to its scope.
#[inline(always)]
pub(crate) fn take(size: usize) -> Option<(NonNull<u8>, Owner)> {
    let cache = Entered::try_new()?;
    let (counters, start) = (cache.counters(), cache.chunks.swap(size, None)?);
    drop(cache);
    // SAFETY: the chunk is ours now, and this long.
    unsafe { unpoison(start.as_ptr(), size) };
    Some((start, counters.charge_cached(size)))
}

/// Credits `owner`, and keeps the chunk for this thread or else for its core.
///
/// # Safety
///
/// The chunk allocator gave `start` for `size`, and the caller gives it up.
#[inline(always)]
pub(crate) unsafe fn give_back(start: NonNull<u8>, size: usize, owner: Owner) {
    let has_slot = size < LEAST_CHUNK_BYTES << SIZES && ChunkAllocator::global().is_on();
    let Some(cache) =
        has_slot.then(|| Entered::try_new().or_else(Entered::try_reopening)).flatten()
    else {
        // SAFETY: as for this function.
        unsafe { give_to_core(start, size) };
        return hook::credit(owner, size);
    };
    // SAFETY: the chunk is ours, and whoever gets it next unpoisons it.
    unsafe { poison(start.as_ptr(), size) };
    cache.counters().credit_to_cache(owner, size);
    if let Some(older) = cache.chunks.swap(size, Some(start)) {
        cache.counters().remove_cached(size);
        drop(cache);
        // SAFETY: the slot for this size held it.
        unsafe { give_to_core(older, size) };
    }
}

#[inline(never)]
unsafe fn give_to_core(start: NonNull<u8>, size: usize) {
    // SAFETY: each caller's chunk came from the chunk allocator, for this size.
    unsafe { ChunkAllocator::global().give_back(Chunk(start), size) }
}
