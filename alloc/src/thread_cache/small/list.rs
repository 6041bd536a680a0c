//! Each thread's free lists. They are faster than the heap's own, which makes up for the counting.
//!
//! A listed block is poisoned. Its first word links to the next, and it keeps its last tag.

use std::cell::Cell;
use std::ptr::null_mut;

use super::tag::Tag;
use crate::size_class::Class;
use crate::slab;

/// A head or a link has its block's address in the low bits, as no mapping lies higher. Above them it
/// has how many more blocks the list may take while that block is first, which saves a counter's stores.
const ADDRESS_BITS: u32 = 48;
const ADDRESS_MASK: usize = (1 << ADDRESS_BITS) - 1;

#[inline(always)]
fn link_to(block: *mut u8, room: usize) -> *mut u8 {
    block.map_addr(|address| address | room << ADDRESS_BITS)
}

pub(super) struct Lists([Cell<*mut u8>; Class::COUNT]);

/// At most 64 blocks and 16 KiB. A class with slabs keeps two slabs' worth.
pub(super) fn capacity(class: Class) -> usize {
    let most_bytes = if class.has_slabs() { 2 * slab::SLAB_BYTES } else { 16 << 10 };
    (most_bytes / class.bytes()).min(64)
}

impl Lists {
    pub(super) fn new() -> Self {
        let lists = Self([const { Cell::new(null_mut()) }; _]);
        Class::all()
            .for_each(|class| lists.of(class).head.set(link_to(null_mut(), capacity(class))));
        lists
    }

    #[inline(always)]
    pub(super) fn of(&self, class: Class) -> List<'_> {
        // SAFETY: there is a list for every index.
        List { class, head: unsafe { self.0.get_unchecked(class.index()) } }
    }
}

/// The list for one class.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    class: Class,
    head: &'a Cell<*mut u8>,
}

impl List<'_> {
    #[inline(always)]
    pub(super) fn room(self) -> usize {
        self.head.get().addr() >> ADDRESS_BITS
    }

    #[inline(always)]
    pub(super) fn pop(self) -> Option<*mut u8> {
        let block = self.head.get().map_addr(|link| link & ADDRESS_MASK);
        if block.is_null() {
            return None;
        }
        // SAFETY: a listed block belongs to the list, and its first word is the link.
        unsafe {
            self.class.unpoison(block);
            self.head.set(block.cast::<*mut u8>().read_unaligned());
        }
        Some(block)
    }

    /// # Safety
    ///
    /// The list has room. The caller gives up `block`, which is of its class and has a tag.
    #[inline(always)]
    pub(super) unsafe fn push(self, block: *mut u8) {
        let rest = self.head.replace(link_to(block, self.room() - 1));
        // SAFETY: the block is ours now, and holds a word before its tag.
        unsafe {
            block.cast::<*mut u8>().write_unaligned(rest);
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
        let room = self.room() - blocks.len();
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
        let rest = self.head.replace(link_to(block, room));
        for (next, room) in blocks.zip(room + 1..) {
            write(std::mem::replace(&mut block, next), link_to(next, room));
        }
        write(block, rest);
    }
}
