//! Each thread's short lists of free blocks, which pay for the counting.
//!
//! A listed block is poisoned. Its first word links to the next, and it keeps its last tag.

use std::cell::Cell;
use std::ptr::null_mut;

use memweir_tracker::hook::Owner;

use super::Class;
use crate::hook::tag;
use crate::poison::{poison, unpoison};

pub(super) struct List {
    head: Cell<*mut u8>,
    /// How many more it may take. Zero, with no head, while the thread has no meter.
    room: Cell<u32>,
}

thread_local! {
    static LISTS: [List; Class::COUNT] = const {
        [const { List { head: Cell::new(null_mut()), room: Cell::new(0) } }; Class::COUNT]
    };
}

/// At most 64 blocks and 16 KiB.
pub(super) fn capacity(class: Class) -> usize {
    (16384 / class.bytes()).min(64)
}

impl List {
    /// The reference leaves `with`, because a larger closure would keep that from being inlined.
    #[inline(always)]
    pub(super) fn of<'a>(class: Class) -> &'a Self {
        // SAFETY: there is a list for every index. The lists have no destructor, so they last as
        // long as the thread, which a `&List` cannot leave.
        unsafe { &*LISTS.with(|lists| lists.as_ptr()).add(class.index()) }
    }

    #[inline(always)]
    pub(super) fn room(&self) -> usize {
        self.room.get() as usize
    }

    /// Opens or closes an empty list.
    pub(super) fn set_room(&self, blocks: usize) {
        self.room.set(blocks as u32);
    }

    /// # Safety
    ///
    /// The list is that of `class`.
    #[inline(always)]
    pub(super) unsafe fn pop(&self, class: Class) -> Option<*mut u8> {
        let block = Some(self.head.get()).filter(|block| !block.is_null())?;
        // SAFETY: a listed block belongs to this thread, and its first word is the link.
        unsafe {
            unpoison(block, class.bytes());
            self.head.set(block.cast::<*mut u8>().read());
        }
        self.room.set(self.room.get() + 1);
        Some(block)
    }

    /// # Safety
    ///
    /// The list is that of `class`, and has room. The caller gives up `block`, which is of that
    /// class and has a tag.
    #[inline(always)]
    pub(super) unsafe fn push(&self, class: Class, block: *mut u8) {
        self.room.set(self.room.get() - 1);
        // SAFETY: the block is ours now, and holds an aligned word before its tag.
        unsafe {
            block.cast::<*mut u8>().write(self.head.replace(block));
            poison(block, class.bytes());
        }
    }

    /// Tags `blocks` for `owner`, and lists them so that they come off in the same order.
    ///
    /// # Safety
    ///
    /// The list is that of `class`, and has room. The caller gives up `blocks`, which are of that class.
    #[inline(always)]
    pub(super) unsafe fn fill(
        &self,
        class: Class,
        mut blocks: impl ExactSizeIterator<Item = *mut u8>,
        owner: Owner,
    ) {
        self.room.set(self.room.get() - blocks.len() as u32);
        let write = |block: *mut u8, link: *mut u8| {
            // SAFETY: the block is ours now, and holds an aligned word and an aligned tag.
            unsafe {
                unpoison(block, class.bytes());
                block.cast::<*mut u8>().write(link);
                tag(block, class.bytes()).write(owner);
                poison(block, class.bytes());
            }
        };
        let Some(mut block) = blocks.next() else { return };
        let rest = self.head.replace(block);
        for next in blocks {
            write(std::mem::replace(&mut block, next), next);
        }
        write(block, rest);
    }
}
