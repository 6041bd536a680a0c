//! Each thread's free lists. They are faster than the heap's own, which makes up for the counting.
//!
//! A list is a stack of pointers, so neither a push nor a pop touches the block, which may be cold.
//! A listed block is poisoned.

use std::cell::Cell;
use std::slice;

use memmap2::MmapRaw;

use crate::os;
use crate::size_class::Class;
use crate::slab::SLAB_BYTES;

type Slot = *mut *mut u8;

/// The slots from `bottom` to before `top` hold blocks, oldest first. Those from there to `end` are free.
#[repr(align(32))]
struct Stack {
    top: Cell<Slot>,
    bottom: Slot,
    end: Slot,
}

#[repr(C)]
pub(super) struct Lists {
    stacks: [Stack; Class::COUNT],
    slots: MmapRaw,
}

/// A class with slabs has room for all that one slab gives at a time, and as many frees.
pub(super) fn capacity(class: Class) -> usize {
    if class.has_slabs() {
        (2 * SLAB_BYTES / class.bytes()).min(128)
    } else if class.is_large() {
        8
    } else {
        (16 << 10) / class.bytes()
    }
}

impl Lists {
    pub(super) fn new() -> Option<Self> {
        let slots = os::map(Class::all().map(capacity).sum::<usize>() * size_of::<Slot>(), false)?;
        let mut end: Slot = slots.as_mut_ptr().cast();
        let stacks = std::array::from_fn(|index| {
            let bottom = end;
            end = end.wrapping_add(capacity(Class::at(index)));
            Stack { top: Cell::new(bottom), bottom, end }
        });
        Some(Self { stacks, slots })
    }

    #[inline(always)]
    pub(super) fn of(&self, class: Class) -> List<'_> {
        // SAFETY: there is a stack for every index.
        List { class, stack: unsafe { self.stacks.get_unchecked(class.index()) } }
    }

    /// Hands every block to `give_back`, and returns the pages of the slots to the kernel.
    pub(super) fn empty(&self, give_back: impl Fn(Class, &[*mut u8])) {
        for class in Class::all() {
            self.of(class).take_oldest(usize::MAX, |blocks| give_back(class, blocks));
        }
        // SAFETY: every list is empty, and a slot is written before it is read.
        unsafe { os::discard(&self.slots) };
    }
}

/// The list for one class.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    class: Class,
    stack: &'a Stack,
}

impl List<'_> {
    #[inline(always)]
    pub(super) fn is_empty(self) -> bool {
        self.stack.top.get() == self.stack.bottom
    }

    #[inline(always)]
    pub(super) fn is_full(self) -> bool {
        self.stack.top.get() == self.stack.end
    }

    #[inline(always)]
    pub(super) fn pop(self) -> Option<*mut u8> {
        // SAFETY: the slot under the top holds a block of this class, which is now the caller's.
        (!self.is_empty()).then(|| unsafe {
            let top = self.stack.top.get().sub(1);
            let block = top.read();
            self.stack.top.set(top);
            self.class.unpoison(block);
            block
        })
    }

    /// # Safety
    ///
    /// The list is not full. The caller gives up `block`, which is of its class.
    #[inline(always)]
    pub(super) unsafe fn push(self, block: *mut u8) {
        let top = self.stack.top.get();
        // SAFETY: as for this function, so the top is one of this list's slots.
        unsafe {
            self.class.poison(block);
            top.write(block);
            self.stack.top.set(top.add(1));
        }
    }

    /// Lists `blocks` so that they come off in the same order.
    ///
    /// # Safety
    ///
    /// The list has room for `count`, which is the number of `blocks`. The caller gives them up. They
    /// are poisoned, and of its class.
    #[inline(always)]
    pub(super) unsafe fn fill(self, blocks: impl Iterator<Item = *mut u8>, count: usize) {
        // SAFETY: as for this function, so each slot is between the old top and the end.
        unsafe {
            let top = self.stack.top.get().add(count);
            blocks.zip(1..).for_each(|(block, depth)| top.sub(depth).write(block));
            self.stack.top.set(top);
        }
    }

    /// Hands up to `count` poisoned blocks to `give_back`, which must not use the list.
    #[inline(always)]
    pub(super) fn take_oldest(self, count: usize, give_back: impl FnOnce(&[*mut u8])) {
        let Stack { top, bottom, .. } = self.stack;
        // SAFETY: every slot from the bottom to before the top holds a block.
        unsafe {
            let len = top.get().offset_from_unsigned(*bottom);
            let (count, kept) = (count.min(len), len.saturating_sub(count));
            give_back(slice::from_raw_parts(*bottom, count));
            bottom.copy_from(bottom.add(count), kept);
            top.set(bottom.add(kept));
        }
    }
}
