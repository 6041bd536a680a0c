//! Finds the pages of large live blocks that have not been touched yet.
//!
//! Such pages are charged and not resident, which would hide as much of the process's overhead from
//! the limit. A block is listed from its allocation until it is freed, or is found wholly resident.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::os;
use crate::page_map::PageMap;

/// No two listed blocks start within one unit of this size.
const LEAST_BYTES: usize = 32 << 10;
const STEP_BYTES: usize = 4 << 10;
const UNIT_STEPS: usize = LEAST_BYTES / STEP_BYTES;

/// A block's length in steps, times `UNIT_STEPS`, plus the step of its unit that it starts in.
static BLOCKS: PageMap<AtomicU32, { LEAST_BYTES.ilog2() }> = PageMap::new();
/// The range of the addresses that were ever listed.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

/// Call it after the block is charged, or a sample would take it for overhead.
#[inline]
pub(crate) fn insert(block: *mut u8, size: usize) {
    if size >= LEAST_BYTES
        && let Some(entry) = BLOCKS.get_or_create(block)
    {
        let first_step = block.addr() / STEP_BYTES % UNIT_STEPS;
        entry.store(
            u32::try_from(size / STEP_BYTES * UNIT_STEPS + first_step).unwrap_or(0),
            Relaxed,
        );
        if !(LOWEST.load(Relaxed)..=HIGHEST.load(Relaxed)).contains(&block.addr()) {
            LOWEST.fetch_min(block.addr(), Relaxed);
            HIGHEST.fetch_max(block.addr(), Relaxed);
        }
    }
}

/// Call it before the block is freed or moved.
#[inline]
pub(crate) fn remove(block: *mut u8, size: usize) {
    if size >= LEAST_BYTES
        && let Some(entry) = BLOCKS.get(block)
    {
        entry.store(0, Relaxed);
    }
}

/// `None` if the kernel does not tell.
pub(crate) fn bytes() -> Option<usize> {
    let mut pages = os::PageTable::open()?;
    let of_block = |(unit, entry): (usize, &AtomicU32)| {
        let listed = Some(entry.load(Relaxed)).filter(|&listed| listed != 0)?;
        let (steps, first_step) = (listed as usize / UNIT_STEPS, listed as usize % UNIT_STEPS);
        let start = unit + first_step * STEP_BYTES;
        let bytes = pages.absent_bytes(start..start + steps * STEP_BYTES);
        // A block that was freed meanwhile does not count, and a resident one needs no second look.
        let next = if bytes == 0 { 0 } else { listed };
        entry.compare_exchange(listed, next, Relaxed, Relaxed).ok().map(|_| bytes)
    };
    Some(BLOCKS.entries(LOWEST.load(Relaxed)..HIGHEST.load(Relaxed) + 1).filter_map(of_block).sum())
}
