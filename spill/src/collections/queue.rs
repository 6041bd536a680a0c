//! [`Queue`]: one run that is being read, and the next that is being written.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use memweir_tracker::Task;

use super::item::{Item, shape_of};
use super::reader::{RunReader, bytes_to_decode};
use super::shared::{Shared, State};
use super::storage::Storage;
use super::writer::{Run, RunWriter, bytes_to_write, stored_bytes};
use crate::error::Error;

/// A first-in, first-out queue of any length. [`CollectionsExt`](super::CollectionsExt) makes one.
///
/// Threads can share it by reference or through clones. Items are encoded as they are pushed.
///
/// ```
/// # use memweir_spill::collections::CollectionsExt;
/// # use memweir_tracker::{MemoryManager, TaskKind};
/// # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
/// let queue = task.queue::<u32>();
/// queue.push(7)?;
/// queue.push(3)?;
/// assert_eq!((queue.pop()?, queue.pop()?, queue.pop()?), (Some(7), Some(3), None));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Queue<T> {
    shared: Arc<Shared<Ends>>,
    /// Changes only under the state's lock.
    len: Arc<AtomicUsize>,
    item: PhantomData<fn(T) -> T>,
}

struct Ends {
    front: RunReader,
    front_items: usize,
    back: RunWriter,
    len: Arc<AtomicUsize>,
    storage: Storage,
}

/// A failure drops the items, on whichever thread it happens.
impl Drop for Ends {
    fn drop(&mut self) {
        self.len.store(0, Relaxed);
    }
}

impl State for Ends {
    fn revocable_bytes(&self) -> usize {
        self.front.blocks.resident_bytes() + self.back.run.partition.resident_bytes()
    }

    /// The back goes first, since it is needed last.
    fn spill(&mut self, bytes: usize) -> Result<(), Error> {
        if self.back.run.partition.resident_bytes() < bytes {
            self.front.blocks.spill(&self.storage.context)?;
        }
        self.back.spill()
    }
}

impl Ends {
    fn reader(run: Run, storage: &Storage) -> RunReader {
        RunReader::new(run, storage, storage.context.workspace())
    }

    /// Once the front is used up, makes the back's `items` the front.
    fn turn_over(&mut self, items: usize) -> Result<(), Error> {
        // A queue that stays short allocates no more blocks.
        if self.back.run.partition.is_empty() {
            self.front.exchange_blocks(&mut self.back);
        } else {
            self.front = Self::reader(self.back.take_run()?, &self.storage);
        }
        self.front_items = items;
        Ok(())
    }
}

impl<T: Item> Queue<T> {
    pub(super) fn new(task: &Task) -> Self {
        let storage = Storage::new(task, "queue");
        let (front, len) = (Ends::reader(Run::default(), &storage), Arc::default());
        let mut back = RunWriter::new(&storage, true);
        back.is_reserved = true;
        let ends =
            Ends { front, front_items: 0, back, len: Arc::clone(&len), storage: storage.clone() };
        Self { shared: Shared::new(task, &storage, ends), len, item: PhantomData }
    }

    /// Adds an item at the back. It may wait for memory or for the disk.
    ///
    /// # Errors
    ///
    /// If the item cannot be stored or memory is refused, the queue is as it was. After a failure
    /// of the disk it is empty, and every call fails.
    pub fn push(&self, item: T) -> Result<(), Error> {
        let (shape, storage) = (shape_of(&item)?, self.shared.storage());
        // It takes no turn, so that a consumer can free the memory that it waits for.
        let (shared, bytes) = (&self.shared, stored_bytes(&item)?);
        let push = |ends: &mut Ends| {
            ends.back.push(&item)?;
            self.len.fetch_add(1, Relaxed);
            Ok(true)
        };
        let fits = |ends: &Ends| bytes <= ends.back.block.remaining();
        if storage.sizes.needs_sample::<T>(shape) {
            shared.sample(&item, shape)?;
        }
        if !shared.with(|ends| if fits(ends) { push(ends) } else { Ok(false) })? {
            shared.sample(&item, shape)?;
            let _room = shared.reserve(|_| bytes_to_write(bytes, storage))?;
            shared.with(push)?;
        }
        Ok(())
    }

    /// Takes the item at the front, or gives `None` at once if there is none. The item is charged to
    /// the calling thread's scope. It fails as [`push`](Self::push) does.
    pub fn pop(&self) -> Result<Option<T>, Error> {
        let (turn, batch_bytes) = (self.shared.turn(), self.shared.storage().batch_bytes());
        let pop = |ends: &mut Ends| {
            let mut item = None;
            ends.front.next::<T>(&mut item)?;
            ends.front_items -= 1;
            self.len.fetch_sub(1, Relaxed);
            Ok(item)
        };
        let (item, large_item_bytes) = turn.with(|ends| {
            if self.is_empty() {
                return Ok((None, None));
            }
            if ends.front_items == 0 {
                ends.turn_over(self.len())?;
            }
            match ends.front.largest_item_bytes {
                bytes if bytes > batch_bytes => Ok((None, Some(bytes))),
                _ => Ok((pop(ends)?, None)),
            }
        })?;
        let Some(bytes) = large_item_bytes else { return Ok(item) };
        let _room =
            turn.reserve_in(turn.storage().context.workspace(), |_| bytes_to_decode(bytes))?;
        turn.with(pop)
    }

    /// How many items were pushed and not popped, or zero after a failure that emptied it.
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Whether it has no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<T> Clone for Queue<T> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), len: Arc::clone(&self.len), item: PhantomData }
    }
}

debug_fields!(Queue<T>, |queue| task: queue.shared.task, len: queue.len.load(Relaxed));
