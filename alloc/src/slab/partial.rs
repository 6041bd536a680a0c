//! A partial-slab list: a stack of slabs that have free blocks and no holder.
//!
//! Any thread may push. Only one at a time pops, which rules out ABA: the top slab can neither be
//! freed nor pushed again while its link is read. A second popper does not wait, and sees no slab.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::meta::{Meta, Slab};
use crate::sync::{AtomicBool, AtomicPtr};

pub(super) struct PartialList {
    pub(super) top: AtomicPtr<Meta>,
    pub(super) is_popping: AtomicBool,
}

impl PartialList {
    /// # Safety
    ///
    /// `slab` is in no list, and the caller set its `LISTED` bit or popped it.
    pub(super) unsafe fn push(&self, slab: Slab) {
        // Releases the link to the thread that pops the slab.
        _ = self.top.fetch_update(Release, Relaxed, |top| {
            // SAFETY: `LISTED` keeps the metadata alive.
            unsafe { slab.0.as_ref() }.next.store(top, Relaxed);
            Some(slab.0.as_ptr())
        });
    }

    /// The caller must [`hold`](Slab::hold) what it gets.
    pub(super) fn pop(&self) -> Option<Slab> {
        // SAFETY: a slab's metadata lives until it is popped, which only this thread can do now.
        let next = |top: *mut Meta| Some(unsafe { top.as_ref() }?.next.load(Relaxed));
        let top = self.as_only_popper(|| self.top.fetch_update(Acquire, Acquire, next).ok())??;
        NonNull::new(top).map(Slab)
    }

    /// Whether another thread is popping. In the child of a `fork` that can be so for ever.
    pub(super) fn is_being_popped(&self) -> bool {
        self.is_popping.load(Relaxed)
    }

    /// Moves every slab to a private list.
    pub(super) fn take_all(&self) -> Self {
        let top = self.as_only_popper(|| self.top.swap(null_mut(), Acquire));
        Self { top: AtomicPtr::new(top.unwrap_or_default()), is_popping: AtomicBool::new(false) }
    }

    fn as_only_popper<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        // The flag orders one popper's reads of metadata before the next one's freeing of it.
        if self.top.load(Relaxed).is_null()
            || self.is_popping.compare_exchange(false, true, Acquire, Relaxed).is_err()
        {
            return None;
        }
        let result = work();
        self.is_popping.store(false, Release);
        Some(result)
    }
}
