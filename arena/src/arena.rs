//! A bump allocator: a list of chunks and a cursor.
//!
//! Requests are cut from the newest chunk, from its end downwards, because rounding an address
//! down to an alignment is one instruction. A request that does not fit opens a new chunk, and
//! older chunks are never used again. Nothing is freed before a reset or the drop.
//!
//! Under AddressSanitizer, the bytes that have not been handed out are poisoned.

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;
use std::{fmt, slice};

use allocator_api2::alloc::AllocError;
use memweir_alloc::poison::{poison, unpoison};
use memweir_alloc::{Allocation, Allocator};
use memweir_tracker::{MemoryError, untracked};

use crate::growth::{self, LINEAR_CHUNK_BYTES};

const CHUNK_ALIGN: usize = 16;

/// Memory for many small values that are all freed together.
///
/// `&Arena` is an `allocator_api2` allocator, so hashbrown's and that crate's collections can
/// live in it.
///
/// ```
/// use memweir_arena::Arena;
///
/// let mut arena = Arena::new();
/// let name = arena.try_alloc_str("weir")?;
/// let total = arena.try_alloc(40_u64)?;
/// *total += 2;
/// assert_eq!((&*name, *total), ("weir", 42));
///
/// arena.reset();
/// assert_eq!(arena.remaining_bytes(), 4096);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct Arena {
    /// `start..cursor` is the free part of the newest chunk, or empty if there is none.
    start: Cell<NonNull<u8>>,
    cursor: Cell<NonNull<u8>>,
    chunks: RefCell<Vec<Allocation>>,
    /// Kept apart from `chunks`, so that reading the sizes does not write its borrow flag. That
    /// lets an owner that allocates only through `&mut self` be `Sync`.
    sizes: Cell<Sizes>,
}

#[derive(Clone, Copy)]
struct Sizes {
    newest_chunk_bytes: usize,
    allocated_bytes: usize,
}

// SAFETY: the pointers lead into chunks that the arena owns, and chunks are `Send`. Values in the
// arena are reached only through borrows of it, so none is in use when it moves.
unsafe impl Send for Arena {}

#[expect(clippy::mut_from_ref, reason = "each call hands out bytes that no other call does")]
impl Arena {
    /// An empty arena. It allocates nothing.
    pub const fn new() -> Self {
        Self {
            start: Cell::new(NonNull::dangling()),
            cursor: Cell::new(NonNull::dangling()),
            chunks: RefCell::new(Vec::new()),
            sizes: Cell::new(Sizes { newest_chunk_bytes: 0, allocated_bytes: 0 }),
        }
    }

    /// Moves `value` into the arena. It must be `Copy`, because the arena runs no destructors.
    #[inline]
    pub fn try_alloc<T: Copy>(&self, value: T) -> Result<&mut T, MemoryError> {
        let mut slot = self.try_alloc_layout(Layout::new::<T>())?.cast::<T>();
        // SAFETY: the slot has `T`'s layout, overlaps no other allocation, and stays valid while
        // `self` is borrowed.
        unsafe {
            slot.write(value);
            Ok(slot.as_mut())
        }
    }

    /// Copies `values` into the arena.
    #[inline]
    pub fn try_alloc_slice<T: Copy>(&self, values: &[T]) -> Result<&mut [T], MemoryError> {
        let first = self.try_alloc_layout(Layout::for_value(values))?.cast::<T>().as_ptr();
        // SAFETY: the block has the layout of `values`, overlaps no other allocation, and stays
        // valid while `self` is borrowed. The copy initialises all of it.
        unsafe {
            first.copy_from_nonoverlapping(values.as_ptr(), values.len());
            Ok(slice::from_raw_parts_mut(first, values.len()))
        }
    }

    /// Copies `text` into the arena.
    #[inline]
    pub fn try_alloc_str(&self, text: &str) -> Result<&mut str, MemoryError> {
        let bytes = self.try_alloc_slice(text.as_bytes())?;
        // SAFETY: the bytes are a copy of a `str`.
        Ok(unsafe { str::from_utf8_unchecked_mut(bytes) })
    }

    /// Uninitialised bytes that fit `layout`. They stay in place until the arena is reset or
    /// dropped, even if it moves.
    #[inline]
    pub fn try_alloc_layout(&self, layout: Layout) -> Result<NonNull<u8>, MemoryError> {
        match self.bump(layout) {
            Some(block) => Ok(block),
            None => self.alloc_in_new_chunk(layout),
        }
    }

    #[inline(always)]
    fn bump(&self, layout: Layout) -> Option<NonNull<u8>> {
        let cursor = self.cursor.get();
        let address = cursor.addr().get().checked_sub(layout.size())? & !(layout.align() - 1);
        if address < self.start.get().addr().get() {
            return None;
        }
        // SAFETY: `address` is at least `start`, which is not null.
        let block = unsafe { NonNull::new_unchecked(cursor.as_ptr().with_addr(address)) };
        self.cursor.set(block);
        // SAFETY: the block lies in `start..cursor`, which the arena owns.
        unsafe { unpoison(block.as_ptr(), layout.size()) };
        Some(block)
    }

    #[cold]
    #[inline(never)]
    fn alloc_in_new_chunk(&self, layout: Layout) -> Result<NonNull<u8>, MemoryError> {
        if layout.size() == 0 {
            return Ok(layout.dangling_ptr());
        }
        self.add_chunk(layout.size() + layout.align().saturating_sub(CHUNK_ALIGN))?;
        Ok(self.bump(layout).expect("a new chunk fits its request and the padding"))
    }

    /// Makes sure that requests of `bytes` in all, padding included, need no further chunk.
    pub fn try_reserve(&self, bytes: usize) -> Result<(), MemoryError> {
        if bytes > self.remaining_bytes() { self.add_chunk(bytes) } else { Ok(()) }
    }

    fn add_chunk(&self, request_bytes: usize) -> Result<(), MemoryError> {
        let layout = growth::next_chunk_bytes(self.sizes.get().newest_chunk_bytes, request_bytes)
            .and_then(|bytes| Layout::from_size_align(bytes, CHUNK_ALIGN).ok())
            .ok_or(MemoryError::CapacityOverflow)?;
        let chunk = Allocator.allocate(layout)?;
        let mut chunks = self.chunks.borrow_mut();
        // The list is bookkeeping, a few words a chunk, so the scope pays for the chunks alone.
        untracked(|| chunks.try_reserve(1))
            .map_err(|_| MemoryError::OutOfMemory { bytes: size_of::<Allocation>() })?;
        chunks.push(chunk);
        self.start_newest_chunk(&chunks);
        Ok(())
    }

    /// Resets the cursor to the end of the last of `chunks`, which must hold no live allocation.
    fn start_newest_chunk(&self, chunks: &[Allocation]) {
        let Some(newest) = chunks.last() else { return };
        self.start.set(newest.as_ptr());
        // SAFETY: the chunk is `size` bytes long, and none of them is in use.
        unsafe {
            self.cursor.set(newest.as_ptr().add(newest.size()));
            poison(newest.as_ptr().as_ptr(), newest.size());
        }
        self.sizes.set(Sizes {
            newest_chunk_bytes: newest.size(),
            allocated_bytes: chunks.iter().map(|chunk| Allocator::footprint(chunk.size())).sum(),
        });
    }

    /// Forgets every value, and frees all chunks but the newest.
    pub fn reset(&mut self) {
        let mut chunks = self.chunks.borrow_mut();
        let older = chunks.len().saturating_sub(1);
        chunks.drain(..older);
        self.start_newest_chunk(&chunks);
    }

    /// The free bytes of the newest chunk.
    #[inline]
    pub fn remaining_bytes(&self) -> usize {
        self.cursor.get().addr().get() - self.start.get().addr().get()
    }

    /// The bytes that the chunks are charged for.
    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        self.sizes.get().allocated_bytes
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) after requests of
    /// `bytes` in all, however they are divided. Count `size + align - 1` for each request.
    pub fn bytes_to_add(&self, bytes: usize) -> usize {
        if bytes <= self.remaining_bytes() {
            return 0;
        }
        most_chunk_bytes(self.sizes.get().newest_chunk_bytes, bytes).unwrap_or(usize::MAX)
    }
}

/// A bound on the chunks that requests of `bytes` in all can open after one of `chunk_bytes`.
fn most_chunk_bytes(mut chunk_bytes: usize, bytes: usize) -> Option<usize> {
    // While the allocator rounds chunks to powers of two, a large request can only skip steps of
    // the doubling, and a chunk that holds all of `bytes` is the last.
    let mut total = 0;
    while total == 0 || chunk_bytes < LINEAR_CHUNK_BYTES / 2 {
        chunk_bytes = Allocator::footprint(growth::next_chunk_bytes(chunk_bytes, 1)?);
        total += chunk_bytes;
        if chunk_bytes >= bytes {
            return Some(total);
        }
    }
    // A chunk is closed only when its requests plus the next one exceed its size, so the closed
    // chunks sum to less than twice `bytes`. The last chunk is sized by one of the two growth rules.
    let closed = bytes.checked_mul(2)?;
    let doubled = Allocator::footprint(2 * bytes.min(LINEAR_CHUNK_BYTES));
    let last = doubled.max(growth::next_chunk_bytes(LINEAR_CHUNK_BYTES, bytes)?);
    closed.checked_add(last)
}

// SAFETY: blocks never overlap, and stay valid until a reset or the drop, which cannot happen
// while the arena is borrowed. Every copy of the reference is the same allocator.
unsafe impl allocator_api2::alloc::Allocator for &Arena {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let block = self.try_alloc_layout(layout).map_err(|_| AllocError)?;
        Ok(NonNull::slice_from_raw_parts(block, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: by `deallocate`'s contract, the block came from this arena and is no longer used.
        unsafe { poison(block.as_ptr(), layout.size()) };
    }
}

impl Default for Arena {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("allocated_bytes", &self.allocated_bytes())
            .field("remaining_bytes", &self.remaining_bytes())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Replays the growth rule on numbers, to reach sizes that a test should not allocate.
    fn opened(mut chunk_bytes: usize, requests: &[usize]) -> usize {
        let (mut remaining, mut total) = (0, 0);
        for &request in requests {
            if request > remaining {
                let asked = growth::next_chunk_bytes(chunk_bytes, request).unwrap();
                chunk_bytes = Allocator::footprint(asked);
                (remaining, total) = (chunk_bytes, total + chunk_bytes);
            }
            remaining -= request;
        }
        total
    }

    #[test]
    fn the_bound_holds_for_every_mix_of_awkward_requests() {
        const MIB: usize = 1 << 20;
        let sizes =
            [1, 4097, MIB, 32 * MIB + 1, 64 * MIB, 65 * MIB, 126 * MIB, 129 * MIB, 900 * MIB];
        for newest in [0, 4096, 32 * MIB, 64 * MIB, 100 * MIB, 128 * MIB, 512 * MIB] {
            for len in 1..=4 {
                for mix in 0..sizes.len().pow(len) {
                    let pick = |digit| sizes[mix / sizes.len().pow(digit) % sizes.len()];
                    let requests: Vec<_> = (0..len).map(pick).collect();
                    let bound = most_chunk_bytes(newest, requests.iter().sum()).unwrap();
                    assert!(opened(newest, &requests) <= bound, "{newest} {requests:?}");
                }
            }
        }
    }
}
