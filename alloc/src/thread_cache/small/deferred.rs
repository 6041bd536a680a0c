//! Each thread's deferred frees: blocks whose tags are being prefetched.
//!
//! They are still charged, until some later frees push them out or the thread flushes.

use std::cell::Cell;
use std::ptr::NonNull;

use crate::owner_map::OWNER_BYTES;
use crate::prefetch::prefetch;
use crate::size_class::Class;

const BLOCKS: usize = 16;

type Block = (NonNull<u8>, Class);

struct Deferred {
    blocks: [Cell<Option<Block>>; BLOCKS],
    next: Cell<usize>,
}

thread_local! {
    static DEFERRED: Deferred =
        const { Deferred { blocks: [const { Cell::new(None) }; BLOCKS], next: Cell::new(0) } };
}

/// Defers `block` and prefetches its tag. Returns the oldest deferred block if that leaves no room.
#[inline(always)]
pub(super) fn exchange(block: *mut u8, class: Class) -> Option<Block> {
    prefetch(block.wrapping_add(class.bytes() - OWNER_BYTES));
    let block = NonNull::new(block).map(|block| (block, class));
    DEFERRED.with(|deferred| {
        let turn = deferred.next.replace(deferred.next.get().wrapping_add(1)) % BLOCKS;
        deferred.blocks[turn].replace(block)
    })
}

pub(super) fn take_all() -> impl Iterator<Item = Block> {
    (0..BLOCKS).filter_map(|turn| DEFERRED.with(|deferred| deferred.blocks[turn].take()))
}
