//! The owners of blocks of 4 KiB and more, kept outside them so that a power of two stays one.
//!
//! No two such blocks start in the same 4 KiB of address space, so that is the key. It is a
//! two-level table, takes no lock, and costs a thousandth of the address space in use.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use memweir_tracker::hook::{self, Owner};

pub(crate) const LEAST_BLOCK_BYTES: usize = 1 << GRANULE_BITS;

const GRANULE_BITS: u32 = 12;
const LEAF_ENTRIES: usize = 1 << 18;
/// Covers 48 bits. Linux maps nothing higher unless a program asks for it by address.
const LEAVES: usize = 1 << 18;

/// Each entry is an owner's id plus one. Zero marks a block that was never charged.
type Leaf = [AtomicU32; LEAF_ENTRIES];

pub(crate) struct OwnerMap {
    leaves: [AtomicPtr<Leaf>; LEAVES],
}

impl OwnerMap {
    pub(crate) const fn new() -> Self {
        Self { leaves: [const { AtomicPtr::new(null_mut()) }; LEAVES] }
    }

    #[inline]
    fn entry(&self, block: *mut u8, create: bool) -> Option<&AtomicU32> {
        let granule = block.addr() >> GRANULE_BITS;
        let slot = self.leaves.get(granule / LEAF_ENTRIES)?;
        let mut leaf = slot.load(Acquire);
        if leaf.is_null() && create {
            leaf = install_leaf(slot);
        }
        // SAFETY: a leaf is a zeroed mapping of the right size, and is never unmapped once installed.
        unsafe { leaf.as_ref() }.map(|leaf| &leaf[granule % LEAF_ENTRIES])
    }

    /// Charges a new block to the current scope. If the kernel has no page left for the table, the
    /// block goes uncounted, both now and when it is freed.
    #[inline]
    pub(crate) fn charge(&self, block: *mut u8, bytes: usize) {
        if let Some(entry) = self.entry(block, true) {
            // Whatever hands the block to another thread orders this store too.
            entry.store(hook::charge(bytes).0 + 1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn owner(&self, block: *mut u8) -> Option<Owner> {
        self.entry(block, false)?.load(Relaxed).checked_sub(1).map(Owner)
    }

    #[inline]
    pub(crate) fn credit(&self, block: *mut u8, bytes: usize) {
        if let Some(owner) = self.owner(block) {
            hook::credit(owner, bytes);
        }
    }
}

#[cold]
fn install_leaf(slot: &AtomicPtr<Leaf>) -> *mut Leaf {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping, at an address of the kernel's choosing.
    let leaf = unsafe { libc::mmap(null_mut(), size_of::<Leaf>(), access, flags, -1, 0) };
    if leaf == libc::MAP_FAILED {
        return null_mut();
    }
    // SAFETY: the mapping just made. Huge pages would make all of a sparse table resident.
    unsafe { libc::madvise(leaf, size_of::<Leaf>(), libc::MADV_NOHUGEPAGE) };
    slot.compare_exchange(null_mut(), leaf.cast(), AcqRel, Acquire).map_or_else(
        |installed| {
            // SAFETY: another thread's leaf won, so nobody else has seen this one.
            unsafe { libc::munmap(leaf, size_of::<Leaf>()) };
            installed
        },
        |_| leaf.cast(),
    )
}
