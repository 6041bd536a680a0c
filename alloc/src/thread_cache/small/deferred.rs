//! Each thread's deferred frees: blocks whose tags have not been read yet.
//!
//! They stay charged until there is no room for the next, or the thread flushes. Only their own
//! thread uses them, so deferring a free needs no lock. A deferred block is poisoned.

use std::cell::Cell;
use std::ptr::null_mut;

use crate::prefetch::prefetch;
use crate::size_class::{Class, LARGEST_TAGGED_BYTES};

/// One block of any class. The frees may be those of a task with a small limit, which cannot claim them.
const MOST_BYTES: usize = LARGEST_TAGGED_BYTES;
const MOST_BLOCKS: usize = 32;
/// The least room that a block takes, so that one test bounds both bytes and blocks.
const LEAST_BYTES: usize = MOST_BYTES / MOST_BLOCKS;

type Block = (*mut u8, Class);

#[repr(C)]
struct Deferred {
    /// Zero while no free may be deferred.
    room_bytes: Cell<usize>,
    len: Cell<usize>,
    blocks: [Cell<Block>; MOST_BLOCKS],
}

thread_local! {
    static DEFERRED: Deferred = const {
        let blocks = [const { Cell::new((null_mut(), Class::at(0))) }; _];
        Deferred { room_bytes: Cell::new(0), len: Cell::new(0), blocks }
    };
}

/// Defers `block`, if there is room.
///
/// # Safety
///
/// The caller owns `block`, which is of this class and has a tag. It gives it up if this is true.
#[inline(always)]
pub(super) unsafe fn try_push(block: *mut u8, class: Class) -> bool {
    let bytes = class.bytes().max(LEAST_BYTES);
    let Some(room_bytes) = DEFERRED.with(|it| it.room_bytes.get()).checked_sub(bytes) else {
        return false;
    };
    // SAFETY: as for this function.
    unsafe { class.poison(block) };
    DEFERRED.with(|it| {
        it.room_bytes.set(room_bytes);
        it.blocks[it.len.replace(it.len.get() + 1) % MOST_BLOCKS].set((block, class));
    });
    true
}

/// Starts to defer. Nothing may be deferred now.
#[inline(always)]
pub(super) fn open() {
    DEFERRED.with(|it| it.room_bytes.set(MOST_BYTES));
}

/// Stops deferring, and gives the blocks, oldest first. The caller uses them up before [`open`].
///
/// All their tags start to load here, so that the misses overlap. A prefetch in each free would hold
/// that free up for its page walk.
#[inline(always)]
pub(super) fn take_all() -> impl Iterator<Item = Block> {
    DEFERRED.with(|it| it.room_bytes.set(0));
    let len = DEFERRED.with(|it| it.len.take()).min(MOST_BLOCKS);
    let blocks = (0..len).map(|place| DEFERRED.with(|it| it.blocks[place].get()));
    blocks.clone().for_each(|(block, class)| prefetch(class.tag(block).cast()));
    blocks
}
