//! Which threads may use jemalloc's thread cache.
//!
//! Only its own thread can flush such a cache, so an idle thread keeps it for ever. The caches
//! therefore share a budget, which goes to the first threads that call the heap often. Even an empty
//! cache takes some tens of KiB, so past a number of threads it is turned off altogether.
//!
//! The same threads may fill the hook's own lists of large blocks.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// About the most that one thread's cache holds.
const TCACHE_BYTES: usize = 4 << 20;
/// The caches may hold one part in this many of the process limit.
const LIMIT_SHARE: usize = 32;
/// A thread without a cache asks for one after so many calls.
const CALLS_PER_TRY: u8 = 64;

/// So many threads may keep an empty cache for each that may fill one, and as many besides.
const CANDIDATES_PER_CACHE: usize = 16;

static CANDIDATES: AtomicUsize = AtomicUsize::new(0);
static MOST_THREADS: AtomicUsize = AtomicUsize::new(usize::MAX);
static THREADS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// It has not allocated from jemalloc yet.
    Attached,
    Caching,
    Uncached {
        calls: u8,
    },
    /// It is not attached, or its cache is off.
    Excluded,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Excluded) };
}

pub(crate) fn set_process_limit(limit_bytes: usize) {
    MOST_THREADS.store(limit_bytes / LIMIT_SHARE / TCACHE_BYTES, Relaxed);
}

/// For a thread that will call [`leave_for_good`].
pub(crate) fn attach() {
    STATE.set(State::Attached);
}

#[inline(always)]
pub(crate) fn may_cache_frees() -> bool {
    STATE.get() == State::Caching
}

/// Only an allocation changes a thread's state. After a mere free jemalloc sets a thread up no further,
/// since that free may come too late for any cleanup.
#[inline(always)]
pub(super) fn may_cache_allocations() -> bool {
    (may_cache_frees() && THREADS.load(Relaxed) <= MOST_THREADS.load(Relaxed)) || reconsider()
}

#[inline(never)]
fn reconsider() -> bool {
    let most = MOST_THREADS.load(Relaxed);
    let join = |count: &AtomicUsize, most| {
        count.fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)).is_ok()
    };
    // No state for the meantime, in case jemalloc calls `malloc`.
    let state = match STATE.replace(State::Excluded) {
        State::Attached
            if join(&CANDIDATES, most.saturating_add(1).saturating_mul(CANDIDATES_PER_CACHE)) =>
        {
            State::Uncached { calls: 0 }
        }
        State::Attached => {
            // SAFETY: this is no callback of jemalloc's. After its cleanup of the thread the cache is off
            // already, and this does nothing.
            _ = unsafe { tikv_jemalloc_ctl::thread::tcache_enabled::write(false) };
            State::Excluded
        }
        State::Uncached { calls: CALLS_PER_TRY } if join(&THREADS, most) => State::Caching,
        State::Uncached { calls } => State::Uncached { calls: calls % CALLS_PER_TRY + 1 },
        State::Caching => {
            THREADS.fetch_sub(1, Relaxed);
            flush();
            State::Uncached { calls: 0 }
        }
        State::Excluded => State::Excluded,
    };
    STATE.set(state);
    state == State::Caching
}

/// Empties the calling thread's cache.
pub(super) fn flush() {
    super::trigger(c"thread.tcache.flush");
}

/// jemalloc flushes the cache of an exiting thread itself.
pub(crate) fn leave_for_good() {
    let state = STATE.replace(State::Excluded);
    THREADS.fetch_sub(usize::from(state == State::Caching), Relaxed);
    CANDIDATES
        .fetch_sub(usize::from(matches!(state, State::Caching | State::Uncached { .. })), Relaxed);
}
