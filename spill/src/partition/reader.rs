//! Reads a [`Partition`] back, block by block.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use memweir_tracker::{MemTracker, MemoryError, Reservation};

use super::Partition;
use crate::driver::OperatorContext;
use crate::error::Error;
use crate::storage::{Block, SpillReader};

/// Gives the blocks of a [`Partition`] in order, reading ahead of those on disk.
#[derive(Debug)]
pub struct PartitionReader {
    context: OperatorContext,
    tracker: MemTracker,
    buffer_bytes: usize,
    disk: Option<SpillReader>,
    disk_rows: u64,
    block_bytes: usize,
    /// What follows the blocks that `disk` reads. It can still be spilled.
    rest: Partition,
}

impl Partition {
    /// Reads it once, and frees memory and disk as it goes.
    ///
    /// Blocks from disk are charged to the operator's workspace. The reader keeps within
    /// `buffer_bytes`, with the block that it last gave out, unless one block is larger than half.
    pub fn into_reader(
        mut self,
        context: &OperatorContext,
        buffer_bytes: usize,
    ) -> PartitionReader {
        self.count_once(context);
        PartitionReader {
            context: context.clone(),
            tracker: context.workspace().clone(),
            buffer_bytes,
            disk: None,
            disk_rows: 0,
            block_bytes: 0,
            rest: self,
        }
    }

    /// Like [`into_reader`](Self::into_reader), but leaves it to be read again. Blocks that are in
    /// memory are spilled first.
    pub fn reread(
        &mut self,
        context: &OperatorContext,
        buffer_bytes: usize,
    ) -> Result<PartitionReader, Error> {
        self.reread_from(0, context, buffer_bytes)
    }

    /// Like [`reread`](Self::reread), but leaves out the blocks before number `first_block`.
    pub fn reread_from(
        &mut self,
        first_block: usize,
        context: &OperatorContext,
        buffer_bytes: usize,
    ) -> Result<PartitionReader, Error> {
        self.count_once(context);
        self.spill(context)?;
        self.disk_reader(first_block, context, buffer_bytes)
    }

    fn count_once(&mut self, context: &OperatorContext) {
        if !self.is_empty() && !std::mem::replace(&mut self.is_counted, true) {
            context.count(|counts| counts.note_partition(self.rows()));
        }
    }

    /// Reads the blocks that are on disk now, and leaves them there.
    pub(super) fn disk_reader(
        &self,
        first_block: usize,
        context: &OperatorContext,
        buffer_bytes: usize,
    ) -> Result<PartitionReader, Error> {
        let mut reader = Partition::default().into_reader(context, buffer_bytes);
        if self.is_spilled() {
            let read_ahead_blocks = reader.begin(self);
            reader.disk =
                Some(self.stream.reader_from(first_block, context.space()?, read_ahead_blocks));
        }
        Ok(reader)
    }
}

impl PartitionReader {
    /// Charges the blocks to `tracker`, for a caller that keeps them.
    pub fn charged_to(self, tracker: &MemTracker) -> Self {
        Self { tracker: tracker.clone(), ..self }
    }

    /// The next block, or `None` at the end.
    pub async fn next_block(&mut self) -> Result<Option<Block>, Error> {
        let mut room = None;
        loop {
            match poll_fn(|cx| self.poll_next(cx)).await {
                // A block with one huge record can be more than was held for the reader.
                Err(Error::Memory(MemoryError::LimitExceeded(_))) if room.is_none() => {
                    room = Some(self.wait_for_room().await?);
                }
                result => return result,
            }
        }
    }

    /// Reserves for a block that was refused.
    pub(crate) fn wait_for_room(&self) -> impl Future<Output = Result<Reservation, Error>> + use<> {
        let (context, tracker, bytes) =
            (self.context.clone(), self.tracker.clone(), self.block_bytes);
        async move { context.reserve_in(&tracker, || bytes).await }
    }

    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Block>, Error>> {
        loop {
            if let Some(disk) = &mut self.disk {
                if let Some(block) = ready!(self.tracker.in_scope(|| disk.poll_next(cx)))? {
                    return Poll::Ready(Ok(Some(block)));
                }
                self.context.count(|counts| counts.read_rows += self.disk_rows);
                self.disk = None;
            }
            if !self.rest.is_spilled() {
                let block = self.rest.resident.pop_front();
                self.rest.resident_bytes -= block.as_ref().map_or(0, Block::capacity);
                return Poll::Ready(Ok(block));
            }
            let mut spilled = std::mem::take(&mut self.rest);
            self.rest.resident = std::mem::take(&mut spilled.resident);
            self.rest.resident_bytes = spilled.resident_bytes;
            let read_ahead_blocks = self.begin(&spilled);
            self.disk = Some(spilled.stream.into_reader(self.context.space()?, read_ahead_blocks));
        }
    }

    /// Prepares for the part of `partition` that is on disk, and says how far to read ahead in it.
    fn begin(&mut self, partition: &Partition) -> usize {
        self.disk_rows = partition.stream_rows;
        self.block_bytes = Block::footprint(partition.stream.largest_block_bytes());
        // One block is being read, and the caller may still hold the one before.
        (self.buffer_bytes / self.block_bytes.max(1)).saturating_sub(2)
    }

    /// The memory of the blocks still to come that are not on disk.
    pub fn resident_bytes(&self) -> usize {
        self.rest.resident_bytes
    }

    /// Starts to write those blocks, and returns the bytes that this will free.
    pub fn spill(&mut self, context: &OperatorContext) -> Result<usize, Error> {
        let rows = self.rest.resident.iter().map(|block| block.records().count() as u64);
        self.rest.resident_rows = rows.sum();
        self.rest.spill(context)
    }
}
