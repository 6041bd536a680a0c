//! The parallel merge of the drivers' tables, for an aggregation whose groups all stayed in them.
//!
//! Each driver publishes its table, and then takes sub-tables to merge from all of them. Every group
//! is thus written once, to one of at most sixteen partitions. Hash partitioning would write it once
//! for each driver, and spread a few groups over hundreds of blocks and output batches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use memweir::Lock;
use memweir::containers::SUB_TABLES;
use memweir::spill::{OperatorContext, Partitioner, Phase, Record};

use super::bound::BoundAggregation;
use super::table::{GroupTable, SealedTable};
use crate::error::Outcome;
use crate::rows::Encoded;

/// What the drivers of one aggregation share for the merge. Latches order its use: every driver
/// publishes or cancels before any calls [`run`](Self::run).
#[derive(Default)]
pub(super) struct ParallelMerge {
    tables: Lock<Vec<Arc<SealedTable>>>,
    is_cancelled: AtomicBool,
    next_sub_table: AtomicUsize,
}

impl ParallelMerge {
    /// Records that some groups were partitioned by hash, so that all others must be too.
    pub(super) fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    pub(super) fn publish(&self, table: &Arc<SealedTable>) {
        self.tables.lock().push(Arc::clone(table));
    }

    /// Drops the list of tables. Call it only once no driver is left to start [`run`](Self::run).
    pub(super) fn clear(&self) {
        std::mem::take(&mut *self.tables.lock());
    }

    /// Merges sub-tables into `partitioner` until none is left.
    pub(super) async fn run(
        &self,
        aggregation: &BoundAggregation,
        partitioner: &Partitioner,
        context: &OperatorContext,
    ) -> Outcome {
        let (tables, mut states) = (self.tables.lock().clone(), Encoded::default());
        while let index @ ..SUB_TABLES = self.next_sub_table.fetch_add(1, Relaxed) {
            // Equal keys are in the same sub-table, so its index can stand for their hash.
            let hashes = |rows| vec![index as u64; rows];
            let mut merged = GroupTable::new(aggregation);
            for table in &tables {
                let estimate = merged.bytes_to_merge(table, index);
                if let Some(_room) = context.reserve_or_spill(|| estimate).await? {
                    context.timed(Phase::Recover, || merged.merge_sub_table(table, index))?;
                    continue;
                }
                // The second phase merges whatever there is no memory to merge here.
                let groups: Vec<u32> = table.sub_table(index).collect();
                partitioner.push(&hashes(groups.len()), |row| table.record(groups[row])).await?;
            }
            for (groups, _) in merged.ranges(&aggregation.resources) {
                context
                    .timed(Phase::Serialise, || merged.states.write(groups.clone(), &mut states));
                let record_at =
                    |row| Record { key: merged.key(groups.start + row), value: states.get(row) };
                partitioner.push(&hashes(groups.len()), record_at).await?;
            }
        }
        Ok(())
    }
}
