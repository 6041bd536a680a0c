//! Reads partitions back one at a time, and splits again those that do not fit.

use memweir_tracker::Reservation;

use super::{Partition, PartitionReader, Partitioner};
use crate::error::Error;
use crate::storage::Block;

/// With two partitions or more, this many splits leave together only records that share a key.
const DEEPEST_SPLIT: u32 = 32;

/// Gives out a [`Partitioner`]'s records in parts that fit. Equal keys are in the same part.
///
/// Partitions stay in the partitioner, and revocable, until their turn. The operator's workspace must
/// hold the [layout](super::SpillLayout)'s `workspace_bytes` and `reader_bytes` together.
#[derive(Debug)]
pub struct Restorer<'a> {
    partitioner: &'a Partitioner,
    /// The number of the next of its partitions. The first are the likeliest to be in memory.
    next: usize,
    /// What splits have put on disk, each with whether another split could make it smaller.
    parts: Vec<(Partition, bool)>,
}

/// The blocks of one part, with the memory that was reserved for it until the last is read.
#[derive(Debug)]
pub struct Restored {
    reader: PartitionReader,
    room: Option<Reservation>,
}

impl Partitioner {
    /// Ends the input, and prepares to read the records back.
    pub fn restore(&self) -> Result<Restorer<'_>, Error> {
        self.flush()?;
        Ok(Restorer { partitioner: self, next: 0, parts: Vec::new() })
    }
}

impl Restorer<'_> {
    /// The next part, after reserving the `bytes_needed` to process it, or `None` at the end.
    ///
    /// A partition that does not fit is split by the bytes of its keys. One that does not split has
    /// very few keys, however many records, and is given out with no reservation.
    pub async fn next(
        &mut self,
        mut bytes_needed: impl FnMut(&Partition) -> usize,
    ) -> Result<Option<Restored>, Error> {
        let Partitioner { context, layout, .. } = self.partitioner;
        while let Some((partition, may_split)) = self.take() {
            if partition.is_empty() {
                continue;
            }
            let bytes = bytes_needed(&partition);
            let room = context.reserve_or_spill(|| bytes).await?;
            if room.is_some() || !may_split {
                let reader = partition.into_reader(context, layout.reader_bytes());
                return Ok(Some(Restored { reader, room }));
            }
            self.split(partition).await?;
        }
        Ok(None)
    }

    fn take(&mut self) -> Option<(Partition, bool)> {
        self.parts.pop().or_else(|| {
            self.next += 1;
            Some((self.partitioner.take(self.next - 1)?, true))
        })
    }

    async fn split(&mut self, mut partition: Partition) -> Result<(), Error> {
        let Partitioner { context, layout, .. } = self.partitioner;
        // Its blocks are charged to the workspace, which the split needs.
        partition.spill(context)?;
        context.drain(0).await?;
        let (rows, depth) = (partition.rows(), partition.depth() + 1);
        let parts = Partitioner::spilling(context, *layout, depth);
        let mut reader = partition.into_reader(context, layout.reader_bytes());
        while let Some(block) = reader.next_block().await? {
            parts.push_by_key(block.records()).await?;
        }
        self.parts.extend(parts.finish()?.into_iter().map(|part| {
            let may_split = part.rows() < rows && depth < DEEPEST_SPLIT;
            (part, may_split)
        }));
        Ok(())
    }
}

impl Restored {
    /// The next block, or `None` at the end.
    pub async fn next_block(&mut self) -> Result<Option<Block>, Error> {
        let block = self.reader.next_block().await?;
        self.room.take_if(|_| block.is_none());
        Ok(block)
    }
}
