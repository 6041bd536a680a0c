//! The records that the second phase has yet to merge. They are all that a revocation can reach:
//! a table of restored groups is not.

use std::sync::Arc;

use memweir::Lock;
use memweir::spill::{
    Merger, OperatorContext, Partition, PartitionQueue, Partitioner, Sorter, Spillable,
};

use crate::error::Outcome;

pub(super) struct Unmerged {
    /// The first phase's partitions, which the drivers share.
    pub(super) queue: Arc<PartitionQueue>,
    /// The split in progress.
    pub(super) split: Lock<Option<Arc<Partitioner>>>,
    /// What this driver's splits have made. The last is merged next.
    pub(super) parts: Lock<Vec<Partition>>,
    pub(super) sorter: Sorter,
    pub(super) merger: Merger,
}

impl Unmerged {
    /// Starts to write parts until `bytes` will be freed, and returns how many will.
    pub(super) fn spill_parts(&self, context: &OperatorContext, bytes: usize) -> Outcome<usize> {
        let mut freed_bytes = 0;
        for part in self.parts.lock().iter_mut() {
            if freed_bytes < bytes {
                freed_bytes += part.spill(context)?;
            }
        }
        Ok(freed_bytes)
    }
}

impl Spillable for Unmerged {
    fn revocable_bytes(&self) -> usize {
        let part_bytes: usize = self.parts.lock().iter().map(Partition::resident_bytes).sum();
        let split_bytes = self.split.lock().as_ref().map_or(0, |split| split.revocable_bytes());
        self.queue.revocable_bytes()
            + part_bytes
            + split_bytes
            + self.sorter.revocable_bytes()
            + self.merger.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let mut remaining = bytes.saturating_sub(self.queue.spill_last(context, bytes)?);
        remaining = remaining.saturating_sub(self.spill_parts(context, remaining)?);
        let split = self.split.lock().clone();
        if let Some(split) = split {
            split.spill(context, remaining).await?;
        }
        self.merger.spill(context, remaining).await?;
        self.sorter.spill(context, remaining).await
    }
}
