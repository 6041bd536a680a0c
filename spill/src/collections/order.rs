//! How items compare, and what becomes of equal ones.

use std::cmp::Ordering;
use std::sync::Arc;
use std::thread;

use super::item::{Item, shape_of};
use super::shared::panicked;
use super::storage::start_helper;
use crate::error::Error;
use crate::sort::LoserTree;

/// Fewer items are sorted in about the time that a second thread takes to start.
const LEAST_PARALLEL_ITEMS: usize = 1 << 15;

/// The loops that compare. Each is compiled for the caller's function, so it takes one dynamic call.
pub(super) trait Compare<T>: Send + Sync {
    fn compare(&self, a: &T, b: &T) -> Ordering;
    fn sort(&self, items: &mut [T], is_stable: bool);
    fn select(&self, items: &mut [T], rank: usize);
    fn replay(&self, tree: &mut LoserTree, heads: &[Option<T>]);
}

impl<T, F: Fn(&T, &T) -> Ordering + Send + Sync> Compare<T> for F {
    fn compare(&self, a: &T, b: &T) -> Ordering {
        self(a, b)
    }

    fn sort(&self, items: &mut [T], is_stable: bool) {
        if is_stable { items.sort_by(self) } else { items.sort_unstable_by(self) }
    }

    fn select(&self, items: &mut [T], rank: usize) {
        items.select_nth_unstable_by(rank, self);
    }

    fn replay(&self, tree: &mut LoserTree, heads: &[Option<T>]) {
        tree.replay(|a, b| precedes(heads, a, b, self));
    }
}

/// Whether run `a` has the next item. Of equal items the earlier run's goes first.
#[inline(always)]
pub(super) fn precedes<T>(
    heads: &[Option<T>],
    a: usize,
    b: usize,
    compare: impl Fn(&T, &T) -> Ordering,
) -> bool {
    match (&heads[a], &heads[b]) {
        (Some(first), Some(second)) => (compare(first, second) as i8) < i8::from(a < b),
        (first, _) => first.is_some(),
    }
}

type Fold<T> = dyn Fn(&mut T, T) + Send + Sync;

pub(super) struct Order<T> {
    pub(super) compare: Arc<dyn Compare<T>>,
    pub(super) is_stable: bool,
    /// Merges a later item into an equal earlier one.
    pub(super) fold: Option<Arc<Fold<T>>>,
}

impl<T> Clone for Order<T> {
    fn clone(&self) -> Self {
        Self { compare: Arc::clone(&self.compare), fold: self.fold.clone(), ..*self }
    }
}

impl<T: Item> Order<T> {
    pub(super) fn stable(compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static) -> Self {
        Self { compare: Arc::new(compare), is_stable: true, fold: None }
    }

    pub(super) fn unstable(compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static) -> Self {
        Self { is_stable: false, ..Self::stable(compare) }
    }

    pub(super) fn sort(&self, items: &mut [T]) {
        self.compare.sort(items, self.is_stable);
    }

    /// Sorts the two sides of the median on two threads, if that is allowed and pays.
    pub(super) fn sort_in_parallel(&self, items: &mut [T]) -> Result<(), Error> {
        let (len, compare) = (items.len(), &*self.compare);
        let is_sorted = || items.is_sorted_by(|a, b| compare.compare(a, b).is_le());
        if self.is_stable || len < LEAST_PARALLEL_ITEMS || is_sorted() {
            self.sort(items);
            return Ok(());
        }
        compare.select(items, len / 2);
        let (low, high) = items.split_at_mut(len / 2);
        thread::scope(|scope| {
            let helper = start_helper(|builder| builder.spawn_scoped(scope, || self.sort(low)))?;
            self.sort(high);
            helper.join().map_err(|payload| panicked(&*payload))
        })
    }
}

/// Folds the equal neighbours of a sorted sequence.
pub(super) struct Folder<T> {
    pending: Option<T>,
    /// The memory of `pending` when it was last measured, and that of the items folded into it since.
    measured_bytes: usize,
    added_bytes: usize,
}

impl<T: Item> Folder<T> {
    pub(super) fn new() -> Self {
        Self { pending: None, measured_bytes: 0, added_bytes: 0 }
    }

    /// Takes an item of about `bytes`, and gives one that is complete.
    #[inline(always)]
    pub(super) fn feed(&mut self, order: &Order<T>, item: T, bytes: usize) -> Option<T> {
        let Some(fold) = &order.fold else { return Some(item) };
        if let Some(pending) = &mut self.pending
            && order.compare.compare(pending, &item).is_eq()
        {
            fold(pending, item);
            self.added_bytes += bytes;
            return None;
        }
        (self.measured_bytes, self.added_bytes) = (bytes, 0);
        self.pending.replace(item)
    }

    /// Measures the item that is not complete, if it may have doubled.
    pub(super) fn measure(&mut self) -> Result<(), Error> {
        if let Some(pending) =
            self.pending.as_ref().filter(|_| self.added_bytes > self.measured_bytes)
        {
            (self.measured_bytes, self.added_bytes) = (shape_of(pending)?.memory_bytes::<T>(), 0);
        }
        Ok(())
    }

    /// Room for that item, and for a copy of twice its size as it grows.
    pub(super) fn bytes_to_grow(&self) -> usize {
        3 * (self.measured_bytes + self.added_bytes)
    }

    pub(super) fn finish(&mut self) -> Option<T> {
        self.pending.take()
    }
}
