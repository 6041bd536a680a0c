//! The first phase: each driver aggregates what it can in a small table, and partitions the rest.
//!
//! The table starts at a size that stays in cache, and is emptied into the partitions when full.
//! If it did not halve its rows, the next ones skip it. If the partitions turn out to hold the same
//! keys again and again, it may grow to hold them all, while memory lasts.

use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir::spill::{
    LatchGuard, OperatorContext, PartitionQueue, Partitioner, Phase, Record, Spillable,
};

use super::sketch::DistinctSketch;
use super::table::GroupTable;
use super::{Shape, States};
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes};
use memweir::Lock;

/// After a table that did not reduce, this many times its rows skip it before it is tried again.
pub(super) const SKIP_FACTOR: usize = 32;

/// What a revocation can reach.
struct Sink {
    shape: Arc<Shape>,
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
    shape: Arc<Shape>,
    queue: Arc<PartitionQueue>,
    done: LatchGuard,
) -> Operator {
    let sink = Arc::new(Sink {
        table: Lock::new(GroupTable::new(&shape)),
        partitioner: Partitioner::new(&context, shape.layout),
        partitioned: Lock::new(Partitioned { rows: 0, keys: DistinctSketch::new() }),
        shape,
    });
    let spillable = Arc::clone(&sink);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        sink.consume(port, &context).await?;
        // Until all are done, only this operator can be asked to spill its partitions.
        context.wait_for(&done.arrive()).await;
        queue.merge(sink.partitioner.finish()?);
        context.drain(0).await
    });
    operator.with_spillable(spillable)
}

impl Sink {
    async fn consume(&self, mut port: Port, context: &OperatorContext) -> Outcome {
        let shape = &self.shape;
        let (mut keys, mut values, mut singles) =
            (Encoded::default(), Encoded::default(), shape.states.fresh());
        let (mut most_groups, mut rows_to_skip) = (shape.cached_groups(), 0usize);
        while let Some(batch) = port.recv().await {
            let data_bytes = live_bytes(batch.columns());
            let room = context.reserve(|| 2 * data_bytes).await?;
            context.timed(Phase::Serialise, || shape.encode_keys(&batch, &mut keys))?;
            drop(room);
            if rows_to_skip > 0 {
                rows_to_skip = rows_to_skip.saturating_sub(batch.num_rows());
                let room =
                    context.reserve(|| shape.singles_bytes(batch.num_rows(), data_bytes)).await?;
                context.timed(Phase::Serialise, || {
                    write_single_states(&mut singles, &batch, &mut values)
                })?;
                drop(room);
                self.partition(&values, |row| keys.get(row)).await?;
                if rows_to_skip == 0 {
                    (values, singles) = (Encoded::default(), shape.states.fresh());
                }
                continue;
            }

            let kept_bytes = shape.states.kept_bytes(data_bytes);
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
                table.add_batch(shape, &keys, &batch)?;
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
        if shape.key_columns.is_empty() {
            let _room = context.reserve(|| self.table.lock().bytes_to_add(1, 0, 0)).await?;
            self.table.lock().add_only_group(shape)?;
        }
        self.flush(context, false).await
    }

    /// Room for every key, once each has been partitioned three times on average.
    fn groups_worth_holding(&self) -> usize {
        let Partitioned { rows, keys } = &*self.partitioned.lock();
        Some(keys.estimate())
            .filter(|distinct| *rows > 3 * distinct)
            .map_or(0, |distinct| 2 * distinct)
    }

    /// Empties the table into the partitions.
    async fn flush(&self, context: &OperatorContext, keep_memory: bool) -> Outcome {
        let mut table = std::mem::replace(&mut *self.table.lock(), GroupTable::new(&self.shape));
        let mut values = Encoded::default();
        for (groups, _) in table.ranges(&self.shape.resources) {
            context.timed(Phase::Serialise, || table.states.write(groups.clone(), &mut values));
            self.partition(&values, |row| table.key(groups.start + row)).await?;
        }
        if keep_memory {
            table.clear()?;
            *self.table.lock() = table;
        }
        Ok(())
    }

    async fn partition<'k>(
        &self,
        values: &'k Encoded,
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Outcome {
        let hashes: Vec<u64> =
            (0..values.len()).map(|row| self.shape.resources.hash(key_at(row))).collect();
        {
            let mut partitioned = self.partitioned.lock();
            partitioned.rows += hashes.len();
            partitioned.keys.add(&hashes);
        }
        self.partitioner
            .push(&hashes, |row| Record { key: key_at(row), value: values.get(row) })
            .await
    }

    fn revocable_table_bytes(&self) -> usize {
        self.table.lock().allocated_bytes().saturating_sub(self.shape.least_table_bytes())
    }
}

/// Makes each row of `batch` a group of its own in `states`.
pub(super) fn load_singles(states: &mut States, batch: &RecordBatch) -> Outcome {
    states.resize(0)?;
    states.resize(batch.num_rows())?;
    Ok(states.update(&(0..batch.num_rows() as u32).collect::<Vec<_>>(), batch)?)
}

fn write_single_states(states: &mut States, batch: &RecordBatch, out: &mut Encoded) -> Outcome {
    load_singles(states, batch)?;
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
        // The table can only go to disk through partitions that keep nothing.
        self.partitioner.spill(context, usize::MAX).await?;
        if bytes == usize::MAX || self.revocable_table_bytes() > 0 {
            context.drain(0).await?;
            self.flush(context, false).await?;
        }
        Ok(())
    }
}
