//! The first phase: each driver turns its rows into records, feed by feed, and partitions them.

use std::sync::Arc;

use memweir::spill::{LatchGuard, OperatorContext, PartitionQueue, Partitioner, Phase, Record};

use super::bound::SortedAggregation;
use super::feed::Feed;
use super::pre_aggregation::{DuplicateFilter, PreAggregation};
use super::record::{Entry, Kind, RecordWriter};
use crate::aggregate::keys::{batch_keys_bytes, small_table_bytes};
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes};

fn has_table(feed: &Feed) -> bool {
    feed.has_states() || feed.tag.kind == Kind::DistinctRow
}

pub(super) fn minimum_bytes(aggregation: &SortedAggregation) -> usize {
    let resources = &aggregation.resources;
    let table_bytes = match aggregation.feeds.iter().any(has_table) {
        // A table passes its size by one step, and is then copied twice.
        true => {
            3 * (small_table_bytes(resources) + resources.scratch_bytes())
                + batch_keys_bytes(resources)
        }
        false => 0,
    };
    3 * resources.scratch_bytes() + table_bytes
}

pub(super) fn operator(
    context: OperatorContext,
    aggregation: Arc<SortedAggregation>,
    queue: Arc<PartitionQueue>,
    done: LatchGuard,
) -> Operator {
    let partitioner = Arc::new(Partitioner::new(&context, aggregation.layout));
    let spillable = Arc::clone(&partitioner);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        consume(port, &context, &aggregation, &partitioner).await?;
        partitioner.flush()?;
        context.drain(0).await?;
        // Until all are done, only this operator can be asked to spill its partitions.
        context.wait_for(&done.arrive()).await;
        queue.merge(partitioner.finish()?);
        Ok(())
    });
    operator.with_spillable(spillable)
}

async fn consume(
    mut port: Port,
    context: &OperatorContext,
    aggregation: &SortedAggregation,
    partitioner: &Partitioner,
) -> Outcome {
    let (feeds, resources) = (&aggregation.feeds, aggregation.resources);
    let tracker = context.tracker().tracker("groups");
    let full_bytes =
        small_table_bytes(&resources) / feeds.iter().filter(|feed| has_table(feed)).count().max(1);
    let mut tables = Vec::new();
    for feed in feeds {
        let states = || PreAggregation::new(feed, context, &tracker, resources, full_bytes);
        let duplicates = || DuplicateFilter::new(resources, full_bytes);
        let is_distinct = feed.tag.kind == Kind::DistinctRow;
        tables.push((feed.has_states().then(states), is_distinct.then(duplicates)));
    }
    let mut writer = RecordWriter::new(context, partitioner);
    let (mut keys, mut values) = (Encoded::default(), Encoded::default());
    while let Some(batch) = port.recv().await {
        let data_bytes = live_bytes(batch.columns());
        let room = context.reserve(|| 2 * data_bytes).await?;
        context.timed(Phase::Serialise, || aggregation.keys.encode(&batch, &mut keys))?;
        let hashes = resources.hashes(&keys);
        drop(room);
        for (feed, (states, duplicates)) in feeds.iter().zip(&mut tables) {
            let room = context.reserve(|| 2 * data_bytes).await?;
            let order = context.timed(Phase::Serialise, || feed.encode(&batch, &mut values))?;
            drop(room);
            let entry_at = |row| {
                let key = order.as_ref().map_or(&[][..], |order| order.get(row));
                let row_record = Record { key, value: values.get(row) };
                Entry { group: keys.get(row), tag: feed.tag, row: row_record }
            };
            if let Some(duplicates) = duplicates
                && let Some(rows) = duplicates.new_rows(context, hashes.len(), entry_at).await?
            {
                let hashes: Vec<u64> = rows.iter().map(|&row| hashes[row]).collect();
                writer.write(&hashes, |at| entry_at(rows[at])).await?;
                continue;
            }
            let taken = match states {
                Some(states) => states.add(&hashes, &keys, &values, &mut writer).await?,
                None => 0,
            };
            writer.write(&hashes[taken..], |at| entry_at(taken + at)).await?;
        }
    }
    for (states, _) in tables {
        if let Some(mut states) = states {
            states.flush(&mut writer).await?;
        }
    }
    Ok(())
}
