//! The memory of a hash table: a slice of fixed length that starts out zeroed.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use bytemuck::Zeroable;
use memweir_alloc::{Allocation, Allocator};
use memweir_tracker::MemoryError;

use crate::charge;

/// Arrays up to this size are faulted in at once. Doing so for a larger one would be a long stall.
const MAX_TOUCHED_BYTES: usize = 32 << 20;

/// A zeroed slice. Unlike a `PodArray`, it never exposes its bytes, so `T` may have padding.
pub(super) struct Slots<T> {
    /// Aligned for `T`, and holding `len` valid values.
    allocation: Allocation,
    len: usize,
    items: PhantomData<T>,
}

impl<T: Zeroable + Copy> Slots<T> {
    pub(super) const fn empty() -> Self {
        Self { allocation: Allocation::empty(align_of::<T>()), len: 0, items: PhantomData }
    }

    pub(super) fn try_zeroed(len: usize) -> Result<Self, MemoryError> {
        let layout = Layout::array::<T>(len).map_err(|_| MemoryError::CapacityOverflow)?;
        let mut slots =
            Self { allocation: Allocator.allocate_zeroed(layout)?, len, items: PhantomData };
        if layout.size() <= MAX_TOUCHED_BYTES {
            // An insert reads its slot first, and a fresh page that is read before it is written
            // faults twice.
            let page_len = (charge::PAGE_BYTES / size_of::<T>()).max(1);
            slots.iter_mut().step_by(page_len).for_each(|slot| *slot = T::zeroed());
        }
        Ok(slots)
    }

    /// The bytes charged for `len` slots.
    pub(super) fn bytes_for(len: usize) -> usize {
        charge::block_bytes(len.saturating_mul(size_of::<T>()), align_of::<T>())
    }
}

impl<T> Deref for Slots<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds `len` aligned values. Each was written as a `T` or is still
        // zero, which the constructors' `Zeroable` bound makes valid.
        unsafe { slice::from_raw_parts(self.allocation.as_ptr().as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for Slots<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the allocation holds `len` valid values, as in `deref`, and
        // `&mut self` makes this the only reference.
        unsafe { slice::from_raw_parts_mut(self.allocation.as_ptr().as_ptr().cast(), self.len) }
    }
}
