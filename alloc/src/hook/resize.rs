//! Resizing a block. It stays within its size class, the heap resizes it, or it is copied.

use std::alloc::{GlobalAlloc, Layout};

use super::{OWNERS, OwnerIn, TrackingAllocator};
use crate::heap::Heap;
use crate::untouched;

impl<H: Heap> TrackingAllocator<H> {
    #[inline(always)]
    pub(super) unsafe fn realloc_by_copy(
        &self,
        block: *mut u8,
        old: Layout,
        new: Layout,
    ) -> *mut u8 {
        // SAFETY: two distinct live blocks, each at least as long as the copy.
        unsafe {
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(new.size()));
                self.dealloc(block, old);
            }
            moved
        }
    }

    #[inline(never)]
    pub(super) unsafe fn realloc_untagged(
        &self,
        block: *mut u8,
        old: Layout,
        new: Layout,
    ) -> *mut u8 {
        #[cfg(feature = "jemalloc")]
        match (
            Self::untagged_class(old),
            Self::tagged_class(new).is_some(),
            Self::untagged_class(new),
        ) {
            (None, false, None) => {}
            (Some(class), false, Some(new_class)) if class == new_class => {
                OWNERS.move_to_current_scope(block, class.bytes());
                return block;
            }
            // SAFETY: the caller owns the block, which has this layout.
            _ => return unsafe { self.realloc_by_copy(block, old, new) },
        }
        if let (OwnerIn::Map(old), OwnerIn::Map(new)) = (OwnerIn::of(old), OwnerIn::of(new)) {
            // SAFETY: the caller owns the block, whose owner is in the map.
            return unsafe { self.realloc_in_heap(block, old, new) };
        }
        // SAFETY: the caller owns the block, which has this layout.
        unsafe { self.realloc_by_copy(block, old, new) }
    }

    /// Lets the heap resize a large block, which it can often do in place.
    unsafe fn realloc_in_heap(&self, block: *mut u8, old: Layout, new: Layout) -> *mut u8 {
        // Read first: once the block has moved, its address can be another thread's.
        let old_owner = OWNERS.owner(block, old.size());
        untouched::remove(block, old.size());
        // SAFETY: the heap gave this block for `old`, and `new` has the same alignment.
        let moved = self.call(|heap| unsafe { heap.realloc(block, old, new.size()) });
        if !moved.is_null() {
            let (old_bytes, new_bytes) = (self.block_bytes(old), self.block_bytes(new));
            match old_owner {
                Some(owner) => OWNERS.recharge(moved, new.size(), owner, old_bytes, new_bytes),
                None => OWNERS.charge(moved, new.size(), new_bytes),
            }
            untouched::insert(moved, new.size());
        }
        moved
    }
}
