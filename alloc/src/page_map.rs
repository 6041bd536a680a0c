//! A page map: a radix table with an entry for each unit of the address space.
//!
//! It has two levels and takes no lock. Only the pages of entries that were written are resident.

use std::ops::Range;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use crate::os;

/// A leaf covers 8 GiB. With smaller ones, the static top levels together would span a huge page.
const LEAF_BITS: u32 = 33;
/// Covers 48 bits. Linux maps nothing higher unless a program asks for it by address.
const LEAVES: usize = 1 << (48 - LEAF_BITS);

/// # Safety
///
/// Zeroed bytes are a valid value, and its alignment is at most a page.
pub(crate) unsafe trait Entry: Sync {}

// SAFETY: zero is a number.
unsafe impl Entry for AtomicU32 {}
// SAFETY: zero is the null pointer.
unsafe impl<T> Entry for AtomicPtr<T> {}

/// Entries start as zero. Addresses that differ only in their low `UNIT_BITS` share one.
pub(crate) struct PageMap<T, const UNIT_BITS: u32> {
    leaves: [AtomicPtr<T>; LEAVES],
}

impl<T: Entry, const UNIT_BITS: u32> PageMap<T, UNIT_BITS> {
    pub(crate) const fn new() -> Self {
        Self { leaves: [const { AtomicPtr::new(null_mut()) }; LEAVES] }
    }

    /// The entry for `address`, if its leaf exists.
    #[inline]
    pub(crate) fn get(&self, address: *mut u8) -> Option<&T> {
        let leaf = self.leaves.get(address.addr() >> LEAF_BITS)?.load(Acquire);
        let index = (address.addr() % (1 << LEAF_BITS)) >> UNIT_BITS;
        // SAFETY: a leaf is a zeroed mapping with an entry for every index, and is never unmapped
        // once installed.
        (!leaf.is_null()).then(|| unsafe { &*leaf.add(index) })
    }

    /// # Safety
    ///
    /// The entry for `address` was created before this call.
    #[cfg(feature = "jemalloc")]
    #[inline(always)]
    pub(crate) unsafe fn get_existing(&self, address: *mut u8) -> &T {
        // SAFETY: a leaf is never removed.
        unsafe { self.get(address).unwrap_unchecked() }
    }

    /// Each entry that exists within `addresses`, with the first address that it stands for.
    pub(crate) fn entries(&self, addresses: Range<usize>) -> impl Iterator<Item = (usize, &T)> {
        let leaves = (addresses.start >> LEAF_BITS
            ..addresses.end.div_ceil(1 << LEAF_BITS).min(LEAVES))
            .filter(|&leaf| !self.leaves[leaf].load(Acquire).is_null());
        let units = leaves.flat_map(move |leaf| {
            let start = addresses.start.max(leaf << LEAF_BITS) >> UNIT_BITS << UNIT_BITS;
            (start..addresses.end.min((leaf + 1) << LEAF_BITS)).step_by(1 << UNIT_BITS)
        });
        units.filter_map(|address| Some((address, self.get(without_provenance_mut(address))?)))
    }

    /// The entry for `address`, unless the kernel has no room left for the table.
    #[inline(always)]
    pub(crate) fn get_or_create(&self, address: *mut u8) -> Option<&T> {
        self.get(address).or_else(|| self.create(address))
    }

    #[cold]
    #[inline(never)]
    fn create(&self, address: *mut u8) -> Option<&T> {
        let leaf_bytes = size_of::<T>() << (LEAF_BITS - UNIT_BITS);
        install_leaf(self.leaves.get(address.addr() >> LEAF_BITS)?, leaf_bytes);
        self.get(address)
    }
}

fn install_leaf<T>(slot: &AtomicPtr<T>, bytes: usize) {
    // Huge pages would make all of a sparse table resident.
    let Some(leaf) = os::map(bytes, false) else { return };
    if slot.compare_exchange(null_mut(), leaf.as_mut_ptr().cast(), AcqRel, Acquire).is_ok() {
        std::mem::forget(leaf);
    }
}
