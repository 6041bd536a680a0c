//! Merges sorted runs, one decoded item of each at a time.

use memweir_tracker::{MemTracker, Reservation};

use super::item::Item;
use super::order::{Order, precedes};
use super::reader::RunReader;
use super::storage::Storage;
use super::writer::Run;
use crate::error::Error;
use crate::sort::LoserTree;

pub(super) struct Merge<T> {
    readers: Vec<RunReader>,
    /// Each run's next item, and its memory.
    heads: Vec<Option<T>>,
    head_bytes: Vec<usize>,
    tree: LoserTree,
    pub(super) largest_item_bytes: usize,
    pub(super) tracker: MemTracker,
    /// Covers the readers' blocks, the heads in whichever scope, and the steps of large items.
    _room: Reservation,
}

impl<T: Item> Merge<T> {
    /// `runs` is not empty, and `room` is reserved in `tracker`.
    pub(super) fn open(
        runs: impl Iterator<Item = Run>,
        order: &Order<T>,
        storage: &Storage,
        (tracker, room): (&MemTracker, Reservation),
    ) -> Result<Self, Error> {
        let mut readers: Vec<_> =
            tracker.in_scope(|| runs.map(|run| RunReader::new(run, storage, tracker)).collect());
        let mut heads: Vec<_> = readers.iter().map(|_| None).collect();
        let first = readers.iter_mut().zip(&mut heads).map(|(reader, head)| reader.next(head));
        let head_bytes = first.collect::<Result<_, _>>()?;
        let compare = |a: &T, b: &T| order.compare.compare(a, b);
        let tree = LoserTree::new(heads.len(), |a, b| precedes(&heads, a, b, compare));
        let largest_item_bytes =
            readers.iter().map(|reader| reader.largest_item_bytes).fold(0, usize::max);
        Ok(Self {
            readers,
            heads,
            head_bytes,
            tree,
            largest_item_bytes,
            tracker: tracker.clone(),
            _room: room,
        })
    }

    /// The least item, with an estimate of its memory.
    #[inline(always)]
    pub(super) fn pop(&mut self, order: &Order<T>) -> Result<Option<(T, usize)>, Error> {
        let run = self.tree.winner();
        let Some(item) = self.heads[run].take() else { return Ok(None) };
        let next_bytes = self.readers[run].next(&mut self.heads[run])?;
        let bytes = std::mem::replace(&mut self.head_bytes[run], next_bytes);
        order.compare.replay(&mut self.tree, &self.heads);
        Ok(Some((item, bytes)))
    }

    /// The blocks that are in memory and have not been reached.
    pub(super) fn resident_bytes(&self) -> usize {
        self.readers.iter().map(|reader| reader.blocks.resident_bytes()).sum()
    }

    pub(super) fn spill(&mut self, storage: &Storage) -> Result<(), Error> {
        self.readers
            .iter_mut()
            .try_for_each(|reader| reader.blocks.spill(&storage.context).map(drop))
    }
}
