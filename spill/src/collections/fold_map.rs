//! [`FoldMap`]: a stable sort by key that folds equal neighbours in every run and every merge.

use std::fmt;
use std::sync::Arc;

use memweir_tracker::Task;

use super::item::Item;
use super::order::Order;
use super::sorter::{Sorted, Sorter};
use crate::error::Error;

/// Folds the values of each key into one. [`CollectionsExt`](super::CollectionsExt) makes one.
///
/// A clone adds to the same map. Each clone's values are folded in the order that it inserted them.
///
/// ```
/// # use memweir_spill::collections::CollectionsExt;
/// # use memweir_tracker::{MemoryManager, TaskKind};
/// # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
/// let mut counts = task.fold_map(|count: &mut u64, more| *count += more);
/// for letter in "weewe".chars() {
///     counts.insert(letter, 1)?;
/// }
/// assert_eq!(counts.finish()?.collect::<Result<Vec<_>, _>>()?, [('e', 3), ('w', 2)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FoldMap<K: Item, V: Item>(Sorter<(K, V)>);

impl<K: Item + Ord, V: Item> FoldMap<K, V> {
    pub(super) fn new(task: &Task, fold: impl Fn(&mut V, V) + Send + Sync + 'static) -> Self {
        let mut order = Order::<(K, V)>::stable(|a, b| a.0.cmp(&b.0));
        order.fold = Some(Arc::new(move |earlier, later| fold(&mut earlier.1, later.1)));
        Self(Sorter::new(task, "fold map", order))
    }

    /// Adds a value to those of `key`. It waits and fails as [`Sorter::push`] does.
    #[inline]
    pub fn insert(&mut self, key: K, value: V) -> Result<(), Error> {
        self.0.push((key, value))
    }

    /// Ends the input, and gives each key once, in order. It fails as [`Sorter::finish`] does.
    pub fn finish(self) -> Result<Sorted<(K, V)>, Error> {
        self.0.finish()
    }
}

impl<K: Item, V: Item> Clone for FoldMap<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Item, V: Item> fmt::Debug for FoldMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FoldMap").field(&self.0).finish()
    }
}
