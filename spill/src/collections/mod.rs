//! Collections that spill, for synchronous code: a [`Sorter`], a [`FoldMap`] and a [`Queue`].
//!
//! Each stays in memory while it fits, and goes to disk when its task or another needs the room.
//! That works while its owner's thread is elsewhere or asleep. Clones share one collection, so
//! several threads can fill it. Calls block while they wait for memory or for the disk.
//!
//! ```
//! use memweir_spill::collections::CollectionsExt;
//! # use memweir_tracker::{MemoryManager, TaskKind};
//! # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
//!
//! let mut sorter = task.sorter::<String>();
//! for word in ["yam", "fig", "pea"] {
//!     sorter.push(word.to_owned())?;
//! }
//! assert_eq!(sorter.finish()?.collect::<Result<Vec<_>, _>>()?, ["fig", "pea", "yam"]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// What all three are built on, lowest first.
mod item;
mod reader;
mod shape;
mod shared;
mod sizes;
mod storage;
mod writer;

// The external sort under the sorter and the map.
mod buffer;
mod merge;
mod order;
mod plan;
mod runs;
mod sorting;

mod fold_map;
mod queue;
mod sorter;

use std::cmp::Ordering;

pub use fold_map::FoldMap;
pub use item::Item;
use memweir_tracker::Task;
use order::Order;
pub use queue::Queue;
pub use sorter::{Sorted, Sorter};

/// Makes collections that are charged to a [`Task`], and keep it from ending.
pub trait CollectionsExt {
    /// A sorter by `T`'s own order. It is not stable: equal items come in any order.
    fn sorter<T: Item + Ord>(&self) -> Sorter<T>;

    /// A stable sorter by `compare`.
    fn sorter_by<T: Item>(
        &self,
        compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static,
    ) -> Sorter<T>;

    /// A stable sorter by `key`, which is called for every comparison. To borrow the key from the
    /// item, use [`sorter_by`](Self::sorter_by).
    fn sorter_by_key<T: Item, K: Ord>(
        &self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Sorter<T> {
        self.sorter_by(move |a, b| key(a).cmp(&key(b)))
    }

    /// A map in which `fold` merges a later value into an earlier one of the same key.
    ///
    /// Either value may be a fold of several, so `fold` must be associative.
    fn fold_map<K: Item + Ord, V: Item>(
        &self,
        fold: impl Fn(&mut V, V) + Send + Sync + 'static,
    ) -> FoldMap<K, V>;

    /// A first-in, first-out queue.
    fn queue<T: Item>(&self) -> Queue<T>;
}

impl CollectionsExt for Task {
    fn sorter<T: Item + Ord>(&self) -> Sorter<T> {
        Sorter::new(self, "sorter", Order::unstable(T::cmp))
    }

    fn sorter_by<T: Item>(
        &self,
        compare: impl Fn(&T, &T) -> Ordering + Send + Sync + 'static,
    ) -> Sorter<T> {
        Sorter::new(self, "sorter", Order::stable(compare))
    }

    fn fold_map<K: Item + Ord, V: Item>(
        &self,
        fold: impl Fn(&mut V, V) + Send + Sync + 'static,
    ) -> FoldMap<K, V> {
        FoldMap::new(self, fold)
    }

    fn queue<T: Item>(&self) -> Queue<T> {
        Queue::new(self)
    }
}
