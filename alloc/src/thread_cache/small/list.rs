//! Each thread's free lists. They are faster than the heap's own, which makes up for the counting.
//!
//! A listed block is poisoned. Its first word links to the next, and it keeps its last tag.

use std::cell::Cell;
use std::ptr::null_mut;

use memweir_tracker::hook::ThreadCounters;

use super::tag::Tag;
use crate::size_class::Class;
use crate::slab;

/// All that the fast paths use, in one thread-local. Separate arrays save a multiplication.
struct Lists {
    counters: Cell<Option<ThreadCounters>>,
    heads: [Cell<*mut u8>; Class::COUNT],
    /// How many more blocks each list may take. A thread that is not attached has no room and no head.
    rooms: [Cell<u32>; Class::COUNT],
}

thread_local! {
    static LISTS: Lists = const {
        Lists {
            counters: Cell::new(None),
            heads: [const { Cell::new(null_mut()) }; Class::COUNT],
            rooms: [const { Cell::new(0) }; Class::COUNT],
        }
    };
}

/// At most 64 blocks and 16 KiB. A class with slabs needs room only for one batch from a slab.
pub(super) fn capacity(class: Class) -> usize {
    let most_bytes = if class.has_slabs() { slab::MOST_BYTES } else { 16 << 10 };
    (most_bytes / class.bytes()).min(64)
}

/// Lets the calling thread's lists take blocks for as long as they have counters.
///
/// # Safety
///
/// The lists are empty.
pub(crate) unsafe fn set_counters(counters: Option<ThreadCounters>) {
    LISTS.with(|lists| lists.counters.set(counters));
    for class in Class::all() {
        List::of(class).room.set(counters.map_or(0, |_| capacity(class) as u32));
    }
}

/// The calling thread's list for one class.
#[derive(Clone, Copy)]
pub(super) struct List {
    class: Class,
    counters: &'static Cell<Option<ThreadCounters>>,
    head: &'static Cell<*mut u8>,
    room: &'static Cell<u32>,
}

impl List {
    /// The reference leaves `with`, because a larger closure would keep that from being inlined.
    #[inline(always)]
    pub(super) fn of(class: Class) -> Self {
        // SAFETY: there is a list for every index. The lists have no destructor, so they last as
        // long as the thread, which a reference to a `Cell` cannot leave.
        unsafe {
            let Lists { counters, heads, rooms } = &*LISTS.with(std::ptr::from_ref);
            let index = class.index();
            Self {
                class,
                counters,
                head: heads.get_unchecked(index),
                room: rooms.get_unchecked(index),
            }
        }
    }

    #[inline(always)]
    pub(super) fn room(self) -> usize {
        self.room.get() as usize
    }

    /// # Safety
    ///
    /// The list has a block, or room for one.
    #[inline(always)]
    pub(super) unsafe fn counters(self) -> ThreadCounters {
        // SAFETY: a list has neither while the thread has no counters.
        unsafe { self.counters.get().unwrap_unchecked() }
    }

    #[inline(always)]
    pub(super) fn pop(self) -> Option<*mut u8> {
        let block = Some(self.head.get()).filter(|block| !block.is_null())?;
        // SAFETY: a listed block belongs to this thread, and its first word is the link.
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
