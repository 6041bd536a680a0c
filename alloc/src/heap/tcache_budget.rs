//! Which threads may use jemalloc's thread cache.
//!
//! Only its own thread can flush such a cache, so an idle thread keeps it for ever. The caches
//! therefore share a budget, which goes to the first threads that call the heap often. Even an empty
//! cache takes some tens of KiB, so past a number of threads it is turned off altogether.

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

/// For a thread that attaches, and will call [`leave_for_good`].
pub(crate) fn enlist() {
    let most = MOST_THREADS.load(Relaxed).saturating_add(1).saturating_mul(CANDIDATES_PER_CACHE);
    if CANDIDATES
        .fetch_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1))
        .is_ok()
    {
        return STATE.set(State::Uncached { calls: 0 });
    }
    // SAFETY: no call to jemalloc is under way on this thread. If jemalloc has cleaned the thread up
    // already, the cache is off, and this does nothing.
    _ = unsafe { tikv_jemalloc_ctl::thread::tcache_enabled::write(false) };
}

#[inline(always)]
pub(super) fn may_cache() -> bool {
    STATE.get() == State::Caching || try_joining()
}

#[inline(never)]
fn try_joining() -> bool {
    let State::Uncached { calls } = STATE.get() else { return false };
    let one_more = |threads: usize| (threads < MOST_THREADS.load(Relaxed)).then_some(threads + 1);
    let has_joined =
        calls == CALLS_PER_TRY && THREADS.fetch_update(Relaxed, Relaxed, one_more).is_ok();
    STATE.set(if has_joined {
        State::Caching
    } else {
        State::Uncached { calls: calls % CALLS_PER_TRY + 1 }
    });
    has_joined
}

/// For a thread that has just flushed its cache, after the limit was lowered.
pub(super) fn leave_if_over() {
    let one_less = |threads: usize| (threads > MOST_THREADS.load(Relaxed)).then(|| threads - 1);
    if STATE.get() == State::Caching && THREADS.fetch_update(Relaxed, Relaxed, one_less).is_ok() {
        STATE.set(State::Uncached { calls: 0 });
    }
}

/// jemalloc flushes the cache of an exiting thread itself.
pub(crate) fn leave_for_good() {
    let state = STATE.replace(State::Excluded);
    THREADS.fetch_sub(usize::from(state == State::Caching), Relaxed);
    CANDIDATES.fetch_sub(usize::from(state != State::Excluded), Relaxed);
}
