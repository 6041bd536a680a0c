//! The owners of larger blocks, kept outside them so that a power of two stays one.
//!
//! No two blocks start closer together than their size, so the address in units of a least size is
//! the key. There is a table for blocks from 512 bytes and one for blocks from 4 KiB. Each costs
//! 4 bytes for each unit of the address space that it is used for.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use memweir_tracker::hook::{self, Owner};

use crate::page_map::PageMap;

/// The size of a tag, which keeps a smaller block's owner inside the block.
pub(crate) const OWNER_BYTES: usize = size_of::<Owner>();
pub(crate) const LEAST_BLOCK_BYTES: usize = 512;
const LARGE_BLOCK_BYTES: usize = 4096;

/// Each entry is an owner's id plus one. Zero marks a block that was never charged.
pub(crate) struct OwnerMap {
    small: PageMap<AtomicU32, { LEAST_BLOCK_BYTES.ilog2() }>,
    large: PageMap<AtomicU32, { LARGE_BLOCK_BYTES.ilog2() }>,
}

impl OwnerMap {
    pub(crate) const fn new() -> Self {
        Self { small: PageMap::new(), large: PageMap::new() }
    }

    #[inline(always)]
    fn entry(&self, block: *mut u8, size: usize) -> Option<&AtomicU32> {
        match size < LARGE_BLOCK_BYTES {
            true => self.small.get_or_create(block),
            false => self.large.get_or_create(block),
        }
    }

    /// Charges `bytes` for a new block of `size` to the current scope. If the kernel has no page
    /// left for the table, the block goes uncounted, both now and when it is freed.
    #[inline(always)]
    pub(crate) fn charge(&self, block: *mut u8, size: usize, bytes: usize) {
        if let Some(entry) = self.entry(block, size) {
            // Another thread reads this only after the program has passed it the block.
            entry.store(hook::charge(bytes).0 + 1, Relaxed);
        }
    }

    /// [`charge`](Self::charge) for a block that `owner` was charged `old_bytes` for until it was resized.
    pub(crate) fn recharge(
        &self,
        block: *mut u8,
        size: usize,
        owner: Owner,
        old_bytes: usize,
        bytes: usize,
    ) {
        match self.entry(block, size) {
            Some(entry) => entry.store(hook::recharge(owner, old_bytes, bytes).0 + 1, Relaxed),
            None => hook::credit(owner, old_bytes),
        }
    }

    /// For a live block whose size is also its charge.
    #[cfg(feature = "jemalloc")]
    #[inline(never)]
    pub(crate) fn move_to_current_scope(&self, block: *mut u8, bytes: usize) {
        if let Some(owner) = self.owner(block, bytes).filter(|&owner| !hook::is_current(owner)) {
            self.recharge(block, bytes, owner, bytes, bytes);
        }
    }

    #[inline]
    pub(crate) fn owner(&self, block: *mut u8, size: usize) -> Option<Owner> {
        self.entry(block, size)?.load(Relaxed).checked_sub(1).map(Owner)
    }

    #[inline]
    pub(crate) fn credit(&self, block: *mut u8, size: usize, bytes: usize) {
        if let Some(owner) = self.owner(block, size) {
            hook::credit(owner, bytes);
        }
    }
}
