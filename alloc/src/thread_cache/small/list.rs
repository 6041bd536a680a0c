//! Each thread's free lists. They are faster than the heap's own, which makes up for the counting.
//!
//! A listed block is poisoned. Its first word links to the next, and it keeps its last tag.

use std::cell::Cell;
use std::ptr::null_mut;

use super::tag::Tag;
use crate::size_class::Class;
use crate::slab;

/// Separate arrays save a multiplication.
#[repr(C)]
pub(super) struct Lists {
    heads: [Cell<*mut u8>; Class::COUNT],
    /// How many more blocks each list may take.
    rooms: [Cell<u32>; Class::COUNT],
}

/// At most 64 blocks and 16 KiB. A class with slabs keeps two slabs' worth.
pub(super) fn capacity(class: Class) -> usize {
    let most_bytes = if class.has_slabs() { 2 * slab::SLAB_BYTES } else { 16 << 10 };
    (most_bytes / class.bytes()).min(64)
}

impl Lists {
    pub(super) fn new() -> Self {
        let lists = Self {
            heads: [const { Cell::new(null_mut()) }; _],
            rooms: [const { Cell::new(0) }; _],
        };
        Class::all().for_each(|class| lists.of(class).room.set(capacity(class) as u32));
        lists
    }

    #[inline(always)]
    pub(super) fn of(&self, class: Class) -> List<'_> {
        // SAFETY: there is a list for every index.
        let (head, room) = unsafe {
            (self.heads.get_unchecked(class.index()), self.rooms.get_unchecked(class.index()))
        };
        List { class, head, room }
    }
}

/// The list for one class.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    class: Class,
    head: &'a Cell<*mut u8>,
    room: &'a Cell<u32>,
}

impl List<'_> {
    #[inline(always)]
    pub(super) fn room(self) -> usize {
        self.room.get() as usize
    }

    #[inline(always)]
    pub(super) fn pop(self) -> Option<*mut u8> {
        let block = Some(self.head.get()).filter(|block| !block.is_null())?;
        // SAFETY: a listed block belongs to the list, and its first word is the link.
        unsafe {
            self.class.unpoison(block);
            self.head.set(block.cast::<*mut u8>().read_unaligned());
        }
        self.room.set(self.room.get() + 1);
        Some(block)
    }

    /// # Safety
    ///
    /// The list has room. The caller gives up `block`, which is of its class and has a tag.
    #[inline(always)]
    pub(super) unsafe fn push(self, block: *mut u8) {
        self.room.set(self.room.get() - 1);
        // SAFETY: the block is ours now, and holds a word before its tag.
        unsafe {
            block.cast::<*mut u8>().write_unaligned(self.head.replace(block));
            self.class.poison(block);
        }
    }

    /// Tags `blocks`, and lists them so that they come off in the same order.
    ///
    /// # Safety
    ///
    /// The list has room for them all. The caller gives up `blocks`, which are of its class.
    #[inline(always)]
    pub(super) unsafe fn fill(self, mut blocks: impl ExactSizeIterator<Item = *mut u8>, tag: Tag) {
        self.room.set(self.room.get() - blocks.len() as u32);
        let write = |block: *mut u8, link: *mut u8| {
            // SAFETY: the block is ours now, and holds a word before its tag.
            unsafe {
                self.class.unpoison(block);
                block.cast::<*mut u8>().write_unaligned(link);
                tag.write(block, self.class);
                self.class.poison(block);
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
