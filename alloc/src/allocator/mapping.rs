//! Blocks from 64 MiB: anonymous mappings, which grow without a copy.
//!
//! They are few, so one table keeps each with its owner, and a block's address leads to both.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use memmap2::MmapRaw;
use memweir_tracker::hook::{self, Owner};
use memweir_tracker::{Lock, MemoryError, untracked};

use super::admit;
use crate::poison::unpoison;
use crate::{os, untouched};

static MAPPINGS: Lock<BTreeMap<usize, (MmapRaw, Owner)>> = Lock::new(BTreeMap::new());

fn insert(mapping: MmapRaw, owner: Owner) -> Option<NonNull<u8>> {
    let start = NonNull::new(mapping.as_mut_ptr())?;
    untouched::insert(start.as_ptr(), mapping.len());
    untracked(|| MAPPINGS.lock().insert(start.addr().get(), (mapping, owner)));
    Some(start)
}

fn remove(start: NonNull<u8>) -> Option<(MmapRaw, Owner)> {
    untouched::remove(start.as_ptr(), usize::MAX);
    untracked(|| MAPPINGS.lock().remove(&start.addr().get()))
}

/// Zeroed bytes, charged to the calling thread's scope.
#[cold]
pub(super) fn allocate(size: usize) -> Option<NonNull<u8>> {
    insert(os::map(size, true)?, hook::charge(size))
}

/// Grows a mapping within the limits, and moves it to the calling thread's scope. On failure it
/// stays as it was.
///
/// # Safety
///
/// The caller owns the mapping at `start`, and nothing refers to its bytes across the call.
pub(super) unsafe fn grow(start: NonNull<u8>, size: usize) -> Result<NonNull<u8>, MemoryError> {
    let refused = || MemoryError::OutOfMemory { bytes: size };
    let find = |(mapping, owner): &(MmapRaw, Owner)| (mapping.len(), *owner);
    let (old_size, owner) =
        MAPPINGS.lock().get(&start.addr().get()).map(find).ok_or_else(refused)?;
    // This can run a host's cache, so the mapping stays in the table in case that panics.
    admit(hook::growth_bytes(owner, old_size, size))?;
    let (mut mapping, _) = remove(start).ok_or_else(refused)?;
    // SAFETY: as for this function. The old addresses must not stay poisoned.
    let has_grown = unsafe {
        unpoison(start.as_ptr(), old_size);
        os::grow(&mut mapping, size)
    };
    let owner = if has_grown { hook::recharge(owner, old_size, size) } else { owner };
    insert(mapping, owner).filter(|_| has_grown).ok_or_else(refused)
}

/// # Safety
///
/// The caller gives up the mapping at `start`.
#[cold]
pub(super) unsafe fn free(start: NonNull<u8>) {
    if let Some((mapping, owner)) = remove(start) {
        let size = mapping.len();
        // Unmapping takes a while, and no other task may be granted the room until it is done.
        drop(mapping);
        hook::credit(owner, size);
    }
}
