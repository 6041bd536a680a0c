//! Decodes the items of a run, and frees its memory and disk as it goes.

use std::future::poll_fn;

use memweir_alloc::prefetch;
use memweir_tracker::MemTracker;

use super::item::{Item, decode};
use super::storage::{Storage, block_on};
use super::writer::{Run, RunWriter};
use crate::error::Error;
use crate::partition::PartitionReader;
use crate::storage::Block;

/// The block that is being decoded, and the one that is read ahead.
pub(super) const READER_BLOCKS: usize = 2;

/// What decoding an item takes at most: the item, and a buffer for its fragments.
pub(super) const fn bytes_to_decode(item_bytes: usize) -> usize {
    item_bytes.saturating_mul(2)
}

/// Items are allocated in the calling thread's scope.
pub(super) struct RunReader {
    pub(super) blocks: PartitionReader,
    pub(super) largest_item_bytes: usize,
    block: Block,
    offset: usize,
    storage: Storage,
    tracker: MemTracker,
}

impl RunReader {
    /// `tracker` must hold [`READER_BLOCKS`] for it, since it never waits for memory. It also takes the
    /// fragments of an item that is larger than a block.
    pub(super) fn new(run: Run, storage: &Storage, tracker: &MemTracker) -> Self {
        // The reader allows for a block that its caller still holds, and this one drops it first.
        let buffer_bytes = (READER_BLOCKS + 1) * storage.block_bytes;
        let blocks = run.partition.into_reader(&storage.context, buffer_bytes).charged_to(tracker);
        let largest_item_bytes = run.largest_item_bytes;
        let (storage, tracker) = (storage.clone(), tracker.clone());
        Self { blocks, largest_item_bytes, block: Block::default(), offset: 0, storage, tracker }
    }

    /// Puts the next item, if there is one, in the empty `slot`. Returns an estimate of its memory.
    #[inline(always)]
    pub(super) fn next<T: Item>(&mut self, slot: &mut Option<T>) -> Result<usize, Error> {
        let mut records = self.block.records_from(self.offset);
        if let Some(record) = records.next()
            && let Ok(fingerprint) = record.key.try_into()
        {
            self.offset = records.offset();
            // A merge reads more blocks in turn than the processor's own prefetcher can follow.
            prefetch(self.block.as_ptr().wrapping_add(self.offset + 64));
            let shape = decode(record.value, fingerprint, slot)?;
            return Ok(self.storage.sizes.memory_bytes::<T>(shape));
        }
        self.next_across_records(slot)
    }

    #[cold]
    fn next_across_records<T: Item>(&mut self, slot: &mut Option<T>) -> Result<usize, Error> {
        let mut bytes = Vec::new();
        loop {
            let mut records = self.block.records_from(self.offset);
            while let Some(record) = records.next() {
                if bytes.len() + record.value.len() > self.storage.block_bytes {
                    // Growth by doubling would take up to three times the item.
                    let rest_bytes = self.largest_item_bytes.saturating_sub(bytes.len());
                    if bytes.capacity() < self.largest_item_bytes {
                        self.tracker.in_scope(|| bytes.reserve_exact(rest_bytes));
                    }
                }
                bytes.extend_from_slice(record.value);
                if let Ok(fingerprint) = record.key.try_into() {
                    self.offset = records.offset();
                    let shape = decode(&bytes, fingerprint, slot)?;
                    return Ok(self.storage.sizes.memory_bytes::<T>(shape));
                }
            }
            (self.block, self.offset) = Default::default();
            match block_on(poll_fn(|cx| self.blocks.poll_next(cx)))? {
                Some(block) => self.block = block,
                None => return Ok(0),
            }
        }
    }

    /// At the end of its run, goes on with `writer`'s only block, and gives its own in exchange.
    pub(super) fn exchange_blocks(&mut self, writer: &mut RunWriter) {
        self.largest_item_bytes = writer.run.largest_item_bytes;
        (self.block, self.offset) = (writer.take_only_block(std::mem::take(&mut self.block)), 0);
    }
}
