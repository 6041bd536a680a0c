//! The second phase: each partition is sorted, and its groups are aggregated as they stream by.
//!
//! The groups that lie inside a batch of records are aggregated in slices. The last one may go on in
//! the next batch, so it stays *open*, in accumulators of its own.

use std::sync::Arc;

use arrow::array::ArrayRef;
use memweir::MemTracker;
use memweir::spill::{
    Merger, OperatorContext, Partition, PartitionQueue, Record, Sorter, SpillLayout, Spillable,
};

use super::bound::SortedAggregation;
use super::groups::{Groups, Pace, Portion};
use super::record::{Entry, Kind};
use super::search::SEARCH_BYTES;
use super::selection::{Selection, ValueStore};
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{batches_of, live_bytes, send_pieces};

/// Sorting a longer run costs more time than it saves in the merge.
const LONGEST_RUN_BYTES: usize = 16 << 20;

/// What a revocation can reach. States are not part of it.
struct Revocable {
    queue: Arc<PartitionQueue>,
    sorter: Sorter,
    merger: Merger,
    values: ValueStore,
}

fn run_layout(aggregation: &SortedAggregation) -> SpillLayout {
    aggregation.resources.sequence_layout()
}

fn percentiles(aggregation: &SortedAggregation) -> usize {
    aggregation.calls().filter(|call| call.percentile_of.is_some()).count()
}

pub(super) fn minimum_bytes(aggregation: &SortedAggregation) -> usize {
    let resources = &aggregation.resources;
    // A slice's states and their two copies, or else a run.
    let step_bytes =
        (4 * resources.scratch_bytes()).max(Sorter::minimum_bytes(run_layout(aggregation)));
    let percentile_bytes = SEARCH_BYTES + resources.batch_bytes();
    resources.scratch_bytes() + step_bytes + percentiles(aggregation) * percentile_bytes
}

pub(super) fn workspace_bytes(aggregation: &SortedAggregation) -> usize {
    let runs = run_layout(aggregation);
    let value_bytes = runs.workspace_bytes() + runs.reader_bytes();
    Merger::workspace_bytes(runs)
        + aggregation.layout.reader_bytes()
        + percentiles(aggregation).min(1) * value_bytes
}

pub(super) fn operator(
    context: OperatorContext,
    aggregation: Arc<SortedAggregation>,
    queue: Arc<PartitionQueue>,
) -> Operator {
    let layout = run_layout(&aggregation);
    let run_bytes = LONGEST_RUN_BYTES.min(aggregation.resources.run_bytes(4, layout));
    let revocable = Arc::new(Revocable {
        queue,
        sorter: Sorter::new(&context, layout, run_bytes),
        merger: Merger::new(&context, layout),
        values: ValueStore::default(),
    });
    let spillable = Arc::clone(&revocable);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        let tracker = context.tracker().tracker("groups");
        let calls = aggregation.calls().count();
        let mut source = Source {
            port,
            context: &context,
            tracker: &tracker,
            aggregation: &aggregation,
            selection: Selection::new(&context, &revocable.values, layout, calls),
            pace: Pace::new(&aggregation.resources),
            open: None,
            last_distinct: Vec::new(),
        };
        // An aggregation with no keys has its one group even if there are no rows.
        if aggregation.keys.is_empty() {
            source.add_to_open(&[], &[]).await?;
        }
        while let Some((_, partition)) = revocable.queue.pop() {
            revocable.sort(partition, &context, &aggregation).await?;
            while let Some(block) = revocable.merger.next_block().await? {
                for (records, _) in batches_of(block.records(), &aggregation.resources) {
                    source.add(records).await?;
                }
            }
            source.close().await?;
        }
        source.close().await
    });
    operator.with_spillable(spillable)
}

struct Source<'a> {
    port: Port,
    context: &'a OperatorContext,
    tracker: &'a MemTracker,
    aggregation: &'a SortedAggregation,
    selection: Selection<'a>,
    pace: Pace,
    /// The open group's key and states.
    open: Option<(Vec<u8>, Groups<'a>)>,
    /// The key of the last record so far, if that is a distinct row.
    last_distinct: Vec<u8>,
}

impl<'a> Source<'a> {
    /// Takes the next records in key order, and gives out the groups that are complete.
    async fn add(&mut self, records: Vec<Record<'_>>) -> Outcome {
        let entries = self.parse(records);
        let groups: Vec<_> = entries.chunk_by(|left, right| left.group == right.group).collect();
        let Some((last, mut complete)) = groups.split_last() else { return Ok(()) };
        if let Some((first, rest)) = complete.split_first()
            && self.is_open(first[0].group)
        {
            self.add_to_open(first[0].group, first).await?;
            complete = rest;
        }
        if !self.is_open(last[0].group) {
            self.close().await?;
        }
        while !complete.is_empty() {
            let (slice, rest) = complete.split_at(complete.len().min(self.pace.groups()));
            let (mut groups, portions) = (self.no_groups(), self.portions(slice));
            groups.add(&portions, slice.len(), &self.pace, &mut |_, _| false).await?;
            drop(portions);
            let state_bytes = groups.allocated_bytes();
            let results = groups.finish().await?;
            self.pace.observe(slice.len(), state_bytes.max(live_bytes(&results)));
            let keys: Vec<_> = slice.iter().map(|group| group[0].group).collect();
            self.send(&keys, results).await?;
            complete = rest;
        }
        self.add_to_open(last[0].group, last).await
    }

    /// Leaves out each distinct row that equals the one before it.
    fn parse<'r>(&mut self, records: Vec<Record<'r>>) -> Vec<Entry<'r>> {
        let (mut entries, mut previous) =
            (Vec::with_capacity(records.len()), &self.last_distinct[..]);
        for &record in &records {
            let entry = Entry::parse(record);
            let is_distinct = entry.tag.kind == Kind::DistinctRow;
            entries.extend((!is_distinct || record.key != previous).then_some(entry));
            previous = if is_distinct { record.key } else { &[] };
        }
        self.last_distinct = previous.to_vec();
        entries
    }

    fn is_open(&self, group: &[u8]) -> bool {
        self.open.as_ref().is_some_and(|(key, _)| key == group)
    }

    fn no_groups(&self) -> Groups<'a> {
        Groups::new(&self.aggregation.feeds, self.context, self.tracker)
    }

    /// Deals the entries of `groups` out to their feeds.
    fn portions<'r>(&self, groups: &[&[Entry<'r>]]) -> Vec<Portion<'r>> {
        let mut portions: Vec<_> =
            self.aggregation.feeds.iter().map(|_| Portion::default()).collect();
        for (group, entries) in groups.iter().enumerate() {
            for entry in *entries {
                let Portion { states, rows } = &mut portions[usize::from(entry.tag.feed)];
                let numbered = if entry.tag.kind == Kind::States { states } else { rows };
                numbered.records.push(entry.row);
                numbered.groups.push(group);
            }
        }
        portions
    }

    /// Opens the group of `key` if none is open.
    async fn add_to_open(&mut self, key: &[u8], entries: &[Entry<'_>]) -> Outcome {
        let (portions, new) = (self.portions(&[entries]), self.no_groups());
        let Self { open, pace, selection, .. } = self;
        let (_, group) = open.get_or_insert_with(|| (key.to_vec(), new));
        group
            .add(&portions, 1, pace, &mut |call, arguments| selection.stage(call, arguments))
            .await?;
        selection.store().await
    }

    /// Gives out the open group, if there is one.
    async fn close(&mut self) -> Outcome {
        let Some((key, group)) = self.open.take() else { return Ok(()) };
        let mut results = group.finish().await?;
        let calls: Vec<_> = self.aggregation.calls().collect();
        self.selection.finish(&calls, &mut results).await?;
        self.send(&[&key], results).await
    }

    async fn send(&mut self, keys: &[&[u8]], results: Vec<ArrayRef>) -> Outcome {
        let key_bytes: usize = keys.iter().map(|key| key.len()).sum();
        let room = self.context.reserve(|| 2 * key_bytes).await?;
        let batch = self.aggregation.output(keys, results)?;
        drop(room);
        send_pieces(&mut self.port, batch, &self.aggregation.resources).await;
        Ok(())
    }
}

impl Revocable {
    /// Hands the records of `partition` to the merger, as sorted runs.
    async fn sort(
        &self,
        partition: Partition,
        context: &OperatorContext,
        aggregation: &SortedAggregation,
    ) -> Outcome {
        let mut reader = partition.into_reader(context, aggregation.layout.reader_bytes());
        while let Some(block) = reader.next_block().await? {
            for (records, _) in batches_of(block.records(), &aggregation.resources) {
                self.sorter.push(records.len(), |row| records[row]).await?;
            }
        }
        self.merger.add(self.sorter.finish().await?);
        Ok(())
    }
}

impl Spillable for Revocable {
    fn revocable_bytes(&self) -> usize {
        self.queue.revocable_bytes()
            + self.values.revocable_bytes()
            + self.merger.revocable_bytes()
            + self.sorter.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let remaining = bytes.saturating_sub(self.queue.spill_last(context, bytes)?);
        if remaining > 0 {
            self.merger.spill(context, remaining).await?;
            self.sorter.spill(context, remaining).await?;
            self.values.spill(context, remaining).await?;
        }
        Ok(())
    }
}
