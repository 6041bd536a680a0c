//! The second phase: each partition's states are merged by key, and given out.
//!
//! A partition whose groups do not fit is split again. When its keys' hashes will not split, it is
//! sorted by key and merged as a stream.

use std::sync::Arc;

use memweir::spill::{
    Merger, OperatorContext, Partition, PartitionQueue, Partitioner, Phase, Record, Sorter,
    SpillLayout, Spillable,
};

use super::bound::BoundAggregation;
use super::table::GroupTable;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::resources::{huge_row_bytes, split_layout};
use crate::rows::{Encoded, batches_of, send_pieces};

/// The deepest split. With eight partitions a level, it allows more than a million parts.
const MAX_DEPTH: u32 = 6;

/// What a revocation can reach. A table of restored groups is not part of it.
struct Revocable {
    queue: Arc<PartitionQueue>,
    sorter: Sorter,
    merger: Merger,
}

struct Source {
    port: Port,
    context: OperatorContext,
    aggregation: Arc<BoundAggregation>,
    revocable: Arc<Revocable>,
    table: GroupTable,
    /// How many groups a table had when it last overflowed without having reduced its rows.
    table_rows: Option<usize>,
}

/// Where a partition's records go when its groups do not fit.
enum Overflow {
    Split(Partitioner),
    Sort,
}

pub(super) fn run_layout(aggregation: &BoundAggregation) -> SpillLayout {
    SpillLayout::new(aggregation.layout.block_bytes(), 1)
}

pub(super) fn operator(
    context: OperatorContext,
    aggregation: Arc<BoundAggregation>,
    queue: Arc<PartitionQueue>,
) -> Operator {
    let sorter = Sorter::new(
        &context,
        run_layout(&aggregation),
        aggregation.resources.run_bytes(1, run_layout(&aggregation)),
    );
    let revocable = Arc::new(Revocable {
        queue,
        sorter,
        merger: Merger::new(&context, run_layout(&aggregation)),
    });
    let spillable = Arc::clone(&revocable);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        let mut source = Source {
            port,
            context,
            table: GroupTable::new(&aggregation),
            table_rows: None,
            aggregation,
            revocable,
        };
        while let Some((_, partition)) = source.revocable.queue.pop() {
            let mut partitions = vec![partition];
            while let Some(partition) = partitions.pop() {
                partitions.extend(source.aggregate(partition).await?);
            }
        }
        Ok(())
    });
    operator.with_spillable(spillable)
}

impl Source {
    /// Gives out the groups of `partition`, or returns the parts that it was split into.
    async fn aggregate(&mut self, partition: Partition) -> Outcome<Vec<Partition>> {
        let (context, resources) = (self.context.clone(), self.aggregation.resources);
        let (depth, rows) = (partition.depth() + 1, partition.rows() as usize);
        let output_bytes =
            resources.scratch_bytes() + 4 * huge_row_bytes(&partition, self.aggregation.layout);
        let mut reader = partition.into_reader(&context, self.aggregation.layout.reader_bytes());
        // If earlier partitions of this size overflowed, this one is split at once. The parts of a
        // split always try a table first.
        let tables_needed =
            self.table_rows.filter(|_| depth == 1).map_or(0, |fitting| rows / fitting);
        let mut overflow = (tables_needed >= 2).then(|| self.choose_overflow(depth, tables_needed));
        let (mut skips_table, mut rows_read) = (overflow.is_some(), 0);
        while let Some(block) = reader.next_block().await? {
            for (records, bytes) in batches_of(block.records(), &resources) {
                rows_read += records.len();
                let key_bytes = records.iter().map(|record| record.key.len()).sum();
                let estimate = |table: &GroupTable| {
                    table.bytes_to_add(records.len(), key_bytes, bytes - key_bytes)
                };
                let mut room = None;
                if !skips_table {
                    // Nothing can revoke the table, so it grows only while it can still be emptied.
                    let with_output = || estimate(&self.table) + output_bytes;
                    room = context.reserve_or_spill(with_output).await?;
                    if room.is_none() && self.table.is_empty() {
                        self.table = GroupTable::new(&self.aggregation);
                    } else if room.is_none() {
                        let overflow = overflow
                            .get_or_insert_with(|| self.choose_overflow(depth, rows / rows_read));
                        skips_table =
                            matches!(overflow, Overflow::Sort) || !self.table.is_reducing();
                        if matches!(overflow, Overflow::Split(_)) && skips_table {
                            self.table_rows = Some(self.table.len());
                        }
                        self.flush(overflow).await?;
                    }
                }
                match overflow.as_ref().filter(|_| skips_table) {
                    Some(overflow) => {
                        self.push_overflow(overflow, records.len(), |row| records[row]).await?
                    }
                    None => {
                        if room.is_none() {
                            room = Some(context.reserve(|| estimate(&self.table)).await?);
                        }
                        context.timed(Phase::Recover, || {
                            self.table.add_records(&resources, &records)
                        })?;
                        drop(room);
                    }
                }
            }
        }

        let Some(overflow) = overflow else { return self.send_table().await.map(|()| Vec::new()) };
        self.flush(&overflow).await?;
        match overflow {
            Overflow::Split(partitioner) => {
                let parts = partitioner.finish()?;
                context.drain(0).await.map(|()| parts)
            }
            Overflow::Sort => self.send_merged().await.map(|()| Vec::new()),
        }
    }

    /// `tables_needed` is how many tables like the full one the partition seems to need.
    fn choose_overflow(&self, depth: u32, tables_needed: usize) -> Overflow {
        let layout = split_layout(self.aggregation.layout, 4 * tables_needed);
        let (partitioning, groups) = (layout.partitioning(depth), self.table.len());
        let mut counts = vec![0; layout.partitions()];
        (0..groups).for_each(|group| {
            counts[partitioning.of(self.aggregation.resources.hash(self.table.key(group)))] += 1
        });
        // One huge row fills a table alone, and says nothing about the hash.
        let is_skewed = groups >= 16 && counts.iter().any(|&count| count > groups - groups / 10);
        match is_skewed || depth > MAX_DEPTH {
            true => Overflow::Sort,
            false => Overflow::Split(Partitioner::spilling(&self.context, layout, depth)),
        }
    }

    async fn push_overflow<'r>(
        &self,
        overflow: &Overflow,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Outcome {
        match overflow {
            Overflow::Split(partitioner) => {
                self.aggregation.resources.partition(partitioner, rows, record_at).await
            }
            Overflow::Sort => self.revocable.sorter.push(rows, record_at).await,
        }
    }

    /// Empties the table into `overflow`, and frees it.
    async fn flush(&mut self, overflow: &Overflow) -> Outcome {
        let table = std::mem::replace(&mut self.table, GroupTable::new(&self.aggregation));
        if let Overflow::Split(partitioner) = overflow {
            return self.partition_table(table, partitioner).await;
        }
        // The sorter needs the memory that the table holds, so the table is written to disk first.
        let staging = Partitioner::spilling(&self.context, run_layout(&self.aggregation), 0);
        self.partition_table(table, &staging).await?;
        for staged in staging.finish()? {
            let mut reader = staged.into_reader(&self.context, 0);
            while let Some(block) = reader.next_block().await? {
                let records: Vec<_> = block.records().collect();
                self.revocable.sorter.push(records.len(), |row| records[row]).await?;
            }
        }
        Ok(())
    }

    async fn partition_table(&self, table: GroupTable, partitioner: &Partitioner) -> Outcome {
        let least_bytes = self.aggregation.least_table_bytes();
        let _freeing = self.context.freeing(table.allocated_bytes().saturating_sub(least_bytes));
        let mut values = Encoded::default();
        for (groups, _) in table.ranges(&self.aggregation.resources) {
            self.context
                .timed(Phase::Serialise, || table.states.write(groups.clone(), &mut values));
            let record_at =
                |row| Record { key: table.key(groups.start + row), value: values.get(row) };
            self.aggregation.resources.partition(partitioner, groups.len(), record_at).await?;
        }
        Ok(())
    }

    async fn send_table(&mut self) -> Outcome {
        self.table.send(&mut self.port, &self.context, &self.aggregation).await?;
        // The next partition is likely as large, but more than a fair share is not kept for it.
        if self.table.allocated_bytes() > self.aggregation.resources.driver_bytes() {
            self.table = GroupTable::new(&self.aggregation);
        }
        Ok(self.table.clear()?)
    }

    /// Gives out the groups of the sorted runs, where equal keys are neighbours.
    async fn send_merged(&mut self) -> Outcome {
        let Self { port, context, aggregation, revocable, .. } = self;
        revocable.merger.add(revocable.sorter.finish().await?);
        let (mut states, mut written) = (aggregation.states.fresh(), Encoded::default());
        // The last group so far, which the next block may continue.
        let mut open: Option<(Vec<u8>, Vec<u8>)> = None;
        loop {
            let block = revocable.merger.next_block().await?;
            let more =
                block.iter().flat_map(|block| batches_of(block.records(), &aggregation.resources));
            for (more, bytes) in
                more.chain(block.is_none().then(Default::default)).collect::<Vec<_>>()
            {
                let carried = open.take();
                let records: Vec<_> =
                    carried.iter().map(|(key, value)| Record { key, value }).chain(more).collect();
                let (mut keys, mut ids) = (Vec::new(), Vec::new());
                for (id, group) in records.chunk_by(|left, right| left.key == right.key).enumerate()
                {
                    keys.push(group[0].key);
                    ids.resize(ids.len() + group.len(), id as u32);
                }
                states.resize(0)?;
                let room = context.reserve(|| states.bytes_to_add(keys.len()) + 3 * bytes).await?;
                states.resize(keys.len())?;
                states.merge(&ids, &records);
                if let Some(key) = keys.pop_if(|_| block.is_some()) {
                    states.write(keys.len()..keys.len() + 1, &mut written);
                    open = Some((key.to_vec(), written.get(0).to_vec()));
                }
                let batch = aggregation.output(&keys, states.finish(0..keys.len())?)?;
                drop(room);
                send_pieces(port, batch, &aggregation.resources).await;
            }
            if block.is_none() {
                return Ok(());
            }
        }
    }
}

impl Spillable for Revocable {
    fn revocable_bytes(&self) -> usize {
        self.queue.revocable_bytes() + self.sorter.revocable_bytes() + self.merger.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let remaining = bytes.saturating_sub(self.queue.spill_last(context, bytes)?);
        self.merger.spill(context, remaining).await?;
        self.sorter.spill(context, remaining).await
    }
}
