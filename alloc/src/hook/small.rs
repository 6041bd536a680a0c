//! Small blocks: each thread keeps short lists of free ones, which pays for the counting.
//!
//! The classes are jemalloc's own, so a block's class size is its real size. A listed block has no
//! owner and counts as cached. Its first word links to the next.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::null_mut;

use memweir_tracker::hook;

use super::{OWNER_BYTES, tag, thread};
use crate::heap::Jemalloc;
use crate::poison::{poison, unpoison};

const CLASS_BYTES: [u16; 17] =
    [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512];
const LARGEST_BYTES: usize = 512;
const STEP_BYTES: usize = 8;

/// A list holds at most 64 blocks and 8 KiB, so a thread keeps at most 100 KiB.
const fn list_capacity(class_bytes: u16) -> u32 {
    if class_bytes <= 128 { 64 } else { 8192 / class_bytes as u32 }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    bytes: u16,
    index: u16,
}

/// The class of each multiple of 8 bytes.
const CLASSES: [Class; LARGEST_BYTES / STEP_BYTES] = {
    let mut classes = [Class { bytes: 0, index: 0 }; LARGEST_BYTES / STEP_BYTES];
    let (mut step, mut index) = (0, 0);
    while step < classes.len() {
        index += ((step + 1) * STEP_BYTES > CLASS_BYTES[index] as usize) as usize;
        classes[step] = Class { bytes: CLASS_BYTES[index], index: index as u16 };
        step += 1;
    }
    classes
};

struct List {
    head: Cell<*mut u8>,
    /// How many more it may take. Zero while the thread has no exit hook to empty it.
    room: Cell<u32>,
}

thread_local! {
    static LISTS: [List; CLASS_BYTES.len()] =
        const { [const { List { head: Cell::new(null_mut()), room: Cell::new(0) } }; CLASS_BYTES.len()] };
}

impl Class {
    #[inline(always)]
    pub(super) fn of(layout: Layout) -> Option<Self> {
        // Only the 8-byte class is aligned to less than 16, and the `|` steps over it.
        let last_byte = (layout.size() + OWNER_BYTES - 1) | (layout.align() - 1);
        (layout.align() <= 16 && last_byte < LARGEST_BYTES).then(|| CLASSES[last_byte / STEP_BYTES])
    }

    #[inline(always)]
    fn bytes(self) -> usize {
        self.bytes.into()
    }

    /// jemalloc aligns a block of 16 bytes or more to 16 unasked.
    #[inline(always)]
    fn layout(self) -> Layout {
        // SAFETY: a small size and a power of two.
        unsafe { Layout::from_size_align_unchecked(self.bytes(), 1) }
    }

    #[inline(always)]
    fn with_list<R>(self, use_it: impl FnOnce(&List) -> R) -> R {
        // SAFETY: every `Class` is made from an index of `CLASS_BYTES`.
        LISTS.with(|lists| use_it(unsafe { lists.get_unchecked(usize::from(self.index)) }))
    }

    #[inline(always)]
    fn pop(self) -> Option<*mut u8> {
        self.with_list(|list| {
            let block = Some(list.head.get()).filter(|block| !block.is_null())?;
            // SAFETY: a listed block belongs to this thread, and its first word is the link.
            unsafe {
                unpoison(block, self.bytes());
                list.head.set(block.cast::<*mut u8>().read());
            }
            list.room.set(list.room.get() + 1);
            hook::add_thread_cached(-(self.bytes() as isize));
            Some(block)
        })
    }

    #[inline(always)]
    pub(super) fn alloc(self) -> *mut u8 {
        match self.pop() {
            // SAFETY: a block of this class that nobody else has.
            Some(block) => unsafe { self.charge(block) },
            None => self.alloc_from_heap(),
        }
    }

    #[inline(never)]
    fn alloc_from_heap(self) -> *mut u8 {
        thread::attach::<Jemalloc>();
        // SAFETY: the layout is not empty, and the new block is of this class.
        unsafe {
            let block = Jemalloc.alloc(self.layout());
            if block.is_null() { block } else { self.charge(block) }
        }
    }

    /// # Safety
    ///
    /// The caller owns `block`, which is of this class.
    #[inline(always)]
    unsafe fn charge(self, block: *mut u8) -> *mut u8 {
        // SAFETY: the tag is the block's last word, and aligned because the class size is.
        unsafe { tag(block, self.bytes()).write(hook::charge(self.bytes())) };
        block
    }

    /// Moves a live block to the current scope.
    ///
    /// # Safety
    ///
    /// The caller owns `block`, which `alloc` of this class returned.
    #[inline]
    pub(super) unsafe fn adopt(self, block: *mut u8) {
        // SAFETY: `alloc` wrote the tag.
        unsafe {
            hook::credit(tag(block, self.bytes()).read(), self.bytes());
            self.charge(block);
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which `alloc` of this class returned.
    #[inline(always)]
    pub(super) unsafe fn dealloc(self, block: *mut u8) {
        // SAFETY: `alloc` wrote the tag.
        let owner = unsafe { tag(block, self.bytes()).read() };
        self.with_list(|list| match list.room.get().checked_sub(1) {
            Some(room) => {
                // SAFETY: the block is ours now, and holds an aligned word.
                unsafe {
                    block.cast::<*mut u8>().write(list.head.replace(block));
                    poison(block, self.bytes());
                }
                list.room.set(room);
                hook::add_thread_cached(self.bytes() as isize);
                hook::credit(owner, self.bytes());
            }
            // SAFETY: as for this function.
            None => unsafe { self.dealloc_to_heap(block, owner) },
        });
    }

    #[inline(never)]
    unsafe fn dealloc_to_heap(self, block: *mut u8, owner: hook::Owner) {
        thread::attach::<Jemalloc>();
        hook::credit(owner, self.bytes());
        // SAFETY: jemalloc gave this block for this layout.
        unsafe { Jemalloc.dealloc(block, self.layout()) }
    }
}

fn all_classes() -> impl Iterator<Item = Class> {
    CLASS_BYTES.into_iter().zip(0..).map(|(bytes, index)| Class { bytes, index })
}

pub(super) fn open_thread_cache() {
    all_classes()
        .for_each(|class| class.with_list(|list| list.room.set(list_capacity(class.bytes))));
}

/// Gives the calling thread's free blocks back to jemalloc.
pub(crate) fn empty_thread_cache() {
    for class in all_classes() {
        while let Some(block) = class.pop() {
            // SAFETY: jemalloc gave this block for this layout, and it is in no list now.
            unsafe { Jemalloc.dealloc(block, class.layout()) };
        }
    }
}

pub(super) fn close_thread_cache() {
    empty_thread_cache();
    all_classes().for_each(|class| class.with_list(|list| list.room.set(0)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::Heap;

    #[test]
    fn a_class_is_the_size_that_jemalloc_really_gives() {
        for size in 1..=LARGEST_BYTES {
            let class = Class::of(Layout::from_size_align(size, 1).unwrap());
            let real_bytes =
                Jemalloc.block_bytes(Layout::from_size_align(size + OWNER_BYTES, 1).unwrap());
            assert_eq!(
                class.map(Class::bytes),
                Some(real_bytes).filter(|&bytes| bytes <= LARGEST_BYTES)
            );
        }
    }

    #[test]
    fn a_thread_keeps_at_most_100_kib() {
        let bytes: u32 =
            CLASS_BYTES.iter().map(|&bytes| u32::from(bytes) * list_capacity(bytes)).sum();
        assert!(bytes <= 100 << 10, "{bytes}");
    }
}
