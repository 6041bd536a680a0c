//! Each thread's cache of free blocks, which lives from its first allocation until it exits.
//!
//! A thread is *attached* while it has [`ThreadCounters`] and an exit handler that will empty the
//! cache. Any other thread caches nothing. A cached block has no owner, and counts as cached bytes.

pub(crate) mod chunks;
#[cfg(feature = "jemalloc")]
mod small;

use std::cell::Cell;
use std::ffi::c_void;

use memweir_tracker::hook::{self, ThreadCounters};

use crate::heap::{Heap, set_installed};
use crate::os::ThreadExit;

static EXIT: ThreadExit = ThreadExit::new(detach);

thread_local! {
    /// Stays set after `detach`, so that later allocations do not attach again.
    static HAS_ALLOCATED: Cell<bool> = const { Cell::new(false) };
    static COUNTERS: Cell<Option<ThreadCounters>> = const { Cell::new(None) };
}

/// `Some` while the calling thread is attached.
#[inline(always)]
fn counters() -> Option<ThreadCounters> {
    COUNTERS.get()
}

/// Gives back the calling thread's free blocks and slabs.
pub(crate) fn flush() {
    chunks::flush();
    #[cfg(feature = "jemalloc")]
    small::flush();
}

#[inline(always)]
pub(crate) fn attach<H: Heap>() {
    if !HAS_ALLOCATED.get() {
        attach_first_time::<H>();
    }
}

#[cold]
fn attach_first_time<H: Heap>() {
    // Set first: with C's malloc hooked, registering may allocate and come back here.
    HAS_ALLOCATED.set(true);
    set_installed::<H>();
    COUNTERS.set(EXIT.register().then(hook::attach_thread).flatten());
    #[cfg(feature = "jemalloc")]
    // SAFETY: the free lists have had no room so far.
    unsafe {
        small::set_counters(counters())
    };
}

extern "C" fn detach(_: *mut c_void) {
    flush();
    #[cfg(feature = "jemalloc")]
    // SAFETY: the free lists have just been emptied, and nothing was freed since.
    unsafe {
        small::set_counters(None)
    };
    COUNTERS.set(None);
    hook::detach_thread();
}
