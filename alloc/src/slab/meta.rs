//! A slab's metadata: a bitmap of its free blocks, and a state word that counts references to it.
//!
//! The metadata lies outside the slab's pages. The references in its state are:
//!
//! - one for each word of the bitmap that has a block in use. It is dropped only after the word's last
//!   bit is set, so the state is never zero for a thread that has a block to free;
//! - `HELD`, while one thread takes blocks from the slab;
//! - `LISTED`, while the slab is on a partial-slab list or on its way there.
//!
//! The thread that drops the last reference other than `LISTED` frees the pages. The thread that drops
//! the very last frees the metadata.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{self, AtomicUsize};

use crate::heap::BudgetedJemalloc;
use crate::page_map::PageMap;
use crate::poison::{poison, unpoison};
use crate::size_class::Class;
use crate::sync::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64};

/// One block that lives on keeps all of its slab resident, so a slab is no larger than jemalloc's least.
pub(crate) const SLAB_BYTES: usize = 4096;
// SAFETY: a small power of two.
const PAGES: Layout = unsafe { Layout::from_size_align_unchecked(SLAB_BYTES, SLAB_BYTES) };
pub(super) const WORDS: usize = 6;
pub(super) const WORD_BLOCKS: usize = u64::BITS as usize;

const HELD: u32 = 1 << 30;
const LISTED: u32 = 1 << 31;

/// The metadata of the slab that each page is part of. Entries of other pages are stale.
static PAGE_MAP: PageMap<atomic::AtomicPtr<Meta>, { SLAB_BYTES.ilog2() }> = PageMap::new();

/// How many slabs have lost their pages while they were listed, since the last sweep.
static EMPTIED: AtomicUsize = AtomicUsize::new(0);

/// Resets that count if it has reached `least`, and says whether it had.
pub(super) fn take_emptied_count(least: usize) -> bool {
    EMPTIED.fetch_update(Relaxed, Relaxed, |count| (count >= least).then_some(0)).is_ok()
}

/// The fields that every free reads come first, in one cache line.
#[repr(C)]
pub(super) struct Meta {
    state: AtomicU32,
    pub(super) block_bytes: u16,
    pub(super) blocks: u16,
    /// How many blocks are free, while the slab is neither held nor listed. It is kept without an
    /// atomic addition: a lost count only leaves some free blocks unused for longer.
    about_free: AtomicU16,
    pub(super) pages: NonNull<u8>,
    pub(super) free: [AtomicU64; WORDS],
    /// The next on its partial-slab list.
    pub(super) next: AtomicPtr<Meta>,
}

/// A pointer to metadata. It is valid only while its user has one of the references in the state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slab(pub(super) NonNull<Meta>);

/// Free blocks among 64 neighbours, in the order of their addresses.
pub(crate) struct Blocks {
    first: *mut u8,
    block_bytes: usize,
    bits: u64,
}

impl Iterator for Blocks {
    type Item = *mut u8;

    #[inline(always)]
    fn next(&mut self) -> Option<*mut u8> {
        let index = std::num::NonZero::new(self.bits)?.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        Some(self.first.wrapping_add(index * self.block_bytes))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let len = self.bits.count_ones() as usize;
        (len, Some(len))
    }
}

impl ExactSizeIterator for Blocks {}

/// The value of a word of the bitmap when all of its blocks are free.
#[inline(always)]
pub(super) fn all_free(blocks: u16, word: usize) -> u64 {
    let count = usize::from(blocks).saturating_sub(word * WORD_BLOCKS);
    !u64::MAX.unbounded_shl(count as u32)
}

impl Meta {
    /// Notes how many blocks are free, and says whether that is enough for a partial-slab list.
    #[inline(always)]
    fn note_free(&self, blocks: u16) -> bool {
        self.about_free.store(blocks, Relaxed);
        blocks >= self.blocks / 16
    }

    /// Sets `LISTED` if the slab is neither held nor listed, and `more_blocks` make enough free.
    #[inline(always)]
    pub(super) fn try_set_listed(&self, word: &AtomicU64, more_blocks: u16) -> bool {
        let listed = |state| (state & (HELD | LISTED) == 0).then_some(state | LISTED);
        // `about_free` misses frees that race with `release`. The word's own count makes up for them.
        let free = || self.about_free.load(Relaxed).max(word.load(Relaxed).count_ones() as u16);
        listed(self.state.load(Relaxed)).is_some()
            && self.note_free(free().saturating_add(more_blocks))
            && self.state.fetch_update(Acquire, Relaxed, listed).is_ok()
    }
}

impl Slab {
    /// # Safety
    ///
    /// The caller owns `block`, which came from a slab.
    #[inline(always)]
    pub(super) unsafe fn of(block: *mut u8) -> Self {
        // SAFETY: `create` put the block's page in the map.
        Self(unsafe { NonNull::new_unchecked(PAGE_MAP.get_existing(block).load(Relaxed)) })
    }

    /// A new slab that the caller holds.
    pub(super) fn create(class: Class) -> Option<Self> {
        let block_bytes = class.bytes();
        let blocks = (SLAB_BYTES / block_bytes) as u16;
        // SAFETY: neither layout is empty. The metadata is written before anything points to it, and
        // on failure nothing has been handed out.
        unsafe {
            let pages = NonNull::new(BudgetedJemalloc.alloc(PAGES))?;
            let Some(meta) = NonNull::new(BudgetedJemalloc.alloc(Layout::new::<Meta>()).cast())
            else {
                BudgetedJemalloc.dealloc(pages.as_ptr(), PAGES);
                return None;
            };
            meta.write(Meta {
                state: AtomicU32::new(HELD),
                block_bytes: block_bytes as u16,
                blocks,
                about_free: AtomicU16::new(0),
                pages,
                free: std::array::from_fn(|word| AtomicU64::new(all_free(blocks, word))),
                next: AtomicPtr::new(std::ptr::null_mut()),
            });
            poison(pages.as_ptr(), SLAB_BYTES);
            let Some(entry) = PAGE_MAP.get_or_create(pages.as_ptr()) else {
                let _ = Self(meta).release();
                return None;
            };
            // Another thread reads this only after the program has passed it a block.
            entry.store(meta.as_ptr(), Relaxed);
            Some(Self(meta))
        }
    }

    /// Turns `LISTED` into `HELD`. If the pages have gone meanwhile, it frees the metadata instead.
    ///
    /// # Safety
    ///
    /// The caller popped the slab from a partial-slab list.
    pub(super) unsafe fn hold(self) -> Option<Self> {
        // SAFETY: `LISTED` keeps the metadata alive until this change, and `HELD` after it. If nothing
        // else was left, the thread that freed the pages is done with the metadata.
        unsafe {
            if (*self.0.as_ptr()).state.fetch_sub(LISTED - HELD, AcqRel) == LISTED {
                self.free_meta();
                return None;
            }
        }
        Some(self)
    }

    /// Takes some free blocks, which are poisoned.
    ///
    /// # Safety
    ///
    /// The caller holds the slab.
    #[inline]
    pub(super) unsafe fn take(self) -> Option<Blocks> {
        // SAFETY: `HELD` keeps the metadata alive.
        let meta = unsafe { self.0.as_ref() };
        let word = meta.free.iter().position(|bits| bits.load(Relaxed) != 0)?;
        // Acquires what the blocks' last users wrote. Only the holder clears bits, so some are set.
        let bits = meta.free[word].swap(0, Acquire);
        if bits == all_free(meta.blocks, word) {
            meta.state.fetch_add(1, Relaxed);
        }
        let block_bytes = usize::from(meta.block_bytes);
        let first = meta.pages.as_ptr().wrapping_add(word * WORD_BLOCKS * block_bytes);
        Some(Blocks { first, block_bytes, bits })
    }

    /// Ends the hold. Returns the slab if this set `LISTED`: the caller must then push it.
    ///
    /// # Safety
    ///
    /// The caller holds the slab.
    #[must_use]
    pub(super) unsafe fn release(self) -> Option<Self> {
        // SAFETY: `HELD` keeps the metadata alive.
        let meta = unsafe { self.0.as_ref() };
        let free = meta.free.iter().map(|bits| bits.load(Relaxed).count_ones() as u16).sum();
        let is_to_list = meta.note_free(free) && free < meta.blocks;
        if is_to_list {
            meta.state.fetch_or(LISTED, Relaxed);
        }
        // SAFETY: as for this function.
        unsafe { self.drop_reference(HELD) };
        is_to_list.then_some(self)
    }

    /// # Safety
    ///
    /// The caller has this reference: `HELD`, or 1 for a word of the bitmap.
    #[inline(never)]
    pub(super) unsafe fn drop_reference(self, reference: u32) {
        // SAFETY: the reference keeps the metadata alive until the state changes. Only copies are used
        // after that, unless the new state leaves the metadata to this thread.
        unsafe {
            let pages = (*self.0.as_ptr()).pages;
            // Releases this thread's use of the slab to the one that frees it, and acquires the others'.
            let left = (*self.0.as_ptr()).state.fetch_sub(reference, AcqRel) - reference;
            if left & !LISTED == 0 {
                unpoison(pages.as_ptr(), SLAB_BYTES);
                BudgetedJemalloc.dealloc(pages.as_ptr(), PAGES);
            }
            match left {
                0 => self.free_meta(),
                LISTED => _ = EMPTIED.fetch_add(1, Relaxed),
                _ => {}
            }
        }
    }

    unsafe fn free_meta(self) {
        // SAFETY: jemalloc gave it for this layout, and the callers are its last users.
        unsafe { BudgetedJemalloc.dealloc(self.0.as_ptr().cast(), Layout::new::<Meta>()) }
    }
}
