//! Freeing blocks to their slab, from any thread.

use std::mem::offset_of;
use std::sync::atomic::Ordering::AcqRel;

use super::meta::{Meta, SLAB_BYTES, Slab, WORD_BLOCKS, WORDS, all_free};
use crate::prefetch::prefetch;
use crate::size_class::Class;

/// The error of rounding a reciprocal up adds up to less than one over all blocks of a slab.
const RECIPROCAL_BITS: u32 = 16;
const _: () = assert!(SLAB_BYTES < 1 << RECIPROCAL_BITS);

/// Freed blocks that share one word of one slab's bitmap. They count as in use until they are marked.
#[derive(Clone, Copy)]
pub(super) struct Freed {
    slab: Slab,
    bits: u64,
    word: u16,
    count: u16,
}

impl Freed {
    /// Gathers each run of `blocks` that shares a word. It reads neither the blocks nor their metadata.
    ///
    /// # Safety
    ///
    /// The caller owns `blocks`, which are of this class and came from [`Slab::take`].
    #[inline(always)]
    pub(super) unsafe fn runs(mut blocks: &[*mut u8], class: Class) -> impl Iterator<Item = Self> {
        // A division for each block would cost more than the rest of its free.
        let reciprocal = (1u32 << RECIPROCAL_BITS).div_ceil(class.bytes() as u32) as usize;
        // The address of a block's slab, plus its number there.
        let place = move |block: *mut u8| {
            let offset = block.addr() % SLAB_BYTES;
            block.addr() - offset + ((offset * reciprocal) >> RECIPROCAL_BITS)
        };
        std::iter::from_fn(move || {
            let first = *blocks.first()?;
            let places = blocks.iter().map(|&block| place(block));
            let (bits, count) = places
                .take_while(|other| (other ^ place(first)) < WORD_BLOCKS)
                .fold((0, 0), |(bits, count), at| (bits | 1 << (at % WORD_BLOCKS), count + 1));
            blocks = blocks.get(count..)?;
            let word = (place(first) % SLAB_BYTES / WORD_BLOCKS) as u16;
            // SAFETY: as for this function.
            Some(Self { slab: unsafe { Slab::of(first) }, bits, word, count: count as u16 })
        })
    }

    /// Prefetches the bitmap's word. An atomic operation that misses the processor's cache holds up all that follow it.
    #[inline(always)]
    pub(super) fn prefetch(self) {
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
