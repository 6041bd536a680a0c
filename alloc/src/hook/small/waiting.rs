//! Each thread's freed blocks whose tags are on their way into the processor's cache.
//!
//! They are still charged, until some later frees push them out or the thread flushes.

use std::cell::Cell;
use std::ptr::NonNull;

use super::Class;
use crate::hook::OWNER_BYTES;
use crate::prefetch::prefetch;

const BLOCKS: usize = 16;

type Block = (NonNull<u8>, Class);

struct Ring {
    blocks: [Cell<Option<Block>>; BLOCKS],
    next: Cell<usize>,
}

thread_local! {
    static RING: Ring =
        const { Ring { blocks: [const { Cell::new(None) }; BLOCKS], next: Cell::new(0) } };
}

/// Starts to load the tag of `block`, and returns the block that has waited longest in its place.
#[inline(always)]
pub(super) fn exchange(block: *mut u8, class: Class) -> Option<Block> {
    prefetch(block.wrapping_add(class.bytes() - OWNER_BYTES));
    let block = NonNull::new(block).map(|block| (block, class));
    RING.with(|ring| {
        let turn = ring.next.replace(ring.next.get().wrapping_add(1)) % BLOCKS;
        ring.blocks[turn].replace(block)
    })
}

pub(super) fn take_all() -> impl Iterator<Item = Block> {
    (0..BLOCKS).filter_map(|turn| RING.with(|ring| ring.blocks[turn].take()))
}
