//! Starts a thread's batching at its first allocation, and ends it when the thread exits.
//!
//! The exit hook is a pthread key, not a Rust thread-local's destructor. Registering one of those
//! takes the loader's lock, and key destructors run later, after the last of them has freed.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use memweir_tracker::hook::{self, ThreadCounters};

use crate::heap::{Heap, announce};

thread_local! {
    /// Stays set after the exit hook, so that late allocations do not attach again.
    static SEEN: Cell<bool> = const { Cell::new(false) };
    static METER: Cell<Option<ThreadCounters>> = const { Cell::new(None) };
}

/// Is there while the thread has an exit hook to come, and so may keep free blocks.
#[inline(always)]
pub(crate) fn meter() -> Option<ThreadCounters> {
    METER.get()
}

/// Gives back the free blocks and the slabs that the calling thread keeps.
pub(crate) fn empty_thread_caches() {
    crate::allocator::empty_thread_chunks();
    #[cfg(feature = "jemalloc")]
    super::small::give_all_back();
}

#[inline(always)]
pub(super) fn attach<H: Heap>() {
    if !SEEN.get() {
        attach_first_time::<H>();
    }
}

#[cold]
fn attach_first_time<H: Heap>() {
    // Set first: with C's malloc hooked, `pthread_setspecific` may allocate and come back here.
    SEEN.set(true);
    announce::<H>();
    // SAFETY: the key exists. Its destructor runs for any value but null, and never reads it.
    let will_be_told = exit_key()
        .is_some_and(|key| unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) } == 0);
    METER.set(will_be_told.then(hook::attach_thread).flatten());
    #[cfg(feature = "jemalloc")]
    // SAFETY: the lists have had no meter so far.
    unsafe {
        super::small::set_lists_meter(meter())
    };
}

extern "C" fn at_thread_exit(_: *mut c_void) {
    empty_thread_caches();
    #[cfg(feature = "jemalloc")]
    // SAFETY: they have just been emptied, and nothing was freed since.
    unsafe {
        super::small::set_lists_meter(None)
    };
    METER.set(None);
    hook::detach_thread();
}

fn exit_key() -> Option<libc::pthread_key_t> {
    const NONE: u64 = u64::MAX;
    static KEY: AtomicU64 = AtomicU64::new(NONE);

    if KEY.load(Acquire) == NONE {
        let mut key = 0;
        // SAFETY: `key` is valid to write, and the destructor is safe to run on any thread.
        if unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } != 0 {
            return None;
        }
        if KEY.compare_exchange(NONE, key.into(), AcqRel, Acquire).is_err() {
            // SAFETY: another thread's key won, so nobody else has seen this one.
            unsafe { libc::pthread_key_delete(key) };
        }
    }
    Some(KEY.load(Acquire) as libc::pthread_key_t)
}
