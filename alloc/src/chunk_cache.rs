//! Free chunks, kept per core so that their pages stay mapped and warm.
//!
//! A chunk in a list has no owner and counts as cached. It comes from the global allocator
//! uncounted: the caller that takes it charges it.

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_queue::ArrayQueue;
use memweir_tracker::{hook, untracked};

use crate::os::{advise_huge_pages, current_core};
use crate::poison::{poison, unpoison};

pub(crate) const LEAST_CHUNK_BYTES: usize = 4 << 10;
pub(crate) const MOST_CHUNK_BYTES: usize = 64 << 20;
pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The most that a chunk or a mapping is sure to be aligned to.
pub(crate) const PAGE_ALIGN: usize = 4 << 10;

const CLASSES: usize = (MOST_CHUNK_BYTES / LEAST_CHUNK_BYTES).ilog2() as usize + 1;
const LIST_CHUNKS: usize = 256;
/// Cores with higher numbers share lists with these.
const CORES: usize = 256;
/// Each can split the heap's mapping in three, and `vm.max_map_count` is 65,530 by default.
const MOST_ADVISED_CHUNKS: usize = 8192;
/// The cap until a runtime sets one from its limit.
const DEFAULT_CAPACITY_BYTES: usize = 128 << 20;

#[derive(Debug)]
pub(crate) struct Chunk(pub(crate) NonNull<u8>);

// SAFETY: a chunk is plain memory that has one holder at a time.
unsafe impl Send for Chunk {}

struct List {
    chunks: ArrayQueue<Chunk>,
    hits: AtomicU64,
    steals: AtomicU64,
    /// `hits` plus `steals` at the last decay.
    taken_at_decay: AtomicU64,
}

type Core = [OnceLock<Box<List>>; CLASSES];

/// The cache behind [`Allocator`](crate::Allocator) requests from 4 KiB to under 64 MiB.
///
/// A request tries the current core's list, then the other cores' lists, then the heap. A runtime
/// that watches the process caps the cache at a share of its limit, lets it decay, and empties
/// it before anything else when memory is short.
pub struct ChunkAllocator {
    cores: [Core; CORES],
    cores_seen: AtomicUsize,
    cached_bytes: AtomicUsize,
    peak_cached_bytes: AtomicUsize,
    capacity_bytes: AtomicUsize,
    misses: AtomicU64,
}

/// What the [`ChunkAllocator`] has done since the process started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkStats {
    /// Requests served from the asking core's own list.
    pub hits: u64,
    /// Requests served from another core's list.
    pub steals: u64,
    /// Requests that went to the heap.
    pub misses: u64,
    /// Bytes in the lists now.
    pub cached_bytes: usize,
    /// The cap on `cached_bytes`.
    pub capacity_bytes: usize,
}

static GLOBAL: ChunkAllocator = ChunkAllocator::new();

#[inline]
fn class_of(size: usize) -> usize {
    (size / LEAST_CHUNK_BYTES).ilog2() as usize
}

impl ChunkAllocator {
    const fn new() -> Self {
        Self {
            cores: [const { [const { OnceLock::new() }; CLASSES] }; CORES],
            cores_seen: AtomicUsize::new(0),
            cached_bytes: AtomicUsize::new(0),
            peak_cached_bytes: AtomicUsize::new(0),
            capacity_bytes: AtomicUsize::new(DEFAULT_CAPACITY_BYTES),
            misses: AtomicU64::new(0),
        }
    }

    /// The process's one cache.
    #[inline]
    pub fn global() -> &'static Self {
        &GLOBAL
    }

    /// Bytes in the lists now.
    pub fn cached_bytes(&self) -> usize {
        self.cached_bytes.load(Relaxed)
    }

    /// The most that [`cached_bytes`](Self::cached_bytes) has been.
    pub fn peak_cached_bytes(&self) -> usize {
        self.peak_cached_bytes.load(Relaxed)
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.capacity_bytes.load(Relaxed) > 0
    }

    /// Sets the most that may be cached. Zero turns the cache off.
    pub fn set_capacity(&self, capacity_bytes: usize) {
        self.capacity_bytes.store(capacity_bytes, Relaxed);
        if self.cached_bytes() > capacity_bytes {
            self.release_all();
        }
    }

    /// Gives every cached chunk back to the heap.
    pub fn release_all(&self) {
        self.lists().for_each(|(size, list)| self.release(list, size, LIST_CHUNKS));
    }

    /// Gives chunks back to the heap. Each list keeps as many as it served since the last call.
    pub fn decay(&self) {
        for (size, list) in self.lists() {
            let taken = list.hits.load(Relaxed) + list.steals.load(Relaxed);
            let needed = taken.saturating_sub(list.taken_at_decay.swap(taken, Relaxed));
            self.release(list, size, list.chunks.len().saturating_sub(needed as usize));
        }
    }

    /// Reads the counters.
    pub fn stats(&self) -> ChunkStats {
        ChunkStats {
            hits: self.lists().map(|(_, list)| list.hits.load(Relaxed)).sum(),
            steals: self.lists().map(|(_, list)| list.steals.load(Relaxed)).sum(),
            misses: self.misses.load(Relaxed),
            cached_bytes: self.cached_bytes(),
            capacity_bytes: self.capacity_bytes.load(Relaxed),
        }
    }

    /// `size` is a power of two from 4 KiB to 64 MiB.
    #[inline]
    pub(crate) fn take(&self, size: usize, zeroed: bool) -> Option<Chunk> {
        let chunk = self.take_cached(current_core() % CORES, size).or_else(|| {
            self.misses.fetch_add(1, Relaxed);
            from_heap(size)
        })?;
        // Fresh pages are zero already, but a hash table reads before it writes. That would map the
        // kernel's zero page first, and replacing it interrupts every core.
        if zeroed {
            // SAFETY: the chunk is ours, and this long.
            unsafe { chunk.0.write_bytes(0, size) };
        }
        Some(chunk)
    }

    #[inline]
    fn take_cached(&self, core: usize, size: usize) -> Option<Chunk> {
        let pop = |core: &Core, counter: fn(&List) -> &AtomicU64| {
            let list = core[class_of(size)].get()?;
            let chunk = self.pop(list, size)?;
            counter(list).fetch_add(1, Relaxed);
            Some(chunk)
        };
        pop(&self.cores[core], |list| &list.hits)
            .or_else(|| self.seen_cores().iter().find_map(|other| pop(other, |list| &list.steals)))
    }

    /// # Safety
    ///
    /// `take` gave `chunk` for `size`, and the caller gives it up.
    #[inline]
    pub(crate) unsafe fn give_back(&self, chunk: Chunk, size: usize) {
        // SAFETY: as for this function.
        unsafe { self.give_back_on(current_core() % CORES, chunk, size) }
    }

    #[inline]
    unsafe fn give_back_on(&self, core: usize, chunk: Chunk, size: usize) {
        let cached_bytes = self.cached_bytes.fetch_add(size, Relaxed) + size;
        let fits = cached_bytes <= self.capacity_bytes.load(Relaxed);
        // SAFETY: the chunk is ours, and whoever gets it next unpoisons it.
        unsafe { poison(chunk.0.as_ptr(), size) };
        let kept = if fits { self.list(core, size).chunks.push(chunk) } else { Err(chunk) };
        if let Err(chunk) = kept {
            self.cached_bytes.fetch_sub(size, Relaxed);
            // SAFETY: as for this function.
            unsafe { to_heap(chunk, size) };
        } else if cached_bytes > self.peak_cached_bytes() {
            self.peak_cached_bytes.fetch_max(cached_bytes, Relaxed);
        }
    }

    #[inline]
    fn list(&self, core: usize, size: usize) -> &List {
        self.cores[core][class_of(size)].get_or_init(|| {
            self.cores_seen.fetch_max(core + 1, Relaxed);
            let [hits, steals, taken_at_decay] = Default::default();
            untracked(|| {
                Box::new(List {
                    chunks: ArrayQueue::new(LIST_CHUNKS),
                    hits,
                    steals,
                    taken_at_decay,
                })
            })
        })
    }

    #[inline]
    fn pop(&self, list: &List, size: usize) -> Option<Chunk> {
        let chunk = list.chunks.pop()?;
        self.cached_bytes.fetch_sub(size, Relaxed);
        // SAFETY: the chunk is ours now, and this long.
        unsafe { unpoison(chunk.0.as_ptr(), size) };
        Some(chunk)
    }

    fn release(&self, list: &List, size: usize, count: usize) {
        for chunk in std::iter::from_fn(|| self.pop(list, size)).take(count) {
            // SAFETY: the list of this size held it.
            unsafe { to_heap(chunk, size) };
        }
    }

    fn seen_cores(&self) -> &[Core] {
        &self.cores[..self.cores_seen.load(Relaxed)]
    }

    fn lists(&self) -> impl Iterator<Item = (usize, &List)> {
        let classes = self.seen_cores().iter().flat_map(|core| core.iter().enumerate());
        classes.filter_map(|(class, list)| Some((LEAST_CHUNK_BYTES << class, &**list.get()?)))
    }
}

impl fmt::Debug for ChunkAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChunkAllocator").field(&self.stats()).finish()
    }
}

fn layout_of(size: usize) -> Layout {
    let align = if size >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { PAGE_ALIGN };
    // SAFETY: two powers of two, of at most 64 MiB.
    unsafe { Layout::from_size_align_unchecked(size, align) }
}

/// Only a chunk that is made of whole huge pages gets them.
fn advise(chunk: &Chunk, size: usize, huge_pages: bool) {
    static LIVE: AtomicUsize = AtomicUsize::new(0);
    if size < HUGE_PAGE_BYTES {
        return;
    }
    let live = if huge_pages { LIVE.fetch_add(1, Relaxed) } else { LIVE.fetch_sub(1, Relaxed) };
    advise_huge_pages(chunk.0, size, huge_pages && live < MOST_ADVISED_CHUNKS);
}

#[cold]
fn from_heap(size: usize) -> Option<Chunk> {
    let layout = layout_of(size);
    // SAFETY: the layout is not empty.
    let start = hook::uncounted(|| unsafe { alloc::alloc(layout) });
    let chunk = Chunk(NonNull::new(start)?);
    advise(&chunk, size, true);
    Some(chunk)
}

/// # Safety
///
/// `from_heap` gave `chunk` for `size`.
#[cold]
pub(crate) unsafe fn to_heap(chunk: Chunk, size: usize) {
    // Otherwise one small block placed here later would make a whole huge page resident.
    advise(&chunk, size, false);
    // SAFETY: the global allocator gave this block for this layout.
    unsafe {
        unpoison(chunk.0.as_ptr(), size);
        alloc::dealloc(chunk.0.as_ptr(), layout_of(size));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: usize = 64 << 10;

    fn cache_on(cache: &ChunkAllocator, core: usize, count: usize) {
        // SAFETY: each chunk is new, and of this size.
        (0..count)
            .for_each(|_| unsafe { cache.give_back_on(core, from_heap(SIZE).unwrap(), SIZE) });
    }

    fn take_and_free(cache: &ChunkAllocator, core: usize, size: usize) -> bool {
        // SAFETY: the cache holds only chunks from `from_heap`.
        cache.take_cached(core, size).map(|chunk| unsafe { to_heap(chunk, size) }).is_some()
    }

    #[test]
    fn a_core_takes_its_own_chunks_before_it_steals() {
        let cache = ChunkAllocator::new();
        cache_on(&cache, 0, 1);
        cache_on(&cache, 5, 1);
        assert!(!take_and_free(&cache, 5, 2 * SIZE));
        assert!(take_and_free(&cache, 5, SIZE));
        assert_eq!((cache.stats().hits, cache.stats().steals), (1, 0));
        assert!(take_and_free(&cache, 5, SIZE));
        assert_eq!((cache.stats().hits, cache.stats().steals), (1, 1));
        assert!(!take_and_free(&cache, 5, SIZE));
        assert_eq!(cache.cached_bytes(), 0);
    }

    #[test]
    fn the_cap_holds_and_lowering_it_empties_the_cache() {
        let cache = ChunkAllocator::new();
        cache.set_capacity(3 * SIZE);
        cache_on(&cache, 0, 5);
        assert_eq!(cache.cached_bytes(), 3 * SIZE);
        cache.set_capacity(SIZE);
        assert_eq!((cache.cached_bytes(), cache.peak_cached_bytes()), (0, 3 * SIZE));
    }

    #[test]
    fn decay_keeps_only_as_many_as_were_taken() {
        let cache = ChunkAllocator::new();
        cache_on(&cache, 0, 10);
        assert!(take_and_free(&cache, 0, SIZE) && take_and_free(&cache, 1, SIZE));
        cache.decay();
        assert_eq!(cache.cached_bytes(), 2 * SIZE);
        cache.decay();
        assert_eq!(cache.cached_bytes(), 0);
    }
}
