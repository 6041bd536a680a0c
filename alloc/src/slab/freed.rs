//! Freeing blocks to their slab, from any thread.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use memweir_tracker::hook::Owner;

use super::meta::{Blocks, MIXED, Meta, RECIPROCAL_BITS, Slab, WORDS, all_free};
use crate::prefetch::prefetch;
use crate::size_class::Class;

/// Freed blocks that share one word of one slab's bitmap. They count as in use until they are marked.
#[derive(Clone, Copy)]
pub(crate) struct Freed {
    slab: Slab,
    bits: u64,
    word: u16,
    count: u16,
    class: Class,
}

impl Freed {
    /// # Safety
    ///
    /// The caller owns `block`, which is of this class and came from [`Slab::take`].
    #[inline(always)]
    pub(crate) unsafe fn of(block: *mut u8, class: Class) -> Self {
        // SAFETY: as for this function, and a block in use keeps the metadata alive.
        let (slab, meta) = unsafe {
            let slab = Slab::of(block);
            (slab, slab.0.as_ref())
        };
        let offset = (block.addr() - meta.pages.addr().get()) as u32;
        let index = offset.wrapping_mul(meta.reciprocal.into()) >> RECIPROCAL_BITS;
        let (word, bits) = ((index / u64::BITS) as u16, 1 << (index % u64::BITS));
        Self { slab, bits, word, count: 1, class }
    }

    /// The blocks that are left in `blocks`, if any.
    ///
    /// # Safety
    ///
    /// The caller owns `blocks`, which are of this class.
    pub(crate) unsafe fn of_all(mut blocks: Blocks, class: Class) -> Option<Self> {
        let (bits, count) = (blocks.bits, blocks.len() as u16);
        // SAFETY: as for this function. All of the blocks are in one word.
        Some(Self { bits, count, ..unsafe { Self::of(blocks.next()?, class) } })
    }

    #[inline(always)]
    pub(crate) fn class(self) -> Class {
        self.class
    }

    /// The blocks' owner, if that is known without reading a tag.
    ///
    /// # Safety
    ///
    /// The blocks are not marked as free yet.
    #[inline(always)]
    pub(crate) unsafe fn sole_owner(self) -> Option<Owner> {
        // SAFETY: a block in use keeps the metadata alive.
        let owner = unsafe { self.slab.0.as_ref() }.owner.load(Relaxed);
        (owner != MIXED).then_some(Owner(owner))
    }

    /// The union of the two, unless they are in different words.
    #[inline(always)]
    pub(crate) fn merged(self, other: Self) -> Option<Self> {
        let (bits, count) = (self.bits | other.bits, self.count + other.count);
        (self.slab == other.slab && self.word == other.word).then_some(Self { bits, count, ..self })
    }

    /// Prefetches the bitmap's word. An atomic operation that misses the processor's cache holds up all that follow it.
    #[inline(always)]
    pub(crate) fn prefetch(self) {
        let words = self.slab.0.as_ptr().wrapping_byte_add(offset_of!(Meta, free));
        prefetch(words.cast::<u64>().wrapping_add(self.word.into()).cast());
    }

    /// Marks the blocks as free. Returns the slab if this set `LISTED`: the caller must then push it.
    ///
    /// # Safety
    ///
    /// The caller gives up the blocks, which are poisoned.
    #[inline]
    #[must_use]
    pub(super) unsafe fn mark_free(self) -> Option<Slab> {
        let (meta, word) = (self.slab.0.as_ptr(), usize::from(self.word));
        // SAFETY: the blocks keep the metadata alive until their bits are set. After that, only a
        // thread that set the word's last bit or `LISTED` uses it, and each of those is a reference.
        unsafe {
            let is_to_list = (*meta).try_set_listed(&(*meta).free[word % WORDS], self.count);
            let all_free = all_free((*meta).blocks, word);
            // The bits are clear, so adding sets them, and x86 can return the old word only for that.
            // AcqRel orders every free of the word before the last one drops the word's reference.
            if (*meta).free[word % WORDS].fetch_add(self.bits, AcqRel) | self.bits == all_free {
                self.slab.drop_reference(1);
            }
            is_to_list.then_some(self.slab)
        }
    }
}
