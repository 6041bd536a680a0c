//! A parallel iterator whose jobs run in a scope.
//!
//! rayon splits an iterator into sequential pieces, and feeds each to a folder on one thread. The folder
//! holds the scope's guard, so the adapters on both sides of this one run in the scope too. The
//! splitting and waiting between the pieces happen outside it.

use memweir_tracker::{Entered, MemTracker, untracked};
use rayon::iter::plumbing::{
    Consumer, Folder, Producer, ProducerCallback, Reducer, UnindexedConsumer,
};
use rayon::iter::{IndexedParallelIterator, ParallelIterator};

/// Adds [`tracked`](Self::tracked) to every parallel iterator.
pub trait TrackedParallelExt: ParallelIterator {
    /// Charges what the iterator's jobs allocate to `scope`. Put it last, just before `collect`,
    /// `for_each` or the like.
    ///
    /// It does not reach into nested parallel work, which `flat_map` is too. Use `flat_map_iter`, track
    /// the inner iterator as well, or use a [`pool`](super::pool).
    fn tracked(self, scope: &MemTracker) -> TrackedParallel<'_, Self> {
        TrackedParallel(Scoped { inner: self, scope })
    }
}

impl<I: ParallelIterator> TrackedParallelExt for I {}

/// What [`TrackedParallelExt::tracked`] returns.
#[derive(Clone, Debug)]
#[must_use = "iterators do nothing unless consumed"]
pub struct TrackedParallel<'a, I>(Scoped<'a, I>);

/// An iterator, consumer, reducer, producer or callback, with the scope for its work.
#[derive(Clone, Debug)]
struct Scoped<'a, T> {
    inner: T,
    scope: &'a MemTracker,
}

/// A folder or a sequential iterator, which keeps its thread in the scope while it lives.
struct Piece<'a, T> {
    inner: T,
    entered: Entered<'a>,
}

impl<I: ParallelIterator> ParallelIterator for TrackedParallel<'_, I> {
    type Item = I::Item;

    fn drive_unindexed<C: UnindexedConsumer<I::Item>>(self, consumer: C) -> C::Result {
        let Scoped { inner, scope } = self.0;
        untracked(|| inner.drive_unindexed(Scoped { inner: consumer, scope }))
    }

    fn opt_len(&self) -> Option<usize> {
        self.0.inner.opt_len()
    }
}

impl<I: IndexedParallelIterator> IndexedParallelIterator for TrackedParallel<'_, I> {
    fn len(&self) -> usize {
        self.0.inner.len()
    }

    fn drive<C: Consumer<I::Item>>(self, consumer: C) -> C::Result {
        let Scoped { inner, scope } = self.0;
        untracked(|| inner.drive(Scoped { inner: consumer, scope }))
    }

    fn with_producer<C: ProducerCallback<I::Item>>(self, callback: C) -> C::Output {
        let Scoped { inner, scope } = self.0;
        untracked(|| inner.with_producer(Scoped { inner: callback, scope }))
    }
}

impl<'a, T, C: Consumer<T>> Consumer<T> for Scoped<'a, C> {
    type Folder = Piece<'a, C::Folder>;
    type Reducer = Scoped<'a, C::Reducer>;
    type Result = C::Result;

    fn split_at(self, index: usize) -> (Self, Self, Self::Reducer) {
        let Self { inner, scope } = self;
        let (left, right, reducer) = inner.split_at(index);
        (
            Self { inner: left, scope },
            Self { inner: right, scope },
            Scoped { inner: reducer, scope },
        )
    }

    fn into_folder(self) -> Self::Folder {
        Piece { entered: self.scope.enter(), inner: self.inner.into_folder() }
    }

    fn full(&self) -> bool {
        self.inner.full()
    }
}

impl<T, C: UnindexedConsumer<T>> UnindexedConsumer<T> for Scoped<'_, C> {
    fn split_off_left(&self) -> Self {
        Self { inner: self.inner.split_off_left(), scope: self.scope }
    }

    fn to_reducer(&self) -> Self::Reducer {
        Scoped { inner: self.inner.to_reducer(), scope: self.scope }
    }
}

impl<T, R: Reducer<T>> Reducer<T> for Scoped<'_, R> {
    fn reduce(self, left: T, right: T) -> T {
        self.scope.in_scope(|| self.inner.reduce(left, right))
    }
}

impl<T, F: Folder<T>> Folder<T> for Piece<'_, F> {
    type Result = F::Result;

    fn consume(self, item: T) -> Self {
        Self { inner: self.inner.consume(item), entered: self.entered }
    }

    fn consume_iter<I: IntoIterator<Item = T>>(self, items: I) -> Self {
        Self { inner: self.inner.consume_iter(items), entered: self.entered }
    }

    fn complete(self) -> F::Result {
        self.inner.complete()
    }

    fn full(&self) -> bool {
        self.inner.full()
    }
}

impl<T, C: ProducerCallback<T>> ProducerCallback<T> for Scoped<'_, C> {
    type Output = C::Output;

    fn callback<P: Producer<Item = T>>(self, producer: P) -> C::Output {
        self.inner.callback(Scoped { inner: producer, scope: self.scope })
    }
}

impl<'a, P: Producer> Producer for Scoped<'a, P> {
    type Item = P::Item;
    type IntoIter = Piece<'a, P::IntoIter>;

    fn into_iter(self) -> Self::IntoIter {
        Piece { entered: self.scope.enter(), inner: self.inner.into_iter() }
    }

    fn min_len(&self) -> usize {
        self.inner.min_len()
    }

    fn max_len(&self) -> usize {
        self.inner.max_len()
    }

    fn split_at(self, index: usize) -> (Self, Self) {
        let Self { inner, scope } = self;
        let (left, right) = inner.split_at(index);
        (Self { inner: left, scope }, Self { inner: right, scope })
    }
}

impl<I: Iterator> Iterator for Piece<'_, I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.inner.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<I: DoubleEndedIterator> DoubleEndedIterator for Piece<'_, I> {
    fn next_back(&mut self) -> Option<I::Item> {
        self.inner.next_back()
    }
}

impl<I: ExactSizeIterator> ExactSizeIterator for Piece<'_, I> {}
