//! The second phase: each partition's states are merged by key, and given out.
//!
//! A partition whose groups do not fit is split again, into parts that stay in memory until they are
//! revoked. When its keys' hashes will not split, it is sorted by key and merged as a stream.

use std::sync::Arc;

use memweir::Lock;
use memweir::spill::{
    Merger, OperatorContext, Partition, PartitionQueue, PartitionReader, Partitioner, Phase,
    Record, Sorter, SpillLayout,
};

use super::bound::BoundAggregation;
use super::table::GroupTable;
use super::unmerged::Unmerged;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::resources::{huge_row_bytes, split_layout};
use crate::rows::{Encoded, batches_of, send_pieces};

/// The deepest split. With eight partitions a level, it allows more than a million parts.
const MAX_DEPTH: u32 = 6;

struct Source {
    port: Port,
    context: OperatorContext,
    aggregation: Arc<BoundAggregation>,
    unmerged: Arc<Unmerged>,
    table: GroupTable,
    /// How many groups a table had when it last overflowed without having reduced its rows.
    table_rows: Option<usize>,
}

/// Where a partition's records go when its groups do not fit.
enum Overflow {
    Split(Arc<Partitioner>),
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
    let unmerged = Arc::new(Unmerged {
        queue,
        split: Lock::default(),
        parts: Lock::default(),
        sorter,
        merger: Merger::new(&context, run_layout(&aggregation)),
    });
    let spillable = Arc::clone(&unmerged);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        let mut source = Source {
            port,
            context,
            table: GroupTable::new(&aggregation),
            table_rows: None,
            aggregation,
            unmerged,
        };
        while let Some(partition) = source.next_partition() {
            source.aggregate(partition).await?;
        }
        Ok(())
    });
    operator.with_spillable(spillable)
}

impl Source {
    /// The parts of a split come first. Small partitions are taken together, to give full batches.
    fn next_partition(&self) -> Option<Partition> {
        if let Some(part) = self.unmerged.parts.lock().pop() {
            return Some(part);
        }
        let (queue, aggregation) = (&self.unmerged.queue, &self.aggregation);
        let (_, mut partition) = queue.pop()?;
        while partition.rows() < aggregation.resources.batch_rows() as u64
            && partition.bytes() < aggregation.layout.reader_bytes()
            && let Some((_, next)) = queue.pop()
        {
            partition.merge(next);
        }
        Some(partition)
    }

    /// Gives out the groups of `partition`, or splits it into parts.
    async fn aggregate(&mut self, partition: Partition) -> Outcome {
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
                        if overflow.is_none() && depth > 1 {
                            self.clear_workspace(&mut reader).await?;
                        }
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
                            self.table.add_records(&self.aggregation, &records)
                        })?;
                        drop(room);
                    }
                }
            }
        }

        let Some(overflow) = overflow else { return self.send_table().await };
        self.flush(&overflow).await?;
        match overflow {
            Overflow::Split(partitioner) => {
                *self.unmerged.split.lock() = None;
                let parts = partitioner.finish()?;
                self.unmerged.parts.lock().extend(parts.into_iter().rev());
                context.drain(0).await
            }
            Overflow::Sort => self.send_merged().await,
        }
    }

    /// Writes all parts, and the rest of the one in `reader`. They are charged to the workspace,
    /// which another split or a sort needs.
    async fn clear_workspace(&self, reader: &mut PartitionReader) -> Outcome {
        reader.spill(&self.context)?;
        self.unmerged.spill_parts(&self.context, usize::MAX)?;
        self.context.drain(0).await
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
        if is_skewed || depth > MAX_DEPTH {
            return Overflow::Sort;
        }
        let split = Arc::new(Partitioner::at_depth(&self.context, layout, depth));
        *self.unmerged.split.lock() = Some(Arc::clone(&split));
        Overflow::Split(split)
    }

    async fn push_overflow<'r>(
        &self,
        overflow: &Overflow,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Outcome {
        match overflow {
            Overflow::Split(partitioner) => {
                self.aggregation.partition(partitioner, rows, record_at, |_| {}).await
            }
            Overflow::Sort => self.unmerged.sorter.push(rows, record_at).await,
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
                self.unmerged.sorter.push(records.len(), |row| records[row]).await?;
            }
        }
        Ok(())
    }

    async fn partition_table(&self, table: GroupTable, partitioner: &Partitioner) -> Outcome {
        table.partition(&self.aggregation, &self.context, partitioner, |_| {}).await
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
        let Self { port, context, aggregation, unmerged, .. } = self;
        unmerged.merger.add(unmerged.sorter.finish().await?);
        let (mut states, mut written) = (aggregation.states.fresh(), Encoded::default());
        // The last group so far, which the next block may continue.
        let mut open: Option<(Vec<u8>, Vec<u8>)> = None;
        loop {
            let block = unmerged.merger.next_block().await?;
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
