//! Each thread's cache of free blocks, which any thread can take back.
//!
//! A thread is *attached* while it has a cache, and an exit handler that will give it up. Any other
//! thread caches nothing. A cached block has no owner, and counts as cached bytes.
//!
//! Caches are never freed, only reused, so they stay valid whatever becomes of their thread.

pub(crate) mod chunks;
mod gate;
#[cfg(feature = "jemalloc")]
mod small;

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use gate::{Gate, State};
use memweir_tracker::hook::{self, ThreadCounters};

use crate::heap::{Heap, note_in_use};
use crate::os::{self, ThreadExit};

/// Less than this in all caches together is not worth interrupting the other threads.
const WORTH_TAKING_BYTES: usize = 128 << 10;

/// A cache that was taken back opens again after so many calls without it. Opening touches a slab and
/// a page of slots for each class in use, which no task is charged for. Hundreds of threads that each
/// make a few calls, as for an error, would take more than the limit's margin between two purges.
const MISSES_TO_REOPEN: u16 = 256;

/// Only a thread that has entered or locked the gate uses the cells.
#[repr(C)]
struct Cache {
    gate: Gate,
    counters: Cell<ThreadCounters>,
    #[cfg(feature = "jemalloc")]
    small: small::SmallBlocks,
    chunks: chunks::Spares,
    thread_id: AtomicU64,
    next: AtomicPtr<Cache>,
}

/// The newest of a list of all caches.
static NEWEST: AtomicPtr<Cache> = AtomicPtr::new(std::ptr::null_mut());
static EXIT: ThreadExit = ThreadExit::new(detach);

thread_local! {
    /// Stays set after `detach`, so that later allocations do not attach again.
    static HAS_ALLOCATED: Cell<bool> = const { Cell::new(false) };
    static CACHE: Cell<Option<&'static Cache>> = const { Cell::new(None) };
    /// A copy of that cache's, which saves the fast paths a dependent load.
    static COUNTERS: Cell<Option<ThreadCounters>> = const { Cell::new(None) };
    static MISSES: Cell<u16> = const { Cell::new(0) };
}

/// The calling thread's use of its own cache. The hook must not enter it a second time.
struct Entered(&'static Cache);

impl Entered {
    /// `None` if the thread is not attached, or its cache is being or has been taken back.
    #[inline(always)]
    fn try_new() -> Option<Self> {
        let Some(cache) = CACHE.get() else {
            std::hint::cold_path();
            return None;
        };
        cache.gate.enter().then(|| Self(cache))
    }

    #[inline(always)]
    fn counters(&self) -> ThreadCounters {
        // SAFETY: it is set before the thread has a cache, and never cleared.
        unsafe { COUNTERS.get().unwrap_unchecked() }
    }

    /// For a thread that found its cache closed. It opens it, if that has happened often enough.
    #[inline(never)]
    fn try_reopening() -> Option<Self> {
        MISSES.set((MISSES.get() + 1) % MISSES_TO_REOPEN);
        CACHE.get().filter(|_| MISSES.get() == 0)?.gate.reopen();
        Self::try_new()
    }
}

/// Runs `work`, which calls jemalloc. That may call a hooked `malloc`, which then finds no cache.
#[cfg(feature = "jemalloc")]
#[inline(always)]
fn without_cache<R>(work: impl FnOnce() -> R) -> R {
    let cache = CACHE.take();
    let result = work();
    CACHE.set(cache);
    result
}

impl Deref for Entered {
    type Target = Cache;

    #[inline(always)]
    fn deref(&self) -> &Cache {
        self.0
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.gate.leave();
    }
}

fn all_caches() -> impl Iterator<Item = &'static Cache> {
    // SAFETY: the list holds only caches that are complete, and are never unmapped.
    let follow = |link: &AtomicPtr<Cache>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&NEWEST), move |cache| follow(&cache.next))
}

impl Cache {
    /// A new one, which is locked.
    fn create(counters: ThreadCounters) -> Option<&'static Self> {
        #[cfg(feature = "jemalloc")]
        let small = small::SmallBlocks::new()?;
        let mapping = std::mem::ManuallyDrop::new(os::map(size_of::<Self>(), false)?);
        let start = mapping.as_mut_ptr().cast::<Self>();
        // SAFETY: the mapping is new, long enough, aligned to a page, and never unmapped.
        let cache = unsafe {
            start.write(Self {
                gate: Gate::locked(),
                counters: Cell::new(counters),
                #[cfg(feature = "jemalloc")]
                small,
                chunks: Default::default(),
                thread_id: AtomicU64::new(0),
                next: AtomicPtr::default(),
            });
            &*start
        };
        NEWEST.update(Release, Acquire, |newest| {
            cache.next.store(newest, Relaxed);
            start
        });
        Some(cache)
    }

    /// # Safety
    ///
    /// The caller has locked the gate, and the owner is not inside.
    unsafe fn empty(&self) {
        self.chunks.empty(self.counters.get());
        #[cfg(feature = "jemalloc")]
        self.small.empty(self.counters.get());
    }

    fn try_lock_owned(&self) -> bool {
        self.gate.try_lock(State::Open) || self.gate.try_lock(State::Emptied)
    }
}

/// Empties the cache of every thread that is not using it at this moment.
pub(crate) fn take_back_all() {
    MISSES.set(0);
    if let Some(own) = CACHE.get().filter(|own| own.gate.try_lock(State::Open)) {
        // SAFETY: this thread is the owner, and is not inside.
        unsafe { own.empty() };
        own.gate.unlock(State::Emptied);
    }
    if hook::thread_cached_bytes() < WORTH_TAKING_BYTES || !os::allow_fences() {
        return;
    }
    let locked: Vec<_> = all_caches().filter(|cache| cache.gate.try_lock(State::Open)).collect();
    let is_fenced = os::fence_all_threads();
    for cache in locked {
        let is_idle = is_fenced && !cache.gate.is_owner_inside();
        if is_idle {
            // SAFETY: it is locked, and the owner was not inside after the fence.
            unsafe { cache.empty() };
        }
        cache.gate.unlock(if is_idle { State::Emptied } else { State::Open });
    }
}

/// A thread that first allocates in its last round of destructors ends without running the handler.
pub(crate) fn take_back_from_ended_threads() {
    let has_ended = |cache: &Cache| os::has_ended(cache.thread_id.load(Relaxed));
    for cache in all_caches().filter(|cache| has_ended(cache) && cache.try_lock_owned()) {
        // It may have passed to a new thread before it was locked.
        if !has_ended(cache) {
            cache.gate.unlock(State::Open);
            continue;
        }
        // SAFETY: it is locked, and its owner has ended.
        unsafe { cache.empty() };
        cache.counters.get().detach_ended_thread();
        cache.thread_id.store(0, Relaxed);
        cache.gate.unlock(State::Free);
    }
}

#[inline(always)]
pub(crate) fn attach<H: Heap>() {
    if !HAS_ALLOCATED.get() {
        attach_first_time::<H>();
    }
}

#[cold]
fn attach_first_time<H: Heap>() {
    // Set first: with C's malloc hooked, the calls below may allocate and come back here.
    HAS_ALLOCATED.set(true);
    note_in_use::<H>();
    if !EXIT.register() {
        return;
    }
    #[cfg(feature = "jemalloc")]
    crate::heap::tcache_budget::attach();
    let Some(counters) = hook::attach_thread() else { return };
    let reused = all_caches().find(|cache| cache.gate.try_lock(State::Free));
    if let Some(cache) = reused.or_else(|| Cache::create(counters)) {
        cache.counters.set(counters);
        cache.thread_id.store(os::thread_id(), Relaxed);
        cache.gate.unlock(State::Open);
        COUNTERS.set(Some(counters));
        CACHE.set(Some(cache));
    }
}

extern "C" fn detach(_: *mut c_void) {
    #[cfg(feature = "jemalloc")]
    crate::heap::tcache_budget::leave_for_good();
    // After a `fork`, the thread that has locked the cache may be in the other process.
    if let Some(cache) =
        CACHE.take().filter(|cache| os::is_of_this_process(cache.thread_id.load(Relaxed)))
    {
        while !cache.try_lock_owned() {
            std::thread::yield_now();
        }
        // SAFETY: this thread is the owner, and is not inside.
        unsafe { cache.empty() };
        cache.thread_id.store(0, Relaxed);
        cache.gate.unlock(State::Free);
    }
    hook::detach_thread();
}
