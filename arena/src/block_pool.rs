//! A fixed set of blocks that circulate between producers and consumers.
//!
//! Two channels carry them: `free` to the producers, and `filled` to the consumers. Each has room
//! for every block, so sending never waits. A guard owns a block while it is being filled or read,
//! and returns it to `free` on drop, so an error or a panic loses no block. Blocks stay charged to
//! the scope that allocated them.

use std::ops::{Deref, DerefMut};
use std::task::Poll;

use async_channel::{Receiver, Sender, TryRecvError, WeakSender};
use memweir_tracker::untracked;

/// Reusable blocks whose number bounds a producer's memory and how far it runs ahead. Two give
/// double buffering. Both sides can block or `await`. A waker must not poll or drop its task inside
/// `wake`, and a waiting future must be polled or dropped once it is woken.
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
#[derive(Debug)]
pub struct BlockPool<T>(Producer<T>, Consumer<T>);

impl<T> BlockPool<T> {
    /// A pool of `blocks` results of `make`, or its first error. The pool never makes another.
    ///
    /// # Panics
    /// If `blocks` is 0.
    pub fn try_new<E>(blocks: usize, mut make: impl FnMut() -> Result<T, E>) -> Result<Self, E> {
        assert!(blocks > 0, "a pool needs at least one block");
        // The channels are sized by `blocks`, so an absurd count must be refused by `make` first.
        let made = (0..blocks).map(|_| make()).collect::<Result<Vec<T>, E>>()?;
        let (to_free, free) = async_channel::bounded(blocks);
        let (to_filled, filled) = async_channel::bounded(blocks);
        // A channel allocates its wait lists on first use. Using both channels here keeps those
        // lists from being charged to whichever task uses the pool first.
        for mut block in made {
            for (sender, receiver) in [(&to_filled, &filled), (&to_free, &free)] {
                _ = sender.try_send(block);
                block = receiver.try_recv().expect("a block was just sent");
            }
            _ = to_free.try_send(block);
        }
        let producer = Producer { free, to_filled, to_free: to_free.downgrade() };
        Ok(Self(producer, Consumer { filled, to_free }))
    }

    /// The pool's two ends. Clone them for more producers or consumers.
    pub fn split(self) -> (Producer<T>, Consumer<T>) {
        (self.0, self.1)
    }
}

/// The end of a [`BlockPool`] that fills blocks.
#[derive(Debug)]
pub struct Producer<T> {
    free: Receiver<T>,
    to_filled: Sender<T>,
    /// Weak, so that `free` closes when the last consumer is dropped.
    to_free: WeakSender<T>,
}

impl<T> Producer<T> {
    /// Waits for a free block, which keeps its previous contents. `None` means that every
    /// consumer has been dropped. The future is cancel-safe.
    pub async fn acquire(&self) -> Option<FreeBlock<'_, T>> {
        self.guard(self.free.recv().await.ok())
    }

    /// [`acquire`](Self::acquire), blocking the thread.
    pub fn acquire_blocking(&self) -> Option<FreeBlock<'_, T>> {
        self.guard(recv_blocking(&self.free))
    }

    /// [`acquire`](Self::acquire), or `Pending` if that would wait. It registers no waker.
    pub fn try_acquire(&self) -> Poll<Option<FreeBlock<'_, T>>> {
        try_recv(&self.free).map(|block| self.guard(block))
    }

    fn guard(&self, block: Option<T>) -> Option<FreeBlock<'_, T>> {
        let guard = FilledBlock { block: Some(block?), to_free: self.to_free.clone() };
        (!self.to_filled.is_closed()).then_some(FreeBlock { guard, to_filled: &self.to_filled })
    }
}

/// The end of a [`BlockPool`] that reads blocks. Each block goes to one consumer.
#[derive(Debug)]
pub struct Consumer<T> {
    filled: Receiver<T>,
    to_free: Sender<T>,
}

impl<T> Consumer<T> {
    /// Waits for the oldest block that was sent. `None` means that every producer has been dropped
    /// and nothing is queued. The future is cancel-safe.
    pub async fn recv(&self) -> Option<FilledBlock<T>> {
        self.guard(self.filled.recv().await.ok())
    }

    /// [`recv`](Self::recv), blocking the thread.
    pub fn recv_blocking(&self) -> Option<FilledBlock<T>> {
        self.guard(recv_blocking(&self.filled))
    }

    /// [`recv`](Self::recv), or `Pending` if that would wait. It registers no waker.
    pub fn try_recv(&self) -> Poll<Option<FilledBlock<T>>> {
        try_recv(&self.filled).map(|block| self.guard(block))
    }

    fn guard(&self, block: Option<T>) -> Option<FilledBlock<T>> {
        Some(FilledBlock { block: Some(block?), to_free: self.to_free.downgrade() })
    }
}

fn recv_blocking<T>(receiver: &Receiver<T>) -> Option<T> {
    // A thread's first wait allocates a parker that lives as long as the thread.
    untracked(|| receiver.recv_blocking().ok())
}

fn try_recv<T>(receiver: &Receiver<T>) -> Poll<Option<T>> {
    match receiver.try_recv() {
        Err(TryRecvError::Empty) => Poll::Pending,
        result => Poll::Ready(result.ok()),
    }
}

/// A block to fill and [`send`](Self::send). Dropping it instead returns it to the pool.
///
/// It borrows its [`Producer`], so consumers cannot see the end of the stream while it may still
/// be sent.
#[derive(Debug)]
pub struct FreeBlock<'p, T> {
    guard: FilledBlock<T>,
    to_filled: &'p Sender<T>,
}

impl<T> FreeBlock<'_, T> {
    /// Queues the block for the consumers, or drops it if there are none. It never waits.
    pub fn send(mut self) {
        _ = self.guard.block.take().map(|block| self.to_filled.try_send(block));
    }
}

/// A block to read. It may outlive its [`Consumer`]. Dropping it returns it to the pool.
#[derive(Debug)]
pub struct FilledBlock<T> {
    /// `None` only once the guard is being consumed.
    block: Option<T>,
    to_free: WeakSender<T>,
}

impl<T> Drop for FilledBlock<T> {
    fn drop(&mut self) {
        // If either end is gone, the block cannot be used again and is dropped.
        _ = self.block.take().and_then(|block| self.to_free.upgrade()?.try_send(block).ok());
    }
}

macro_rules! deref_to_block {
    ($guard:ty, $($field:ident).+) => {
        impl<T> Deref for $guard {
            type Target = T;

            fn deref(&self) -> &T {
                self.$($field).+.as_ref().expect("a guard has its block until it is consumed")
            }
        }

        impl<T> DerefMut for $guard {
            fn deref_mut(&mut self) -> &mut T {
                self.$($field).+.as_mut().expect("a guard has its block until it is consumed")
            }
        }
    };
}

deref_to_block!(FreeBlock<'_, T>, guard.block);
deref_to_block!(FilledBlock<T>, block);

impl<T> Clone for Producer<T> {
    fn clone(&self) -> Self {
        let (free, to_filled) = (self.free.clone(), self.to_filled.clone());
        Self { free, to_filled, to_free: self.to_free.clone() }
    }
}

impl<T> Clone for Consumer<T> {
    fn clone(&self) -> Self {
        Self { filled: self.filled.clone(), to_free: self.to_free.clone() }
    }
}
