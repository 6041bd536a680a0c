//! The heap under the hook. To add one, implement [`Heap`] for it, as `jemalloc.rs` does.

#[cfg(all(any(feature = "jemalloc", feature = "mimalloc"), target_os = "linux"))]
pub(crate) mod huge_pages;
#[cfg(feature = "jemalloc")]
mod jemalloc;
#[cfg(feature = "mimalloc")]
mod mimalloc;
#[cfg(feature = "jemalloc")]
pub(crate) mod tcache_budget;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(feature = "jemalloc")]
pub(crate) use jemalloc::BudgetedJemalloc;
#[cfg(feature = "jemalloc")]
pub use jemalloc::Jemalloc;
#[cfg(feature = "mimalloc")]
pub use mimalloc::Mimalloc;

use crate::os;

/// The first of jemalloc and mimalloc whose feature is on, else the system allocator.
pub type DefaultHeap = cfg_select! {
    feature = "jemalloc" => { Jemalloc }
    feature = "mimalloc" => { Mimalloc }
    _ => { System }
};

/// An allocator that [`TrackingAllocator`](crate::TrackingAllocator) can sit on.
///
/// Every method has a default, so `impl Heap for MyAllocator {}` is enough to be tracked. Without
/// `purge`, the heap's unused pages count against the process limit until it drops them itself.
pub trait Heap: GlobalAlloc + 'static {
    /// The real size of a block of this layout, which is what gets charged. It must not allocate,
    /// and must give the same answer every time. A panic in it aborts the process.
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
    #[inline]
    fn block_bytes(&self, layout: Layout) -> usize {
        os::system_block_bytes(layout.size())
    }

    fn purge() {
        os::trim_system_heap();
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

/// C's `malloc` can be hooked on jemalloc while Rust's allocator is on another heap.
static IN_USE: [AtomicPtr<Controls>; 2] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 2];

/// Whether `H` is the bundled jemalloc.
#[inline(always)]
pub(crate) fn is_jemalloc<H: Heap>() -> bool {
    cfg!(feature = "jemalloc")
        && std::any::TypeId::of::<H>() == std::any::TypeId::of::<DefaultHeap>()
}

/// Of the heaps other than jemalloc, only the first counts, since it is the global allocator's.
#[inline(always)]
pub(crate) fn note_in_use<H: Heap>() {
    let slot = &IN_USE[usize::from(is_jemalloc::<H>())];
    if slot.load(Relaxed).is_null() {
        slot.store(std::ptr::from_ref(controls_of::<H>()).cast_mut(), Relaxed);
    }
}

/// The controls of each heap that a hook has used, or else of the system's.
pub(crate) fn in_use() -> impl Iterator<Item = &'static Controls> {
    // SAFETY: null, or a constant that `note_in_use` stored.
    let [other, jemalloc] = IN_USE.each_ref().map(|slot| unsafe { slot.load(Relaxed).as_ref() });
    other.or(jemalloc.is_none().then(controls_of::<System>)).into_iter().chain(jemalloc)
}

/// Runs a control of jemalloc that takes no value. `tikv-jemalloc-ctl` always passes one, which these refuse.
#[cfg(feature = "jemalloc")]
fn trigger(name: &std::ffi::CStr) {
    use std::ptr::null_mut;
    // SAFETY: these controls require exactly these null arguments.
    unsafe { tikv_jemalloc_sys::mallctl(name.as_ptr(), null_mut(), null_mut(), null_mut(), 0) };
}
