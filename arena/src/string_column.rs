//! A column of byte strings.
//!
//! The strings lie end to end in one array, and string `i` is `offsets[i]..offsets[i + 1]` of it.
//! A column without strings has no offsets at all, so that a new one allocates nothing.

use std::fmt;
use std::ops::Index;

use memweir_tracker::MemoryError;

use crate::PodArray;

/// An append-only column of byte strings in two allocations.
///
/// ```
/// use memweir_arena::StringColumn;
///
/// let mut names = StringColumn::new();
/// names.try_push(b"sluice")?;
/// names.try_push(b"")?;
/// assert_eq!(&names[0], b"sluice");
/// assert_eq!(names.iter().map(<[u8]>::len).collect::<Vec<_>>(), [6, 0]);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
#[derive(Default, PartialEq, Eq)]
pub struct StringColumn {
    offsets: PodArray<u64>,
    bytes: PodArray<u8>,
}

impl StringColumn {
    /// An empty column. It allocates nothing.
    pub const fn new() -> Self {
        Self { offsets: PodArray::new(), bytes: PodArray::new() }
    }

    /// The number of strings.
    #[inline]
    pub fn len(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    /// Whether there are no strings.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    /// The string at `index`, if there is one.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        let &[start, end] = self.offsets.get(index..)?.first_chunk()?;
        Some(&self.bytes[start as usize..end as usize])
    }

    /// The strings in order.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + DoubleEndedIterator + Clone {
        let bytes = &*self.bytes;
        self.offsets.array_windows().map(move |&[start, end]| &bytes[start as usize..end as usize])
    }

    /// All the strings, end to end.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Appends a string.
    #[inline]
    pub fn try_push(&mut self, value: &[u8]) -> Result<(), MemoryError> {
        // With room in both arrays, no step below can fail and leave the others done.
        self.try_reserve(1, value.len())?;
        if self.offsets.is_empty() {
            self.offsets.try_push(0)?;
        }
        self.bytes.try_extend_from_slice(value)?;
        self.offsets.try_push(self.bytes.len() as u64)
    }

    /// Makes room for `items` more strings of `bytes` in all.
    #[inline]
    pub fn try_reserve(&mut self, items: usize, bytes: usize) -> Result<(), MemoryError> {
        self.offsets.try_reserve(self.offsets_for(items))?;
        self.bytes.try_reserve(bytes)
    }

    #[inline]
    fn offsets_for(&self, items: usize) -> usize {
        items.saturating_add(usize::from(items > 0 && self.offsets.is_empty()))
    }

    /// Keeps the first `len` strings, and the capacity.
    pub fn truncate(&mut self, len: usize) {
        if len == 0 {
            self.clear();
        } else if let Some(&end) = self.offsets.get(len) {
            self.offsets.truncate(len + 1);
            self.bytes.truncate(end as usize);
        }
    }

    /// Removes every string and keeps the capacity.
    pub fn clear(&mut self) {
        self.offsets.clear();
        self.bytes.clear();
    }

    /// The bytes that the column is charged for.
    pub fn allocated_bytes(&self) -> usize {
        self.offsets.allocated_bytes() + self.bytes.allocated_bytes()
    }

    /// The most bytes held above [`allocated_bytes`](Self::allocated_bytes) while `items` strings
    /// of `bytes` in all are added.
    pub fn bytes_to_add(&self, items: usize, bytes: usize) -> usize {
        let offsets = self.offsets.bytes_to_add(self.offsets_for(items));
        offsets.saturating_add(self.bytes.bytes_to_add(bytes))
    }

    /// The offsets and the bytes, without a copy. There are `len() + 1` offsets, from 0, as in
    /// Arrow's large binary layout, or none if the column is empty.
    pub fn into_parts(self) -> (PodArray<u64>, PodArray<u8>) {
        (self.offsets, self.bytes)
    }
}

impl Index<usize> for StringColumn {
    type Output = [u8];

    #[inline]
    #[track_caller]
    fn index(&self, index: usize) -> &[u8] {
        match self.get(index) {
            Some(value) => value,
            None => panic!("index {index} is out of range for {} strings", self.len()),
        }
    }
}

impl fmt::Debug for StringColumn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(String::from_utf8_lossy)).finish()
    }
}
