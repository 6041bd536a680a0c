//! Sequences of record blocks that are in memory, on disk, or partly both.
//!
//! Records are kept in the form that they have on disk, so spilling a block does not serialise it.

mod backlog;
mod layout;
mod partitioner;
mod queue;
mod reader;
mod restorer;

use std::collections::VecDeque;

pub use backlog::{Backlog, BacklogReader};
pub use layout::{Partitioning, SpillLayout};
pub use partitioner::Partitioner;
pub use queue::PartitionQueue;
pub use reader::PartitionReader;
pub use restorer::{Restored, Restorer};

use crate::driver::OperatorContext;
use crate::error::Error;
use crate::storage::{Block, SpillStream};

/// Blocks of records: first those on disk, then those in memory. A sorted run is one too.
#[derive(Debug, Default)]
pub struct Partition {
    stream: SpillStream,
    stream_rows: u64,
    resident: VecDeque<Block>,
    resident_rows: u64,
    resident_bytes: usize,
    /// What the blocks on disk take once they are read back.
    stream_memory_bytes: usize,
    depth: u32,
    /// The profile counts a partition when it is first read.
    is_counted: bool,
}

impl Partition {
    /// Appends a block that holds `rows` records, and keeps it in memory.
    pub fn push(&mut self, block: Block, rows: u64) {
        if !block.is_empty() {
            self.resident_rows += rows;
            self.resident_bytes += block.capacity();
            self.resident.push_back(block);
        }
    }

    /// Starts to write the blocks that are in memory, and returns the bytes that this will free.
    pub fn spill(&mut self, context: &OperatorContext) -> Result<usize, Error> {
        if self.resident.is_empty() {
            return Ok(0);
        }
        let space = context.space()?;
        context.count(|counts| counts.written_rows += self.resident_rows);
        self.stream_rows += std::mem::take(&mut self.resident_rows);
        let freed_bytes = std::mem::take(&mut self.resident_bytes);
        // A stream's index outlives the spill, so it must not use up the workspace.
        let _entered = context.instance().enter();
        // The list is freed too, since it is charged to the workspace and can outgrow it.
        for block in std::mem::take(&mut self.resident) {
            self.stream_memory_bytes += Block::footprint(block.len());
            self.stream.append(space, block)?;
        }
        Ok(freed_bytes)
    }

    /// Adds the records of `other`, in no particular order.
    pub fn merge(&mut self, mut other: Partition) {
        self.stream.concat(other.stream);
        self.stream_rows += other.stream_rows;
        self.stream_memory_bytes += other.stream_memory_bytes;
        self.resident.append(&mut other.resident);
        self.resident_rows += other.resident_rows;
        self.resident_bytes += other.resident_bytes;
        self.depth = self.depth.max(other.depth);
    }

    /// How many records it has.
    pub fn rows(&self) -> u64 {
        self.stream_rows + self.resident_rows
    }

    /// How many blocks it has.
    pub fn blocks(&self) -> usize {
        self.stream.blocks() + self.resident.len()
    }

    /// Whether it has no records.
    pub fn is_empty(&self) -> bool {
        self.blocks() == 0
    }

    /// Whether any of it is on disk.
    pub fn is_spilled(&self) -> bool {
        !self.stream.is_empty()
    }

    /// The memory of its blocks that are not on disk.
    pub fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    /// The memory that it takes to hold its blocks on disk as well.
    pub fn bytes_to_load(&self) -> usize {
        self.stream_memory_bytes
    }

    /// The memory of all its blocks, wherever they are.
    pub fn bytes(&self) -> usize {
        self.resident_bytes + self.stream_memory_bytes
    }

    /// The length of its longest block.
    pub fn largest_block_bytes(&self) -> usize {
        let resident = self.resident.iter().map(|block| block.len());
        resident.fold(self.stream.largest_block_bytes(), usize::max)
    }

    /// How many times its records were split, or merged, after they were first written.
    pub fn depth(&self) -> u32 {
        self.depth
    }

    pub(crate) fn at_depth(depth: u32) -> Self {
        Self { depth, ..Self::default() }
    }

    /// Its blocks, if none is on disk.
    pub fn into_resident(self) -> Result<Vec<Block>, Self> {
        if self.is_spilled() { Err(self) } else { Ok(self.resident.into()) }
    }
}

/// Spills partitions in turn until `bytes` will be freed, and returns how many will.
pub(crate) fn spill_each<'a>(
    partitions: impl IntoIterator<Item = &'a mut Partition>,
    context: &OperatorContext,
    bytes: usize,
) -> Result<usize, Error> {
    let mut freed_bytes = 0;
    for partition in partitions {
        if freed_bytes >= bytes {
            break;
        }
        freed_bytes += partition.spill(context)?;
    }
    Ok(freed_bytes)
}
