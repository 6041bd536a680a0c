//! A growable array of plain data.
//!
//! The array owns one [`Allocation`]. Its first `len` items are initialised; the rest is never
//! read, and not written until it is used, so spare capacity in a large array is not resident.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::{fmt, iter, slice};

use bytemuck::Pod;
use memweir_alloc::{Allocation, Allocator};
use memweir_tracker::MemoryError;

use crate::{charge, growth};

/// A `Vec` for plain data whose growth can be refused, and reserved in advance.
///
/// ```
/// use memweir_arena::PodArray;
///
/// let mut column = PodArray::<u32>::try_with_alignment(1024, 64)?;
/// column.try_extend_from_slice(&[3, 1])?;
/// column.try_push(2)?;
/// column.sort_unstable();
/// assert_eq!(*column, [1, 2, 3]);
///
/// column.clear();
/// assert_eq!(column.bytes_to_add(1024), 0); // the next batch reuses the block
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct PodArray<T> {
    /// Aligned for `T`, with room for `capacity` items.
    allocation: Allocation,
    capacity: usize,
    /// At most `capacity`.
    len: usize,
    items: PhantomData<T>,
}

impl<T: Pod> PodArray<T> {
    /// An empty array. It allocates nothing.
    pub const fn new() -> Self {
        Self::over(Allocation::empty(align_of::<T>()))
    }

    /// An empty array with room for at least `capacity` items.
    pub fn try_with_capacity(capacity: usize) -> Result<Self, MemoryError> {
        Self::try_with_alignment(capacity, align_of::<T>())
    }

    /// Like [`try_with_capacity`](Self::try_with_capacity), with the first item at a multiple of
    /// `align` (or of `T`'s own alignment, if larger) however the array grows.
    ///
    /// # Panics
    /// If `align` is not a power of two.
    pub fn try_with_alignment(capacity: usize, align: usize) -> Result<Self, MemoryError> {
        assert!(align.is_power_of_two(), "alignment {align} is not a power of two");
        let layout = Layout::array::<T>(capacity)
            .and_then(|layout| layout.align_to(align))
            .map_err(|_| MemoryError::CapacityOverflow)?;
        Ok(Self::over(match layout.size() {
            0 => Allocation::empty(layout.align()),
            _ => Allocator.allocate(layout)?,
        }))
    }

    /// An empty array in `allocation`, which is aligned for `T`.
    const fn over(allocation: Allocation) -> Self {
        Self { capacity: Self::capacity_of(&allocation), allocation, len: 0, items: PhantomData }
    }

    const fn capacity_of(allocation: &Allocation) -> usize {
        match allocation.size().checked_div(size_of::<T>()) {
            Some(capacity) => capacity,
            None => usize::MAX,
        }
    }

    /// A copy with the same alignment.
    pub fn try_clone(&self) -> Result<Self, MemoryError> {
        let mut copy = Self::try_with_alignment(self.len, self.allocation.align())?;
        copy.try_extend_from_slice(self)?;
        Ok(copy)
    }

    /// The items that fit without growing.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes that the array is charged for.
    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        charge::block_bytes(self.allocation.size(), self.allocation.align())
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `additional`
    /// items are added, at once or in steps.
    pub fn bytes_to_add(&self, additional: usize) -> usize {
        if additional <= self.capacity - self.len {
            return 0;
        }
        let Some(target) = self.grown_bytes(additional) else { return usize::MAX };
        // The last step may start from the present block or from any size on the way.
        let (present, align) = (self.allocation.size(), self.allocation.align());
        let on_the_way = iter::successors(Some(target / 2), |bytes| Some(bytes / 2))
            .take_while(|&bytes| bytes > present && bytes >= growth::MIN_ARRAY_BYTES);
        let growth_from = |bytes| charge::growth_bytes(bytes, target, align);
        on_the_way
            .map(|bytes| {
                (charge::block_bytes(bytes, align) - present).saturating_add(growth_from(bytes))
            })
            .fold(growth_from(present), usize::max)
    }

    /// Makes room for `additional` more items.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), MemoryError> {
        if additional > self.capacity - self.len { self.grow(additional) } else { Ok(()) }
    }

    fn grown_bytes(&self, additional: usize) -> Option<usize> {
        growth::array_bytes(self.len.checked_add(additional)?, size_of::<T>())
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self, additional: usize) -> Result<(), MemoryError> {
        let bytes = self.grown_bytes(additional).ok_or(MemoryError::CapacityOverflow)?;
        self.allocation.grow(bytes, self.len * size_of::<T>())?;
        self.capacity = Self::capacity_of(&self.allocation);
        Ok(())
    }

    /// Appends one item.
    #[inline]
    pub fn try_push(&mut self, value: T) -> Result<(), MemoryError> {
        let len = self.len;
        if len == self.capacity {
            self.grow(1)?;
        }
        // SAFETY: `len < capacity`, so the slot lies inside the allocation.
        unsafe { self.first().add(len).write(value) };
        self.len = len + 1;
        Ok(())
    }

    /// Appends all of `values`.
    #[inline]
    pub fn try_extend_from_slice(&mut self, values: &[T]) -> Result<(), MemoryError> {
        self.try_spare(values.len())?.write_copy_of_slice(values);
        self.len += values.len();
        Ok(())
    }

    /// Appends the items of an iterator, growing at most once. An iterator that misreports its
    /// length is read up to that length or to its end, whichever comes first.
    #[inline]
    pub fn try_extend(
        &mut self,
        values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    ) -> Result<(), MemoryError> {
        let values = values.into_iter();
        let mut written = 0;
        for (slot, value) in self.try_spare(values.len())?.iter_mut().zip(values) {
            slot.write(value);
            written += 1;
        }
        self.len += written;
        Ok(())
    }

    /// Sets the length, filling any new items with `value`.
    #[inline]
    pub fn try_resize(&mut self, len: usize, value: T) -> Result<(), MemoryError> {
        if len > self.len && size_of::<T>() != 0 {
            self.try_spare(len - self.len)?.fill(MaybeUninit::new(value));
        }
        self.len = len;
        Ok(())
    }

    /// Removes and returns the last item.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        self.len -= 1;
        Some(last)
    }

    /// Keeps the first `len` items, and the capacity.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Removes every item and keeps the capacity.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// The items' bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the items are initialised, and a `Pod` type has no padding.
        unsafe { slice::from_raw_parts(self.first().cast(), self.len * size_of::<T>()) }
    }

    /// The same memory as an array of bytes, without a copy and with the same alignment.
    ///
    /// The result is an owner for `bytes::Bytes::from_owner` or Arrow's
    /// `Buffer::from_custom_allocation`: it is `AsRef<[u8]> + Send + Sync + RefUnwindSafe`, and
    /// moving it does not move its bytes. They stay charged until the new owner drops it.
    pub fn into_bytes(self) -> PodArray<u8> {
        let len = self.as_bytes().len();
        PodArray { len, ..PodArray::over(self.allocation) }
    }

    #[inline]
    fn first(&self) -> *mut T {
        self.allocation.as_ptr().as_ptr().cast()
    }

    /// The next `count` slots. The caller writes some and then adds that many to `len`.
    #[inline]
    fn try_spare(&mut self, count: usize) -> Result<&mut [MaybeUninit<T>], MemoryError> {
        self.try_reserve(count)?;
        // SAFETY: `len + count <= capacity` after reserving, and `&mut self` makes this the only
        // reference into the allocation.
        Ok(unsafe { slice::from_raw_parts_mut(self.first().add(self.len).cast(), count) })
    }
}

impl<T: Pod> Deref for PodArray<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is aligned for `T` and its first `len` items are initialised.
        unsafe { slice::from_raw_parts(self.first(), self.len) }
    }
}

impl<T: Pod> DerefMut for PodArray<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only reference.
        unsafe { slice::from_raw_parts_mut(self.first(), self.len) }
    }
}

impl<T: Pod> Default for PodArray<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Pod> AsRef<[T]> for PodArray<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for PodArray<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> TryFrom<&[T]> for PodArray<T> {
    type Error = MemoryError;

    fn try_from(values: &[T]) -> Result<Self, MemoryError> {
        let mut array = Self::try_with_capacity(values.len())?;
        array.try_extend_from_slice(values)?;
        Ok(array)
    }
}

impl<'a, T: Pod> IntoIterator for &'a PodArray<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut PodArray<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<T: Pod + PartialEq> PartialEq for PodArray<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + Eq> Eq for PodArray<T> {}

impl<T: Pod + fmt::Debug> fmt::Debug for PodArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
