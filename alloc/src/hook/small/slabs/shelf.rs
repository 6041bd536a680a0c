//! A stack of slabs that have free blocks and no holder.
//!
//! Any thread may push. Only one at a time pops, so the top record can neither be freed nor come
//! back while its link is read. A second one does not wait: to it the shelf looks empty.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::slab::{Record, Slab};

pub(super) struct Shelf {
    top: AtomicPtr<Record>,
    is_popping: AtomicBool,
}

impl Shelf {
    pub(super) const fn new() -> Self {
        Self { top: AtomicPtr::new(null_mut()), is_popping: AtomicBool::new(false) }
    }

    /// # Safety
    ///
    /// The caller was told to shelve `slab`.
    pub(super) unsafe fn push(&self, slab: Slab) {
        // Releases the link to whoever pops the slab.
        self.top.update(Release, Relaxed, |top| {
            // SAFETY: a record that is marked as shelved stays until it has been popped.
            unsafe { slab.0.as_ref() }.next.store(top, Relaxed);
            slab.0.as_ptr()
        });
    }

    /// The caller must [`hold`](Slab::hold) what it gets.
    pub(super) fn pop(&self) -> Option<Slab> {
        // SAFETY: a record stays until it has been popped, which only this thread can do now.
        let next = |top: *mut Record| Some(unsafe { top.as_ref() }?.next.load(Relaxed));
        let top = self.as_only_popper(|| self.top.try_update(Acquire, Acquire, next).ok())??;
        NonNull::new(top).map(Slab)
    }

    /// Whether another thread is popping. In the child of a `fork` that can be so for ever.
    pub(super) fn is_in_use(&self) -> bool {
        self.is_popping.load(Relaxed)
    }

    /// Moves every slab to a shelf of the caller's own.
    pub(super) fn take_all(&self) -> Self {
        let top = self.as_only_popper(|| self.top.swap(null_mut(), Acquire));
        Self { top: AtomicPtr::new(top.unwrap_or_default()), is_popping: AtomicBool::new(false) }
    }

    fn as_only_popper<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        // The flag orders one popper's reads of a record before the next one's freeing of it.
        if self.top.load(Relaxed).is_null() || self.is_popping.swap(true, Acquire) {
            return None;
        }
        let result = work();
        self.is_popping.store(false, Release);
        Some(result)
    }
}
