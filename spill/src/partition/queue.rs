//! Partitions that wait for one of an operator's drivers to take them.

use memweir_tracker::Lock;

use super::Partition;
use crate::driver::{OperatorContext, Spillable};
use crate::error::Error;

/// Gathers what several [`Partitioner`](super::Partitioner)s or [`Sorter`](crate::Sorter)s made,
/// and hands it out to several consumers. What is in memory can be spilled until it is taken.
#[derive(Debug)]
pub struct PartitionQueue {
    consumers: usize,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    partitions: Vec<Partition>,
    /// Those before this one have been taken.
    next: usize,
    resident_bytes: usize,
}

impl PartitionQueue {
    /// Each of the `consumers` reports an equal share of its memory as revocable.
    pub fn new(consumers: usize) -> Self {
        Self { consumers: consumers.max(1), state: Lock::default() }
    }

    /// Merges `partitions` into those of the same numbers. Call it before any is taken.
    pub fn merge(&self, partitions: Vec<Partition>) {
        let state = &mut *self.state.lock();
        let count = state.partitions.len().max(partitions.len());
        state.partitions.resize_with(count, Partition::default);
        for (gathered, partition) in state.partitions.iter_mut().zip(partitions) {
            state.resident_bytes += partition.resident_bytes();
            gathered.merge(partition);
        }
    }

    /// Adds `partitions` under new numbers.
    pub fn append(&self, partitions: Vec<Partition>) {
        let mut state = self.state.lock();
        state.resident_bytes += partitions.iter().map(Partition::resident_bytes).sum::<usize>();
        state.partitions.extend(partitions);
    }

    /// Takes the partition with the lowest number, which is the likeliest to be in memory.
    pub fn pop(&self) -> Option<(usize, Partition)> {
        let state = &mut *self.state.lock();
        let partition = std::mem::take(state.partitions.get_mut(state.next)?);
        state.resident_bytes -= partition.resident_bytes();
        state.next += 1;
        Some((state.next - 1, partition))
    }

    /// Starts to write partitions from the last to the first, and returns the bytes that this
    /// will free: at least `bytes`, or all there are.
    pub fn spill_last(&self, context: &OperatorContext, bytes: usize) -> Result<usize, Error> {
        let state = &mut *self.state.lock();
        let freed_bytes = super::spill_each(state.partitions.iter_mut().rev(), context, bytes)?;
        state.resident_bytes -= freed_bytes;
        Ok(freed_bytes)
    }
}

impl Spillable for PartitionQueue {
    fn revocable_bytes(&self) -> usize {
        self.state.lock().resident_bytes.div_ceil(self.consumers)
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        self.spill_last(context, bytes).map(drop)
    }
}
