//! Items as the caller made them, before they are encoded.
//!
//! Their heap blocks are charged to whichever scope made them, or to none. So the buffer counts an
//! estimate of them by hand, and a sorter keeps only a few runs' worth in this form.

use std::collections::VecDeque;

use memweir_tracker::{MemTracker, untracked};

use super::item::{Item, shape_of};
use super::order::{Folder, Order};
use super::sizes::Sizes;
use super::writer::{Run, RunWriter};
use crate::error::Error;

/// Sorted items point all over the heap, so their strings are fetched this far ahead.
const PREFETCHED_ITEMS: usize = 16;

/// What one handle has gathered without taking a lock.
pub(super) struct Batch<T> {
    pub(super) items: Vec<T>,
    pub(super) heap_bytes: usize,
}

pub(super) struct Buffer<T> {
    pub(super) items: VecDeque<T>,
    /// The items' heap, and the scratch memory of a stable sort.
    counted_bytes: usize,
    tracker: MemTracker,
}

impl<T: Item> Buffer<T> {
    pub(super) fn new(tracker: &MemTracker) -> Self {
        Self { items: VecDeque::new(), counted_bytes: 0, tracker: tracker.clone() }
    }

    /// All that it holds.
    pub(super) fn allocated_bytes(&self) -> usize {
        self.items.capacity() * size_of::<T>() + self.counted_bytes
    }

    /// What it holds without its spare capacity.
    pub(super) fn used_bytes(&self) -> usize {
        self.items.len() * size_of::<T>().max(1) + self.counted_bytes
    }

    fn bytes_to_count(batch: &Batch<T>, order: &Order<T>) -> usize {
        batch.heap_bytes + if order.is_stable { size_of_val(&*batch.items) } else { 0 }
    }

    /// The capacity to grow to for `batch`. It grows fourfold, but not beyond what a run will need.
    fn next_capacity(&self, batch: &Batch<T>, run_bytes: usize) -> Option<usize> {
        let len = self.items.len();
        let run_items = run_bytes / self.used_bytes().checked_div(len).unwrap_or(1);
        let capacity = (4 * len).min(run_items).max(len + len / 8) + batch.items.len();
        (len + batch.items.len() > self.items.capacity()).then_some(capacity)
    }

    /// The most that [`append`](Self::append) takes, even if the buffer is spilled first.
    pub(super) fn bytes_to_add(
        &self,
        batch: &Batch<T>,
        order: &Order<T>,
        run_bytes: usize,
    ) -> usize {
        let capacity = self.next_capacity(batch, run_bytes).unwrap_or(batch.items.len());
        // The heap rounds an allocation up by as much as a quarter.
        capacity * size_of::<T>() / 4 * 5 + Self::bytes_to_count(batch, order)
    }

    pub(super) fn append(&mut self, batch: &mut Batch<T>, order: &Order<T>, run_bytes: usize) {
        if let Some(capacity) = self.next_capacity(batch, run_bytes) {
            self.tracker.in_scope(|| self.items.reserve_exact(capacity - self.items.len()));
        }
        let bytes = Self::bytes_to_count(batch, order);
        self.tracker.consume(bytes);
        self.counted_bytes += bytes;
        self.items.extend(batch.items.drain(..));
        batch.heap_bytes = 0;
    }

    /// The first item, with an estimate of its memory. It counts until [`uncount`](Self::uncount).
    #[inline(always)]
    pub(super) fn pop(&mut self, sizes: &Sizes) -> Result<Option<(T, usize)>, Error> {
        let Some(item) = self.items.pop_front() else { return Ok(None) };
        let bytes = sizes.memory_bytes::<T>(shape_of(&item)?);
        Ok(Some((item, bytes)))
    }

    /// Sorts and encodes the items. The buffer is empty afterwards, and keeps its capacity.
    pub(super) fn write_run(
        &mut self,
        order: &Order<T>,
        mut writer: RunWriter,
    ) -> Result<Run, Error> {
        // The sort's scratch memory and the folded items are counted by hand already.
        untracked(|| {
            order.sort(self.items.make_contiguous());
            let mut folder = Folder::new();
            while let Some(item) = self.items.pop_front() {
                self.items.get(PREFETCHED_ITEMS).map(shape_of).transpose()?;
                folder.feed(order, item, 0).map_or(Ok(()), |item| writer.push(&item))?;
            }
            folder.finish().map_or(Ok(()), |item| writer.push(&item))
        })?;
        // This moves the empty ring back to the start of its memory.
        self.items.clear();
        self.uncount(usize::MAX);
        writer.take_run()
    }
}

impl<T> Buffer<T> {
    pub(super) fn uncount(&mut self, bytes: usize) {
        let bytes = bytes.min(self.counted_bytes);
        self.counted_bytes -= bytes;
        self.tracker.release(bytes);
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        self.items.clear();
        self.uncount(usize::MAX);
    }
}
