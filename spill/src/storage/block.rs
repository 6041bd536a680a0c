//! The buffer that goes to disk and comes back.
//!
//! A block owns whole pages from [`Allocator`]. The first `len` bytes are initialised, and safe
//! code can reach no others. The kernel reads and writes this same memory.

use std::alloc::Layout;
use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use memweir_alloc::{Allocation, Allocator, prefetch};
use memweir_tracker::MemoryError;

use super::PAGE_BYTES;
use crate::row_layout::RowLayout;

/// A byte buffer of fixed capacity, aligned for direct I/O. It reads as the bytes appended so far.
///
/// Its memory is charged to the scope that created it, until it is dropped on any thread.
///
/// ```
/// # use memweir_spill::Block;
/// let mut block = Block::try_with_capacity(4096)?;
/// assert!(block.append([&3u16.to_le_bytes(), b"row"]));
/// assert!(!block.append([b"too much: ", &[0; 4096]]));
/// assert_eq!(&block[..], b"\x03\0row");
/// # Ok::<(), memweir_tracker::MemoryError>(())
/// ```
pub struct Block {
    /// Its address and size are multiples of `PAGE_BYTES`.
    memory: Allocation,
    /// At most the size of `memory`.
    len: usize,
    layout: RowLayout,
}

impl Block {
    /// An empty block with room for at least `bytes`. Its capacity is its
    /// [footprint](Self::footprint): 4 KiB or more, and a power of two up to 64 MiB.
    ///
    /// # Errors
    ///
    /// When [`Allocator`] refuses the memory.
    pub fn try_with_capacity(bytes: usize) -> Result<Self, MemoryError> {
        if bytes == 0 {
            return Ok(Self::default());
        }
        let layout = Layout::from_size_align(bytes, PAGE_BYTES)
            .map_err(|_| MemoryError::CapacityOverflow)?;
        let memory = Allocator.allocate(layout.pad_to_align())?;
        Ok(Self { memory, len: 0, layout: RowLayout::VARIABLE })
    }

    /// Sets how its bytes are read and written as [records](Self::records).
    #[must_use]
    pub fn with_layout(mut self, layout: RowLayout) -> Self {
        self.layout = layout;
        self
    }

    /// The layout of its records. A new block's is [`RowLayout::VARIABLE`].
    #[inline(always)]
    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    /// The memory that a block made with room for `bytes` is charged, for reserving ahead.
    pub const fn footprint(bytes: usize) -> usize {
        match bytes.checked_next_multiple_of(PAGE_BYTES) {
            Some(0) => 0,
            Some(capacity) => Allocator::footprint(capacity),
            None => usize::MAX,
        }
    }

    /// How many bytes it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.memory.size()
    }

    /// How many more bytes fit.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.capacity() - self.len
    }

    /// Forgets the contents and keeps the memory.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Keeps at most the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Appends all of `parts`, or returns `false` and changes nothing if they do not all fit.
    #[inline(always)]
    #[must_use = "nothing was appended if this is false"]
    pub fn append<const N: usize>(&mut self, parts: [&[u8]; N]) -> bool {
        let bytes = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        if bytes > self.remaining() {
            return false;
        }
        let (base, mut end) = (self.as_raw(), self.len);
        for part in parts {
            // SAFETY: all parts together fit in the spare capacity, as checked above, and no
            // slice can point into it while `self` is borrowed mutably.
            unsafe { copy(part, base.add(end)) };
            end += part.len();
        }
        self.len = end;
        // A partitioner fills more blocks in turn than the processor's own prefetcher can follow.
        prefetch(base.wrapping_add(end + 64));
        true
    }

    /// Appends zeros up to `len`, or returns `false` if that is below its length or does not fit.
    pub(super) fn fill_to(&mut self, len: usize) -> bool {
        let fits = (self.len..=self.capacity()).contains(&len);
        if fits {
            // SAFETY: the bytes lie in the spare capacity.
            unsafe { self.as_raw().add(self.len).write_bytes(0, len - self.len) };
            self.len = len;
        }
        fits
    }

    /// Fills the last page with zeros, so that no stale heap contents reach the disk.
    pub(super) fn pad_to_page(&mut self) {
        // The capacity is a multiple of a page, so this always fits.
        self.fill_to(self.len.next_multiple_of(PAGE_BYTES));
    }

    /// The start of the whole capacity. It stays valid when the block moves.
    #[inline]
    pub(super) fn as_raw(&self) -> *mut u8 {
        self.memory.as_ptr().as_ptr()
    }

    /// # Safety
    ///
    /// The first `len` bytes must be within the capacity and initialised.
    pub(super) unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity());
        self.len = len;
    }
}

/// Copies `from` to `to`. For a short field a call to `memcpy` costs more than the copy, and so
/// does a branch on its length. So up to 64 bytes move as four words that overlap as needed.
///
/// # Safety
///
/// `to` must be valid for writing `from.len()` bytes that do not overlap `from`.
#[inline(always)]
unsafe fn copy(from: &[u8], to: *mut u8) {
    /// # Safety
    ///
    /// As for `copy`, and the length of `from` must be from `WORD` to `4 * WORD`.
    #[inline(always)]
    unsafe fn in_words<const WORD: usize>(from: &[u8], to: *mut u8) {
        let last = from.len() - WORD;
        for at in [0, WORD.min(last), (2 * WORD).min(last), last] {
            // SAFETY: the word lies within the first `from.len()` bytes on each side.
            unsafe { ptr::copy_nonoverlapping(from.as_ptr().add(at), to.add(at), WORD) };
        }
    }

    // SAFETY: the caller guarantees `to`, and each arm's lengths are one to four of its words.
    unsafe {
        match from.len() {
            0 => {}
            1..4 => in_words::<1>(from, to),
            4..16 => in_words::<4>(from, to),
            16..=64 => in_words::<16>(from, to),
            len => ptr::copy_nonoverlapping(from.as_ptr(), to, len),
        }
    }
}

impl Default for Block {
    /// A block with no capacity, which holds no memory.
    fn default() -> Self {
        Self { memory: Allocation::empty(PAGE_BYTES), len: 0, layout: RowLayout::VARIABLE }
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block owns its memory, and the first `len` bytes are initialised.
        unsafe { slice::from_raw_parts(self.as_raw(), self.len) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow of `self` is exclusive.
        unsafe { slice::from_raw_parts_mut(self.as_raw(), self.len) }
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

debug_fields!(Block, |block| len: block.len, capacity: block.capacity());
