//! The owners of larger blocks, kept outside them so that a power of two stays one.
//!
//! No two blocks start closer together than their size, so the address in units of a least size is
//! the key. There is a table for blocks from 512 bytes and one for blocks from 4 KiB. Each has two
//! levels, takes no lock, and costs 4 bytes for each unit of the address space that it is used for.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use memweir_tracker::hook::{self, Owner};

pub(crate) const LEAST_BLOCK_BYTES: usize = 1 << UNIT_BITS[0];

const UNIT_BITS: [u32; 2] = [9, 12];
/// A leaf covers 1 GiB.
const LEAF_BITS: u32 = 30;
/// Covers 48 bits. Linux maps nothing higher unless a program asks for it by address.
const LEAVES: usize = 1 << (48 - LEAF_BITS);

/// Each entry of a leaf is an owner's id plus one. Zero marks a block that was never charged.
pub(crate) struct OwnerMap {
    tables: [[AtomicPtr<AtomicU32>; LEAVES]; 2],
}

impl OwnerMap {
    pub(crate) const fn new() -> Self {
        Self { tables: [const { [const { AtomicPtr::new(null_mut()) }; LEAVES] }; 2] }
    }

    #[inline]
    fn entry(&self, block: *mut u8, size: usize, create: bool) -> Option<&AtomicU32> {
        let table = usize::from(size >= 1 << UNIT_BITS[1]);
        let slot = self.tables[table].get(block.addr() >> LEAF_BITS)?;
        let mut leaf = slot.load(Acquire);
        if leaf.is_null() && create {
            leaf = install_leaf(slot, size_of::<AtomicU32>() << (LEAF_BITS - UNIT_BITS[table]));
        }
        let index = (block.addr() % (1 << LEAF_BITS)) >> UNIT_BITS[table];
        // SAFETY: a leaf is a zeroed mapping with an entry for every index, and is never unmapped
        // once installed.
        (!leaf.is_null()).then(|| unsafe { &*leaf.add(index) })
    }

    /// Charges `bytes` for a new block of `size` to the current scope. If the kernel has no page
    /// left for the table, the block goes uncounted, both now and when it is freed.
    #[inline]
    pub(crate) fn charge(&self, block: *mut u8, size: usize, bytes: usize) {
        if let Some(entry) = self.entry(block, size, true) {
            // Whatever hands the block to another thread orders this store too.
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
        match self.entry(block, size, true) {
            Some(entry) => entry.store(hook::recharge(owner, old_bytes, bytes).0 + 1, Relaxed),
            None => hook::credit(owner, old_bytes),
        }
    }

    #[inline]
    pub(crate) fn owner(&self, block: *mut u8, size: usize) -> Option<Owner> {
        self.entry(block, size, false)?.load(Relaxed).checked_sub(1).map(Owner)
    }

    #[inline]
    pub(crate) fn credit(&self, block: *mut u8, size: usize, bytes: usize) {
        if let Some(owner) = self.owner(block, size) {
            hook::credit(owner, bytes);
        }
    }
}

#[cold]
fn install_leaf(slot: &AtomicPtr<AtomicU32>, bytes: usize) -> *mut AtomicU32 {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping, at an address of the kernel's choosing.
    let leaf = unsafe { libc::mmap(null_mut(), bytes, access, flags, -1, 0) };
    if leaf == libc::MAP_FAILED {
        return null_mut();
    }
    // SAFETY: the mapping just made. Huge pages would make all of a sparse table resident.
    unsafe { libc::madvise(leaf, bytes, libc::MADV_NOHUGEPAGE) };
    slot.compare_exchange(null_mut(), leaf.cast(), AcqRel, Acquire).map_or_else(
        |installed| {
            // SAFETY: another thread's leaf won, so nobody else has seen this one.
            unsafe { libc::munmap(leaf, bytes) };
            installed
        },
        |_| leaf.cast(),
    )
}
