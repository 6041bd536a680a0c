//! The first phase: each driver aggregates what it can in a small table, and partitions the rest.
//!
//! Rows that repeat a key within their batch share one lookup. The table starts at a size
//! that stays in cache, and is emptied into the partitions when full. If it did not halve its keys,
//! the next ones skip it. If the partitions turn out to hold the same keys again and again, it may
//! grow to hold them all, while memory lasts. If no driver ever empties its table, the drivers agree
//! at the end on only as many partitions as their groups fill.

use std::sync::Arc;

use memweir::spill::{
    LatchGuard, OperatorContext, PartitionQueue, Partitioner, Phase, Record, Spillable,
};

use super::bound::BoundAggregation;
use super::repeats::RepeatFinder;
use super::sketch::DistinctSketch;
use super::table::GroupTable;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes, pick};
use memweir::Lock;

/// After a table fails to halve its keys, this many times as many keys bypass it.
pub(super) const SKIP_FACTOR: usize = 32;

/// What finding the repeated keys of a batch takes for each row.
const REPEAT_BYTES: usize = 32;

/// A last table cannot be revoked while the drivers count theirs, so it may be no larger than this
/// many tables for one batch.
const COUNTED_BATCHES: usize = 8;

/// The bytes of all drivers' last tables, or `usize::MAX` if any driver has partitioned by hash.
pub(super) type LastTableBytes = Lock<usize>;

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
    last_tables: Arc<LastTableBytes>,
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
        sink.finish_table(&last_tables, [consumed, published], &context).await?;
        sink.partitioner.flush()?;
        context.drain(0).await?;
        // Until all are done, only this operator can be asked to spill its partitions.
        context.wait_for(&done.arrive()).await;
        queue.merge(sink.partitioner.finish()?);
        Ok(())
    });
    operator.with_spillable(spillable)
}

impl Sink {
    async fn consume(&self, mut port: Port, context: &OperatorContext) -> Outcome {
        let aggregation = &self.aggregation;
        let (mut repeats, mut encoded) = (RepeatFinder::default(), Encoded::default());
        let (mut values, mut row_states) = (Encoded::default(), aggregation.states.fresh());
        let (mut most_groups, mut rows_to_skip) = (aggregation.cached_groups(), 0usize);
        while let Some(batch) = port.recv().await {
            let data_bytes = live_bytes(batch.columns());
            let room = context.reserve(|| 2 * data_bytes + REPEAT_BYTES * batch.num_rows()).await?;
            let columns = repeats.collapse(pick(batch.columns(), &aggregation.key_columns))?;
            let buffer = &mut encoded;
            let keys =
                context.timed(Phase::Serialise, || aggregation.keys.encode(&columns, buffer))?;
            drop(room);
            let rows = keys.len();
            if rows_to_skip > 0 {
                rows_to_skip = rows_to_skip.saturating_sub(rows);
                let room =
                    context.reserve(|| aggregation.row_states_bytes(rows, data_bytes)).await?;
                keys.load(&mut row_states, &batch)?;
                context.timed(Phase::Serialise, || row_states.write(0..rows, &mut values));
                row_states.resize(0)?;
                drop(room);
                let record_at = |row: usize| Record { key: keys.keys[row], value: values.get(row) };
                let note = |hashes: &mut [u64]| self.note_partitioned(hashes);
                aggregation.partition(&self.partitioner, rows, record_at, note).await?;
                if rows_to_skip == 0 {
                    (values, row_states) = (Encoded::default(), aggregation.states.fresh());
                }
                continue;
            }

            let (key_bytes, kept_bytes) =
                (keys.total_bytes(), aggregation.states.kept_bytes(data_bytes));
            let estimate = || self.table.lock().bytes_to_add(rows, key_bytes, kept_bytes);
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
            drop(keys);
            drop((room, columns, batch));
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

    /// Moves the last table to the partitions.
    ///
    /// Hash partitioning would spread a few groups over hundreds of blocks. So if no driver has
    /// partitioned yet, all keep only a few bits of each hash, by the size of their tables together.
    async fn finish_table(
        &self,
        last_tables: &LastTableBytes,
        [consumed, published]: [LatchGuard; 2],
        context: &OperatorContext,
    ) -> Outcome {
        // The table cannot be revoked once it is counted, so that waits for the slowest input.
        let consumed = consumed.arrive();
        let most_bytes = COUNTED_BATCHES * self.aggregation.least_table_bytes();
        let may_count =
            || !self.has_partitioned() && self.table.lock().allocated_bytes() <= most_bytes;
        if may_count() {
            context.wait_for(&consumed).await;
        }
        if !may_count() {
            *last_tables.lock() = usize::MAX;
            published.arrive();
            return self.flush(context, false).await;
        }
        let (aggregation, table) = (&self.aggregation, self.take_table());
        {
            let mut bytes = last_tables.lock();
            *bytes = bytes.saturating_add(table.allocated_bytes());
        }
        context.wait_for(&published.arrive()).await;
        let parts = last_tables.lock().div_ceil(aggregation.least_table_bytes());
        let mask = match parts < aggregation.layout.partitions() {
            true => parts.next_power_of_two() as u64 - 1,
            false => u64::MAX,
        };
        let keep_bits = |hashes: &mut [u64]| hashes.iter_mut().for_each(|hash| *hash &= mask);
        table.partition(aggregation, context, &self.partitioner, keep_bits).await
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
        let mut table = self.take_table();
        let note = |hashes: &mut [u64]| self.note_partitioned(hashes);
        table.partition(&self.aggregation, context, &self.partitioner, note).await?;
        if keep_memory {
            table.clear()?;
            *self.table.lock() = table;
        }
        Ok(())
    }

    fn note_partitioned(&self, hashes: &[u64]) {
        let mut partitioned = self.partitioned.lock();
        partitioned.rows += hashes.len();
        partitioned.keys.add(hashes);
    }

    fn revocable_table_bytes(&self) -> usize {
        self.table.lock().revocable_bytes(&self.aggregation)
    }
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
