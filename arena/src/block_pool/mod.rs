//! A fixed set of blocks that circulate between producers and consumers.
//!
//! Each block is free, being filled, queued, or being read. A guard owns it while it is being
//! filled or read, and dropping the guard frees it, so an error or a panic loses no block. Blocks
//! stay charged to whoever allocated them, and are dropped with the last handle or guard.

mod queue;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Poll;

use queue::Queue;

/// Reusable blocks whose number bounds a scan's memory and how far it runs ahead. Two give double
/// buffering. Both sides can block or `await`, on any executor.
///
/// ```
/// use memweir_arena::{BlockPool, PodArray};
///
/// let pool = BlockPool::try_new(2, || PodArray::<u64>::try_with_capacity(1024))?;
/// let (producer, consumer) = pool.split();
///
/// std::thread::spawn(move || {
///     for batch in 0..10 {
///         let Some(mut block) = producer.acquire_blocking() else { return };
///         block.clear();
///         block.try_resize(1024, batch).expect("the block has room");
///         block.send();
///     }
/// });
///
/// let mut sum = 0;
/// while let Some(block) = consumer.recv_blocking() {
///     sum += block.iter().sum::<u64>();
/// }
/// assert_eq!(sum, 45 * 1024);
/// # Ok::<(), memweir_arena::MemoryError>(())
/// ```
pub struct BlockPool<T> {
    /// Closed when the last consumer goes.
    free: Queue<T>,
    /// Closed when the last producer goes.
    filled: Queue<T>,
}

impl<T> BlockPool<T> {
    /// A pool of `blocks` results of `make`, or its first error. The pool never makes another.
    ///
    /// # Panics
    /// If `blocks` is 0.
    pub fn try_new<E>(blocks: usize, mut make: impl FnMut() -> Result<T, E>) -> Result<Self, E> {
        assert!(blocks > 0, "a pool needs at least one block");
        // The queues are sized by `blocks`, so an absurd count must be refused by `make` first.
        let made = (0..blocks).map(|_| make()).collect::<Result<Vec<T>, E>>()?;
        let pool = Self { free: Queue::new(blocks), filled: Queue::new(blocks) };
        made.into_iter().for_each(|block| pool.free.push(block));
        Ok(pool)
    }

    /// The pool's two ends. Clone them for more producers or consumers.
    pub fn split(self) -> (Producer<T>, Consumer<T>) {
        let pool = Arc::new(self);
        let producers = End { pool: Arc::clone(&pool), feeds: |pool| &pool.filled };
        let consumers = End { pool, feeds: |pool| &pool.free };
        (Producer(Arc::new(producers)), Consumer(Arc::new(consumers)))
    }
}

/// Shared by all the handles of one side. When the last goes, the other side stops waiting.
struct End<T> {
    pool: Arc<BlockPool<T>>,
    feeds: fn(&BlockPool<T>) -> &Queue<T>,
}

impl<T> Drop for End<T> {
    fn drop(&mut self) {
        (self.feeds)(&self.pool).close();
    }
}

/// The end of a [`BlockPool`] that fills blocks.
pub struct Producer<T>(Arc<End<T>>);

impl<T> Producer<T> {
    /// Waits for a free block, which still holds what it last held. `None` means that every
    /// consumer has gone. Dropping the future loses nothing.
    pub async fn acquire(&self) -> Option<FreeBlock<'_, T>> {
        self.guard(self.0.pool.free.pop().await)
    }

    /// [`acquire`](Self::acquire), blocking the thread.
    pub fn acquire_blocking(&self) -> Option<FreeBlock<'_, T>> {
        self.guard(self.0.pool.free.pop_blocking())
    }

    /// [`acquire`](Self::acquire), or `Pending` if that would wait. It arranges no wake-up.
    pub fn try_acquire(&self) -> Poll<Option<FreeBlock<'_, T>>> {
        self.0.pool.free.try_pop().map(|block| self.guard(block))
    }

    fn guard(&self, block: Option<T>) -> Option<FreeBlock<'_, T>> {
        let pool = &*self.0.pool;
        let guard = FreeBlock { block: Some(block?), pool };
        // Nobody would read it, so tell the producer to stop.
        (!pool.free.is_closed()).then_some(guard)
    }
}

/// The end of a [`BlockPool`] that reads blocks. Each block goes to one consumer.
pub struct Consumer<T>(Arc<End<T>>);

impl<T> Consumer<T> {
    /// Waits for the oldest block that was sent. `None` means that every producer has gone and
    /// nothing is queued. Dropping the future loses nothing.
    pub async fn recv(&self) -> Option<FilledBlock<T>> {
        self.guard(self.0.pool.filled.pop().await)
    }

    /// [`recv`](Self::recv), blocking the thread.
    pub fn recv_blocking(&self) -> Option<FilledBlock<T>> {
        self.guard(self.0.pool.filled.pop_blocking())
    }

    /// [`recv`](Self::recv), or `Pending` if that would wait. It arranges no wake-up.
    pub fn try_recv(&self) -> Poll<Option<FilledBlock<T>>> {
        self.0.pool.filled.try_pop().map(|block| self.guard(block))
    }

    fn guard(&self, block: Option<T>) -> Option<FilledBlock<T>> {
        Some(FilledBlock { block: Some(block?), pool: Arc::clone(&self.0.pool) })
    }
}

/// A block to fill and [`send`](Self::send). Dropping it instead gives it back.
///
/// It borrows its [`Producer`], so consumers cannot see the end of the stream while it may still
/// be sent.
#[derive(Debug)]
pub struct FreeBlock<'p, T> {
    block: Option<T>,
    pool: &'p BlockPool<T>,
}

impl<T> FreeBlock<'_, T> {
    /// Queues the block for the consumers. It never waits.
    pub fn send(mut self) {
        if let Some(block) = self.block.take() {
            self.pool.filled.push(block);
        }
    }
}

/// A block to read. It may outlive its [`Consumer`]. Dropping it gives it back to the producers.
#[derive(Debug)]
pub struct FilledBlock<T> {
    block: Option<T>,
    pool: Arc<BlockPool<T>>,
}

macro_rules! block_guard {
    ($guard:ty) => {
        impl<T> Deref for $guard {
            type Target = T;

            fn deref(&self) -> &T {
                self.block.as_ref().expect("a guard has its block until it is consumed")
            }
        }

        impl<T> DerefMut for $guard {
            fn deref_mut(&mut self) -> &mut T {
                self.block.as_mut().expect("a guard has its block until it is consumed")
            }
        }

        impl<T> Drop for $guard {
            fn drop(&mut self) {
                if let Some(block) = self.block.take() {
                    self.pool.free.push(block);
                }
            }
        }
    };
}

block_guard!(FreeBlock<'_, T>);
block_guard!(FilledBlock<T>);

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Clone for Consumer<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for BlockPool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPool")
            .field("blocks", &self.free.capacity())
            .field("free", &self.free.len())
            .field("filled", &self.filled.len())
            .finish()
    }
}

impl<T> fmt::Debug for Producer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Producer").field(&self.0.pool).finish()
    }
}

impl<T> fmt::Debug for Consumer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.0.pool).finish()
    }
}
