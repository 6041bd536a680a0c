//! Each thread's freed blocks that found its list full, and wait to go back to their slabs together.
//!
//! Such blocks are seldom in the processor's cache, so an outbox never touches them.

use std::cell::Cell;
use std::ptr::null_mut;

use super::Class;

pub(super) const MOST_BLOCKS: usize = 32;
pub(super) const MOST_BYTES: usize = 2048;

pub(super) struct Outbox {
    len: Cell<usize>,
    blocks: Cell<[*mut u8; MOST_BLOCKS]>,
}

thread_local! {
    static OUTBOXES: [Outbox; Class::WITH_SLABS] = const {
        [const { Outbox { len: Cell::new(0), blocks: Cell::new([null_mut(); MOST_BLOCKS]) } };
            Class::WITH_SLABS]
    };
}

impl Outbox {
    /// Only a class with slabs has one.
    #[inline(always)]
    pub(super) fn of<'a>(class: Class) -> Option<&'a Self> {
        // SAFETY: the outboxes have no destructor, so they last as long as the thread, which an
        // `&Outbox` cannot leave.
        unsafe { &*OUTBOXES.with(std::ptr::from_ref) }.get(class.index())
    }

    /// Adds a block, and says whether the outbox must be emptied before the next.
    #[inline(always)]
    #[must_use]
    pub(super) fn push(&self, class: Class, block: *mut u8) -> bool {
        let len = self.len.get() + 1;
        self.blocks.as_array_of_cells()[(len - 1) % MOST_BLOCKS].set(block);
        self.len.set(len);
        len == MOST_BLOCKS || (len + 1) * class.bytes() > MOST_BYTES
    }

    #[inline(always)]
    pub(super) fn take_all(&self) -> impl ExactSizeIterator<Item = *mut u8> + use<> {
        self.blocks.get().into_iter().take(self.len.take())
    }
}
