//! Small blocks: each thread keeps short lists of free ones, which pays for the counting.
//!
//! The classes are jemalloc's own, so a block's class size is its real size. A listed block has no
//! owner and counts as cached. Its first word links to the next.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr::null_mut;

use memweir_tracker::hook::{self, ThreadMeter};

use super::{OWNER_BYTES, tag, thread};
use crate::heap::Jemalloc;
use crate::owner_map::LEAST_BLOCK_BYTES;
use crate::poison::{poison, unpoison};
use crate::prefetch::prefetch;

const CLASS_BYTES: [u16; 29] = [
    8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896,
    1024, 1280, 1536, 1792, 2048, 2560, 3072, 3584, 4096,
];
const LARGEST_BYTES: usize = 4096;
const STEP_BYTES: usize = 8;

const WAITING_BLOCKS: usize = 16;
const LARGEST_WAITING_BYTES: usize = 256;

/// A list holds at most 64 blocks and 16 KiB, so a thread keeps at most 360 KiB.
fn list_capacity(class_bytes: u16) -> u32 {
    (16384 / u32::from(class_bytes)).min(64)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Class {
    bytes: u16,
    index: u16,
}

const NO_CLASS: Class = Class { bytes: 0, index: 0 };

/// The class for each 8 bytes that a block's tag can end in. From 512 bytes, the step just past a
/// class has none: there the tag alone would cost a quarter more, so the owner map is used.
static CLASSES: [Class; LARGEST_BYTES / STEP_BYTES] = {
    let mut classes = [NO_CLASS; LARGEST_BYTES / STEP_BYTES];
    let (mut step, mut index) = (0, 0);
    while step < classes.len() {
        let is_past = step * STEP_BYTES == CLASS_BYTES[index] as usize;
        index += is_past as usize;
        if !is_past || step * STEP_BYTES < LEAST_BLOCK_BYTES {
            classes[step] = Class { bytes: CLASS_BYTES[index], index: index as u16 };
        }
        step += 1;
    }
    classes
};

struct List {
    head: Cell<*mut u8>,
    /// How many more it may take. Zero, with no head, while the thread has no meter.
    room: Cell<u32>,
}

thread_local! {
    static LISTS: [List; CLASS_BYTES.len()] = const {
        [const { List { head: Cell::new(null_mut()), room: Cell::new(0) } }; CLASS_BYTES.len()]
    };
    /// Freed blocks whose tags are on their way into the cache. They are still charged.
    static WAITING: [Cell<(*mut u8, Class)>; WAITING_BLOCKS] =
        const { [const { Cell::new((null_mut(), NO_CLASS)) }; WAITING_BLOCKS] };
    static NEXT_WAITING: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
///
/// One of the calling thread's lists has a block, or room for one.
#[inline(always)]
unsafe fn meter() -> ThreadMeter {
    // SAFETY: the lists are opened after the meter is set, and emptied and closed before it goes.
    unsafe { thread::meter().unwrap_unchecked() }
}

impl Class {
    #[inline(always)]
    pub(super) fn of(layout: Layout) -> Option<Self> {
        // Only the 8-byte class is aligned to less than 16, and the `max` steps over it.
        let last_byte = (layout.size() + OWNER_BYTES - 1).max(layout.align() - 1);
        let class = *CLASSES.get(last_byte / STEP_BYTES)?;
        (layout.align() <= 16 && class.bytes != 0).then_some(class)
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

    /// The reference leaves `with`, because a larger closure would keep that from being inlined.
    #[inline(always)]
    fn list(&self) -> &List {
        // SAFETY: every `Class` is made from an index of `CLASS_BYTES`. The lists have no
        // destructor, so they last as long as the thread, which a `&List` cannot leave.
        unsafe { &*LISTS.with(|lists| lists.as_ptr()).add(self.index.into()) }
    }

    #[inline(always)]
    fn pop(self) -> Option<*mut u8> {
        let list = self.list();
        let block = Some(list.head.get()).filter(|block| !block.is_null())?;
        // SAFETY: a listed block belongs to this thread, and its first word is the link.
        unsafe {
            unpoison(block, self.bytes());
            list.head.set(block.cast::<*mut u8>().read());
        }
        list.room.set(list.room.get() + 1);
        Some(block)
    }

    #[inline(always)]
    pub(super) fn alloc(self) -> *mut u8 {
        let Some(block) = self.pop() else { return self.alloc_from_heap() };
        // SAFETY: the list had the block. Its tag is its last word, aligned because its size is.
        unsafe {
            let meter = meter();
            tag(block, self.bytes()).write(meter.owner());
            meter.reuse(self.bytes());
        }
        block
    }

    #[inline(never)]
    fn alloc_from_heap(self) -> *mut u8 {
        thread::attach::<Jemalloc>();
        // SAFETY: the layout is not empty, and the new block is of this class.
        unsafe {
            let block = Jemalloc.alloc(self.layout());
            if !block.is_null() {
                tag(block, self.bytes()).write(hook::charge(self.bytes()));
            }
            block
        }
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
            let tag = tag(block, self.bytes());
            tag.write(hook::recharge(tag.read(), self.bytes(), self.bytes()));
        }
    }

    /// # Safety
    ///
    /// The caller gives up `block`, which `alloc` of this class returned.
    #[inline(always)]
    pub(super) unsafe fn dealloc(self, block: *mut u8) {
        let list = self.list();
        // SAFETY: `alloc` wrote the tag. The block is ours now, and holds an aligned word. A list
        // with room has a meter.
        unsafe {
            let Some(room) = list.room.get().checked_sub(1) else {
                return self.dealloc_to_heap(block);
            };
            let owner = tag(block, self.bytes()).read();
            block.cast::<*mut u8>().write(list.head.replace(block));
            poison(block, self.bytes());
            list.room.set(room);
            meter().keep(owner, self.bytes());
        }
    }

    /// A full list means that many blocks are being freed, and those are seldom in the cache. So
    /// the tag is only prefetched, and read some frees later.
    #[inline(never)]
    unsafe fn dealloc_to_heap(self, block: *mut u8) {
        let may_wait = |meter: ThreadMeter| {
            self.bytes() <= LARGEST_WAITING_BYTES && meter.may_put_off(free_waiting)
        };
        if !thread::meter().is_some_and(may_wait) {
            thread::attach::<Jemalloc>();
            // SAFETY: as for `dealloc`.
            return unsafe { self.free(block) };
        }
        prefetch(block.wrapping_add(self.bytes() - OWNER_BYTES));
        let turn = NEXT_WAITING.replace((NEXT_WAITING.get() + 1) % WAITING_BLOCKS) % WAITING_BLOCKS;
        let (older, class) = WAITING.with(|waiting| waiting[turn].replace((block, self)));
        if !older.is_null() {
            // SAFETY: an earlier call was given it, with this class.
            unsafe { class.free(older) };
        }
    }

    #[inline(always)]
    unsafe fn free(self, block: *mut u8) {
        // SAFETY: `alloc` wrote the tag, and jemalloc gave this block for this layout.
        unsafe {
            hook::credit(tag(block, self.bytes()).read(), self.bytes());
            Jemalloc.dealloc(block, self.layout());
        }
    }
}

fn free_waiting() {
    for turn in 0..WAITING_BLOCKS {
        let (block, class) = WAITING.with(|waiting| waiting[turn].replace((null_mut(), NO_CLASS)));
        if !block.is_null() {
            // SAFETY: `dealloc_to_heap` was given it, with this class.
            unsafe { class.free(block) };
        }
    }
}

fn all_classes() -> impl Iterator<Item = Class> {
    CLASS_BYTES.into_iter().zip(0..).map(|(bytes, index)| Class { bytes, index })
}

/// Lets the calling thread's lists, which are empty, take blocks or not.
pub(super) fn set_lists_open(is_open: bool) {
    for class in all_classes() {
        class.list().room.set(if is_open { list_capacity(class.bytes) } else { 0 });
    }
}

/// Gives the calling thread's free blocks back to jemalloc.
pub(super) fn empty_lists() {
    for class in all_classes() {
        while let Some(block) = class.pop() {
            // SAFETY: the list had the block, which jemalloc gave for this layout.
            unsafe {
                meter().discard(class.bytes());
                Jemalloc.dealloc(block, class.layout());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::Heap;

    #[test]
    fn a_class_is_the_size_that_jemalloc_really_gives() {
        let real_bytes = |size| Jemalloc.block_bytes(Layout::from_size_align(size, 1).unwrap());
        for size in 1..=LARGEST_BYTES {
            match Class::of(Layout::from_size_align(size, 1).unwrap()) {
                Some(class) => {
                    assert_eq!(class.bytes(), real_bytes(size + OWNER_BYTES));
                    assert!(size < LEAST_BLOCK_BYTES || class.bytes() == real_bytes(size));
                }
                None => assert!(size + OWNER_BYTES > LEAST_BLOCK_BYTES, "{size}"),
            }
        }
    }

    #[test]
    fn a_thread_keeps_at_most_360_kib() {
        let bytes: u32 =
            CLASS_BYTES.iter().map(|&bytes| u32::from(bytes) * list_capacity(bytes)).sum();
        assert!(bytes <= 360 << 10, "{bytes}");
    }
}
