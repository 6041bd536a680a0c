//! The first phase: each driver aggregates what it can in a small table, and partitions the rest.
//!
//! The table starts at a size that stays in cache, and is emptied into the partitions when full.
//! If it did not halve its rows, the next ones skip it. If the partitions turn out to hold the same
//! keys again and again, it may grow to hold them all, while memory lasts. If no driver ever
//! empties its table, the tables go through a [`ParallelMerge`] at the end.

use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir::spill::{
    LatchGuard, OperatorContext, PartitionQueue, Partitioner, Phase, Record, Spillable,
};

use super::bound::BoundAggregation;
use super::merge::ParallelMerge;
use super::sketch::DistinctSketch;
use super::states::States;
use super::table::{GroupTable, SealedTable};
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes};
use memweir::Lock;

/// After a table fails to halve its rows, this many times as many rows bypass it.
pub(super) const SKIP_FACTOR: usize = 32;

/// A table is sealed only if it is no larger than this many tables for one batch. That bounds the
/// memory that cannot be revoked during the merge, however long the keys and states are.
const SEALED_BATCHES: usize = 8;

/// What a revocation can reach.
struct Sink {
    aggregation: Arc<BoundAggregation>,
    table: Lock<GroupTable>,
    partitioner: Partitioner,
    partitioned: Lock<Partitioned>,
}

struct Partitioned {
    rows: usize,
    keys: DistinctSketch,
}

pub(super) fn operator(
    context: OperatorContext,
    aggregation: Arc<BoundAggregation>,
    queue: Arc<PartitionQueue>,
    merge: Arc<ParallelMerge>,
    [consumed, published, done]: [LatchGuard; 3],
) -> Operator {
    let sink = Arc::new(Sink {
        table: Lock::new(GroupTable::new(&aggregation)),
        partitioner: Partitioner::new(&context, aggregation.layout),
        partitioned: Lock::new(Partitioned { rows: 0, keys: DistinctSketch::new() }),
        aggregation,
    });
    let spillable = Arc::clone(&sink);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        sink.consume(port, &context).await?;
        sink.finish_table(&merge, [consumed, published], &context).await?;
        sink.partitioner.flush()?;
        context.drain(0).await?;
        // Until all are done, only this operator can be asked to spill its partitions.
        context.wait_for(&done.arrive()).await;
        merge.clear();
        queue.merge(sink.partitioner.finish()?);
        Ok(())
    });
    operator.with_spillable(spillable)
}

impl Sink {
    async fn consume(&self, mut port: Port, context: &OperatorContext) -> Outcome {
        let aggregation = &self.aggregation;
        let (mut keys, mut values, mut row_states) =
            (Encoded::default(), Encoded::default(), aggregation.states.fresh());
        let (mut most_groups, mut rows_to_skip) = (aggregation.cached_groups(), 0usize);
        while let Some(batch) = port.recv().await {
            let data_bytes = live_bytes(batch.columns());
            let room = context.reserve(|| 2 * data_bytes).await?;
            context.timed(Phase::Serialise, || aggregation.encode_keys(&batch, &mut keys))?;
            drop(room);
            if rows_to_skip > 0 {
                rows_to_skip = rows_to_skip.saturating_sub(batch.num_rows());
                let room = context
                    .reserve(|| aggregation.row_states_bytes(batch.num_rows(), data_bytes))
                    .await?;
                context.timed(Phase::Serialise, || {
                    write_row_states(&mut row_states, &batch, &mut values)
                })?;
                drop(room);
                let record_at = |row| Record { key: keys.get(row), value: values.get(row) };
                self.partition(values.len(), record_at).await?;
                if rows_to_skip == 0 {
                    (values, row_states) = (Encoded::default(), aggregation.states.fresh());
                }
                continue;
            }

            let kept_bytes = aggregation.states.kept_bytes(data_bytes);
            let estimate =
                || self.table.lock().bytes_to_add(batch.num_rows(), keys.total_bytes(), kept_bytes);
            let room = match context.reserve_or_spill(estimate).await? {
                Some(room) => room,
                None => {
                    self.flush(context, false).await?;
                    context.reserve(estimate).await?
                }
            };
            let (groups, is_reducing) = {
                let mut table = self.table.lock();
                table.add_batch(aggregation, &keys, &batch)?;
                (table.len(), table.is_reducing())
            };
            drop((room, batch));
            if groups >= most_groups {
                most_groups = most_groups.max(self.groups_worth_holding());
            }
            if groups >= most_groups {
                self.flush(context, true).await?;
                rows_to_skip = if is_reducing { 0 } else { SKIP_FACTOR * groups };
            }
        }
        if aggregation.key_columns.is_empty() {
            let _room = context.reserve(|| self.table.lock().bytes_to_add(1, 0, 0)).await?;
            self.table.lock().add_only_group(aggregation)?;
        }
        Ok(())
    }

    /// Moves the last table to the partitions: through `merge` if every driver can, or else by hash.
    async fn finish_table(
        &self,
        merge: &ParallelMerge,
        [consumed, published]: [LatchGuard; 2],
        context: &OperatorContext,
    ) -> Outcome {
        if self.has_partitioned() {
            merge.cancel();
            drop((consumed.arrive(), published.arrive()));
            return self.flush(context, false).await;
        }
        // A sealed table cannot be revoked, so it is sealed only after the slowest driver's input.
        context.wait_for(&consumed.arrive()).await;
        let Some(table) = self.seal_table(merge, context).await? else {
            merge.cancel();
            published.arrive();
            return self.flush(context, false).await;
        };
        merge.publish(&table);
        context.wait_for(&published.arrive()).await;
        if !merge.is_cancelled() {
            return merge.run(&self.aggregation, &self.partitioner, context).await;
        }
        merge.clear();
        let groups = table.len();
        for first in (0..groups).step_by(self.aggregation.resources.batch_rows()) {
            let rows = self.aggregation.resources.batch_rows().min(groups - first);
            self.partition(rows, |row| table.record((first + row) as u32)).await?;
        }
        Ok(())
    }

    /// Takes the table for the merge. `None` if that is cancelled, the table is too large, or there
    /// is no memory to seal it.
    async fn seal_table(
        &self,
        merge: &ParallelMerge,
        context: &OperatorContext,
    ) -> Outcome<Option<Arc<SealedTable>>> {
        let most_bytes = SEALED_BATCHES * self.aggregation.least_table_bytes();
        if merge.is_cancelled() || self.table.lock().allocated_bytes() > most_bytes {
            return Ok(None);
        }
        // A group larger than a batch needs a block of its own, and the merge keeps no room for that.
        let resources = &self.aggregation.resources;
        let ranges = self.table.lock().ranges(resources);
        if ranges.iter().any(|(_, bytes)| *bytes > resources.batch_bytes()) {
            return Ok(None);
        }
        let room = context.reserve_or_spill(|| self.table.lock().bytes_to_seal()).await?;
        // A revocation during either wait may have emptied the table.
        if room.is_none() || self.has_partitioned() {
            return Ok(None);
        }
        let table = context.timed(Phase::Serialise, || self.take_table().seal())?;
        Ok(Some(Arc::new(table)))
    }

    fn has_partitioned(&self) -> bool {
        self.partitioned.lock().rows > 0
    }

    fn take_table(&self) -> GroupTable {
        std::mem::replace(&mut *self.table.lock(), GroupTable::new(&self.aggregation))
    }

    /// Twice the number of distinct keys, once each has been partitioned three times on average.
    /// Before that, 0.
    fn groups_worth_holding(&self) -> usize {
        let Partitioned { rows, keys } = &*self.partitioned.lock();
        Some(keys.estimate())
            .filter(|distinct| *rows > 3 * distinct)
            .map_or(0, |distinct| 2 * distinct)
    }

    /// Empties the table into the partitions.
    async fn flush(&self, context: &OperatorContext, keep_memory: bool) -> Outcome {
        let _freeing = context.freeing(self.revocable_table_bytes());
        let mut table = self.take_table();
        let mut values = Encoded::default();
        for (groups, _) in table.ranges(&self.aggregation.resources) {
            context.timed(Phase::Serialise, || table.states.write(groups.clone(), &mut values));
            let record_at =
                |row| Record { key: table.key(groups.start + row), value: values.get(row) };
            self.partition(groups.len(), record_at).await?;
        }
        if keep_memory {
            table.clear()?;
            *self.table.lock() = table;
        }
        Ok(())
    }

    async fn partition<'k>(&self, rows: usize, record_at: impl Fn(usize) -> Record<'k>) -> Outcome {
        let hashes: Vec<u64> =
            (0..rows).map(|row| self.aggregation.resources.hash(record_at(row).key)).collect();
        {
            let mut partitioned = self.partitioned.lock();
            partitioned.rows += hashes.len();
            partitioned.keys.add(&hashes);
        }
        self.partitioner.push(&hashes, record_at).await
    }

    fn revocable_table_bytes(&self) -> usize {
        self.table.lock().allocated_bytes().saturating_sub(self.aggregation.least_table_bytes())
    }
}

/// Makes each row of `batch` a group of its own in `states`.
pub(super) fn load_row_states(states: &mut States, batch: &RecordBatch) -> Outcome {
    states.resize(0)?;
    states.resize(batch.num_rows())?;
    Ok(states.update(&(0..batch.num_rows() as u32).collect::<Vec<_>>(), batch)?)
}

fn write_row_states(states: &mut States, batch: &RecordBatch, out: &mut Encoded) -> Outcome {
    load_row_states(states, batch)?;
    states.write(0..batch.num_rows(), out);
    Ok(states.resize(0)?)
}

impl Spillable for Sink {
    fn revocable_bytes(&self) -> usize {
        self.partitioner.revocable_bytes() + self.revocable_table_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        if bytes <= self.partitioner.revocable_bytes() {
            return self.partitioner.spill(context, bytes).await;
        }
        // The table reaches the disk through the partitions, so all of those are spilled first.
        self.partitioner.spill(context, usize::MAX).await?;
        if bytes == usize::MAX || self.revocable_table_bytes() > 0 {
            context.drain(0).await?;
            self.flush(context, false).await?;
        }
        Ok(())
    }
}
