//! The heap under the hook. To add one, implement [`Heap`] for it, as `jemalloc.rs` does.

#[cfg(feature = "jemalloc")]
mod jemalloc;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(feature = "jemalloc")]
pub use jemalloc::Jemalloc;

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
        crate::os::trim_system_heap();
    }
}

/// One heap's [`Heap`] functions that need no instance.
pub(crate) struct Controls {
    pub(crate) purge: fn(),
    pub(crate) decay: fn(),
    pub(crate) unused_bytes: fn() -> Option<usize>,
}

const fn controls_of<H: Heap>() -> &'static Controls {
    const { &Controls { purge: H::purge, decay: H::decay, unused_bytes: H::unused_bytes } }
}

static INSTALLED: AtomicPtr<Controls> = AtomicPtr::new(std::ptr::null_mut());

/// Only the first call counts, since the first hook to allocate is the global allocator.
pub(crate) fn set_installed<H: Heap>() {
    let controls = std::ptr::from_ref(controls_of::<H>()).cast_mut();
    let _ = INSTALLED.compare_exchange(std::ptr::null_mut(), controls, Relaxed, Relaxed);
}

/// The controls of the global allocator's heap.
pub(crate) fn installed() -> &'static Controls {
    // SAFETY: null, or a constant that `set_installed` stored.
    unsafe { INSTALLED.load(Relaxed).as_ref() }.unwrap_or(controls_of::<System>())
}
