//! [`Sorter`] and its output. Each moves items to or from the shared sort a batch at a time.

use std::collections::VecDeque;
use std::fmt;
use std::iter::FusedIterator;
use std::mem::needs_drop;
use std::sync::Arc;

use memweir_tracker::Task;

use super::buffer::Batch;
use super::item::{Item, shape_of};
use super::order::Order;
use super::shape::Shape;
use super::shared::Shared;
use super::sizes::Sizes;
use super::sorting::Sorting;
use super::storage::Storage;
use crate::error::Error;

/// Sorts more items than fit in memory. [`CollectionsExt`](super::CollectionsExt) makes one.
///
/// A clone adds to the same sort, so give one to each thread. A stable sort keeps the order of each
/// clone's items, and has none between clones.
pub struct Sorter<T: Item> {
    shared: Arc<Shared<Sorting<T>>>,
    batch: Batch<T>,
    /// The batch is passed on at either size.
    batch_items: usize,
    batch_bytes: usize,
    /// The least memory in use since the batch began. Growth from there shows what no estimate sees.
    least_used_bytes: usize,
    sizes: Arc<Sizes>,
}

impl<T: Item> Sorter<T> {
    pub(super) fn new(task: &Task, label: &str, order: Order<T>) -> Self {
        let storage = Storage::new(task, label);
        Self::of(Shared::new(task, &storage, Sorting::new(task, &storage, order)))
    }

    fn of(shared: Arc<Shared<Sorting<T>>>) -> Self {
        let batch = Batch { items: Vec::new(), heap_bytes: 0 };
        let (batch_bytes, sizes) =
            (shared.storage().batch_bytes(), Arc::clone(&shared.storage().sizes));
        Self { shared, batch, batch_items: 1, batch_bytes, least_used_bytes: usize::MAX, sizes }
    }

    /// Keeps one of each set of items that compare equal. A stable sorter keeps the first.
    #[must_use]
    pub fn dedup(self) -> Self {
        // A sort that has failed gives its error at the next call.
        _ = self.shared.turn().with(|sorting| {
            sorting.runs.order.fold = Some(Arc::new(|_, _| {}));
            Ok(())
        });
        self
    }

    /// Adds an item. It may wait for memory or for the disk.
    ///
    /// # Errors
    ///
    /// [`Error::Item`] if the item cannot be stored, which leaves the others as they were. After any
    /// other error the sorter is empty, and its clones and [`finish`](Self::finish) fail too.
    #[inline(always)]
    pub fn push(&mut self, item: T) -> Result<(), Error> {
        let shape = shape_of(&item)?;
        if self.batch.items.is_empty() || self.sizes.needs_sample::<T>(shape) {
            return self.push_sample(item, shape);
        }
        self.add(item, shape)
    }

    #[cold]
    fn push_sample(&mut self, item: T, shape: Shape) -> Result<(), Error> {
        match self.shared.sample(&item, shape) {
            Ok(()) => self.add(item, shape),
            Err(error @ Error::Item { .. }) => Err(error),
            Err(error) => self.fail(error),
        }
    }

    #[inline(always)]
    fn add(&mut self, item: T, shape: Shape) -> Result<(), Error> {
        self.batch.items.push(item);
        let mut is_full = self.batch.items.len() >= self.batch_items;
        if needs_drop::<T>() {
            let used_bytes = self.shared.task.flushed_and_process_bytes();
            self.least_used_bytes = self.least_used_bytes.min(used_bytes);
            self.batch.heap_bytes += self.sizes.memory_bytes::<T>(shape) - size_of::<T>();
            is_full |=
                self.batch.heap_bytes.max(used_bytes - self.least_used_bytes) >= self.batch_bytes;
        }
        if is_full { self.flush() } else { Ok(()) }
    }

    #[cold]
    fn flush(&mut self) -> Result<(), Error> {
        let items = self.batch.items.len();
        if items == 0 {
            return Ok(());
        }
        let outcome = self.shared.turn().absorb(&mut self.batch);
        let bytes = match outcome {
            Ok(bytes) => bytes,
            Err(error) => return self.fail(error),
        };
        self.batch_items = (items * self.batch_bytes / bytes).clamp(1, 2 * self.batch_items);
        self.least_used_bytes = self.shared.task.flushed_and_process_bytes();
        Ok(())
    }

    /// A sort that lacks items must give no result.
    fn fail(&mut self, error: Error) -> Result<(), Error> {
        (self.batch, self.batch_items) = (Batch { items: Vec::new(), heap_bytes: 0 }, 1);
        self.shared.turn().with(|_| Err(error))
    }

    /// Ends the input, and gives the items in order.
    ///
    /// # Errors
    ///
    /// [`Error::StillShared`] while a clone lives, since that could hold items that were pushed.
    pub fn finish(mut self) -> Result<Sorted<T>, Error> {
        if let clones @ 1.. = Arc::strong_count(&self.shared) - 1 {
            return Err(Error::StillShared { clones });
        }
        self.flush()?;
        self.shared.turn().end_input()?;
        Ok(Sorted { shared: Some(Arc::clone(&self.shared)), batch: VecDeque::new() })
    }
}

impl<T: Item> Clone for Sorter<T> {
    fn clone(&self) -> Self {
        Self::of(Arc::clone(&self.shared))
    }
}

impl<T: Item> Drop for Sorter<T> {
    fn drop(&mut self) {
        if Arc::strong_count(&self.shared) > 1 {
            // An error is kept for `finish`.
            _ = self.flush();
        }
    }
}

/// The items of a [`Sorter`] or a [`FoldMap`](super::FoldMap), in order. It ends after an error.
///
/// What it has not given out yet can still be revoked. Items that it decodes are charged to the scope
/// that it is called in.
pub struct Sorted<T: Item> {
    shared: Option<Arc<Shared<Sorting<T>>>>,
    batch: VecDeque<T>,
}

impl<T: Item> Sorted<T> {
    #[cold]
    fn refill(&mut self) -> Result<(), Error> {
        while self.batch.is_empty()
            && let Some(shared) = self.shared.take()
        {
            let has_ended =
                shared.turn().read(&mut self.batch).inspect_err(|_| self.batch.clear())?;
            self.shared = (!has_ended).then_some(shared);
        }
        Ok(())
    }
}

impl<T: Item> Iterator for Sorted<T> {
    type Item = Result<T, Error>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.batch.is_empty()
            && let Err(error) = self.refill()
        {
            return Some(Err(error));
        }
        self.batch.pop_front().map(Ok)
    }
}

impl<T: Item> FusedIterator for Sorted<T> {}

impl<T: Item> fmt::Debug for Sorter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sorter").field("task", &self.shared.task).finish_non_exhaustive()
    }
}

impl<T: Item> fmt::Debug for Sorted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let task = self.shared.as_ref().map(|shared| &shared.task);
        f.debug_struct("Sorted").field("task", &task).finish_non_exhaustive()
    }
}
