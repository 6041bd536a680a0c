//! Memory that can be given back at once, at no cost but speed.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Weak};

use crate::account::{flush, untracked};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::{Mutex, per_thread};

/// A host's cache. Allocate its entries under a [`Global`](crate::TaskKind::Global) task, and
/// [register](crate::MemoryManager::register_cache) it so that it shrinks before any query has to.
///
/// Both methods may be called from any safe point on any thread, with none of memweir's locks held.
/// A cache that reaches a safe point while it holds its own lock must use `try_lock` in them.
pub trait Cache: Send + Sync {
    /// How much [`release`](Self::release) could free now. It is called often, so keep it cheap.
    fn cached_bytes(&self) -> usize;

    /// Frees about `bytes`, or as much as it can.
    fn release(&self, bytes: usize);
}

/// The allocator's own idle memory, which `memweir-alloc` provides.
///
/// Its methods must not call back into the manager.
pub trait HeapControl: Send + Sync {
    /// Tells the allocator the process limit, so that it can size its caches.
    fn set_process_limit(&self, limit_bytes: usize);

    /// Bytes of free chunks kept for reuse.
    fn cached_bytes(&self) -> usize;

    /// The most that [`cached_bytes`](Self::cached_bytes) has been.
    fn peak_cached_bytes(&self) -> usize {
        self.cached_bytes()
    }

    /// Bytes of pages that the heap has freed and not returned to the kernel, if it can tell.
    fn unused_bytes(&self) -> Option<usize> {
        None
    }

    /// Bytes of live blocks whose pages have not been touched yet, if it can tell.
    fn untouched_bytes(&self) -> Option<usize> {
        None
    }

    /// Empties the caches, and returns the heap's unused pages to the kernel.
    fn release_all(&self);

    /// Called about once a second, to give back what has been idle since the last call.
    fn decay(&self);
}

#[derive(Default)]
pub(crate) struct Caches {
    /// Lowest priority first.
    slots: Mutex<Vec<(i32, Weak<Slot>)>>,
    /// Threads that are inside a cache's `release`.
    releasers: AtomicUsize,
}

struct Slot(Arc<dyn Cache>);

/// Keeps a cache registered until it is dropped.
#[must_use = "the cache is unregistered when this is dropped"]
pub struct CacheRegistration {
    _slot: Arc<Slot>,
}

impl fmt::Debug for CacheRegistration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheRegistration").finish_non_exhaustive()
    }
}

impl Caches {
    pub(crate) fn register(&self, priority: i32, cache: Arc<dyn Cache>) -> CacheRegistration {
        untracked(|| {
            let slot = Arc::new(Slot(cache));
            let mut slots = self.slots.lock();
            slots.retain(|(_, slot)| slot.strong_count() > 0);
            let place = slots.partition_point(|&(other, _)| other <= priority);
            slots.insert(place, (priority, Arc::downgrade(&slot)));
            CacheRegistration { _slot: slot }
        })
    }

    /// A copy of the list, so that no lock is held while a host's code runs.
    fn live(&self) -> Vec<Arc<Slot>> {
        self.slots.lock().iter().filter_map(|(_, slot)| slot.upgrade()).collect()
    }

    pub(crate) fn cached_bytes(&self) -> usize {
        self.live().iter().fold(0, |sum, slot| sum.saturating_add(slot.0.cached_bytes()))
    }

    pub(crate) fn any_registered(&self) -> bool {
        self.slots.lock().iter().any(|(_, slot)| slot.strong_count() > 0)
    }

    pub(crate) fn is_releasing(&self) -> bool {
        self.releasers.load(SeqCst) > 0
    }

    /// Asks the caches to free `wanted_bytes`, and says whether they freed any.
    pub(crate) fn release(&self, wanted_bytes: usize) -> bool {
        // Freeing can run an arbiter round, which must not re-enter the cache.
        if wanted_bytes == 0 || RELEASING.with(|releasing| releasing.replace(true)) {
            return false;
        }
        let _releasing = Releasing;
        let mut bytes = wanted_bytes;
        for slot in self.live() {
            let before = slot.0.cached_bytes();
            if bytes > 0 && before > 0 {
                let inside = Inside::enter(&self.releasers);
                slot.0.release(bytes.min(before));
                // Other threads must see the frees once `is_releasing` is false.
                flush();
                drop(inside);
                let released_bytes = before.saturating_sub(slot.0.cached_bytes());
                tracing::debug!(released_bytes, "trimmed a cache because memory is short");
                bytes = bytes.saturating_sub(released_bytes);
            }
        }
        bytes < wanted_bytes
    }
}

per_thread! {
    static RELEASING: Cell<bool> = Cell::new(false);
}

/// Counts one thread among the releasers, until it returns or its cache panics.
struct Inside<'a>(&'a AtomicUsize);

impl<'a> Inside<'a> {
    fn enter(releasers: &'a AtomicUsize) -> Self {
        releasers.fetch_add(1, SeqCst);
        Self(releasers)
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Clears the thread's flag, even if a cache panics.
struct Releasing;

impl Drop for Releasing {
    fn drop(&mut self) {
        RELEASING.with(|releasing| releasing.set(false));
    }
}
