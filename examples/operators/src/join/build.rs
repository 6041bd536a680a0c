//! The build side's sink. It gathers its rows in the order they come, and partitions them only once
//! they are too many or memory is short. The indexing is left to the probers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memweir::spill::{
    Block, LatchGuard, OperatorContext, Partitioner, Phase, Record, RowLayout, Spillable,
};
use memweir::{Lock, MemTracker};

use super::bound::BoundJoin;
use super::keys::{Keys, Records, Routing};
use super::side::{NULL_KEY, read_integer};
use super::state::JoinState;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes};

const FIRST_BLOCK_BYTES: usize = 4 << 10;
/// About what an index takes for a row.
const INDEX_ROW_BYTES: usize = 16;

struct Sink {
    context: OperatorContext,
    join: Arc<BoundJoin>,
    state: Arc<JoinState>,
    /// The rows that are in no partition yet. They are charged to `tracker`, so that the workspace
    /// is free to partition them.
    gathered: Lock<Vec<Block>>,
    tracker: MemTracker,
    partitioner: Partitioner,
}

pub(super) fn operator(
    context: OperatorContext,
    join: Arc<BoundJoin>,
    state: Arc<JoinState>,
    [consumed, built]: [LatchGuard; 2],
) -> Operator {
    let sink = Arc::new(Sink {
        partitioner: Partitioner::new(&context, join.layout),
        tracker: context.side_tracker("rows"),
        gathered: Lock::default(),
        context: context.clone(),
        join,
        state,
    });
    let spillable = Arc::clone(&sink);
    let operator = Operator::new(&context, async move |port: Port| {
        let Sink { context, join, state, partitioner, .. } = &*sink;
        sink.consume(port).await?;
        context.wait_for(&consumed.arrive()).await;
        let is_single = *state.routing.get_or_init(|| Routing::Single) == Routing::Single;
        if !is_single {
            sink.partition_gathered().await?;
        }
        partitioner.flush()?;
        context.drain(0).await?;
        // Until all are done, only this operator can be asked to spill its rows.
        context.wait_for(&built.arrive()).await;
        state.end_build(join.join_type);
        let mut partitions = partitioner.finish()?;
        if is_single {
            partitions.truncate(1);
        }
        for block in std::mem::take(&mut *sink.gathered.lock()) {
            let rows = block.records().count() as u64;
            partitions[0].push(block, rows);
        }
        state.queue.merge(partitions);
        context.drain(0).await
    });
    operator.with_spillable(spillable)
}

impl Sink {
    async fn consume(&self, mut port: Port) -> Outcome {
        let Self { context, join, state, .. } = self;
        let (mut keys, mut values, mut key_bytes) = (Encoded::default(), Encoded::default(), 0);
        while let Some(batch) = port.recv().await {
            let room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
            let mut valid = context.timed(Phase::Serialise, || {
                join.build.encode_values(&batch, &mut values)?;
                join.build.encode_keys(&batch, &mut keys)
            })?;
            drop((room, batch));
            state.build_has_rows.fetch_or(keys.len() > 0, Relaxed);
            state.build_has_null.fetch_or(valid.is_some(), Relaxed);
            let null_keys = valid.as_ref().map_or(0, |valid| valid.null_count());
            state.build_has_keys.fetch_or(keys.len() > null_keys, Relaxed);
            if let Some(valid) = valid.take_if(|_| join.join_type.keeps_unmatched_build()) {
                (!valid.inner()).set_indices().for_each(|row| values.get_mut(row)[0] = NULL_KEY);
            }

            let typed = Keys::of_encoded(join, &keys);
            key_bytes = typed.needed_bytes().max(key_bytes);
            let records = Records { keys: &keys, values: &values, key_bytes };
            let rows: Vec<u32> = match valid {
                Some(valid) => valid.valid_indices().map(|row| row as u32).collect(),
                None => (0..keys.len() as u32).collect(),
            };
            if !self.gather(records, &rows).await? {
                let routing = self.partition_gathered().await?;
                routing.push(&self.partitioner, &typed, records, &rows).await?;
            }
        }
        Ok(())
    }

    /// Keeps `rows` unpartitioned, unless the build side is or must be partitioned.
    async fn gather(&self, records: Records<'_>, rows: &[u32]) -> Outcome<bool> {
        let Self { context, join, state, tracker, .. } = self;
        let (block_bytes, record_at) =
            (join.layout.block_bytes(), |&row| records.get(row as usize));
        let bytes = records.keys.total_bytes() + records.values.total_bytes() + 2 * rows.len();
        let table_bytes = bytes + INDEX_ROW_BYTES * rows.len();
        // A revocation has no room to copy a row that needs a block of its own.
        let is_long = |record: Record<'_>| record.max_stored_bytes() > block_bytes / 2;
        if state.routing.get().is_some()
            || state.gathered_bytes.fetch_add(table_bytes, Relaxed) + table_bytes
                > join.most_single_bytes()
            || rows.iter().map(record_at).any(is_long)
        {
            return Ok(false);
        }
        let room = context.reserve_or_spill_in(tracker, || 2 * (bytes + block_bytes)).await?;
        if room.is_none() || state.routing.get().is_some() {
            return Ok(false);
        }
        let _entered = tracker.enter();
        let (blocks, layout) = (&mut *self.gathered.lock(), records.layout());
        for record in rows.iter().map(record_at) {
            while !blocks.last_mut().is_some_and(|block| block.push_record(record)) {
                add_block(blocks, layout, block_bytes)?;
            }
        }
        Ok(true)
    }

    /// Moves the gathered rows to their partitions. The first driver to get here chooses how.
    async fn partition_gathered(&self) -> Outcome<Routing> {
        let Self { join, state, gathered, .. } = self;
        let routing = *state.routing.get_or_init(|| match join.build.has_integer_keys() {
            true => {
                let blocks = gathered.lock();
                let records = blocks.iter().flat_map(Block::records);
                Routing::for_sample(records.map(|record| read_integer(record.key)))
            }
            false => Routing::ByKey,
        });
        // One block at a time, so that the rest stay revocable.
        let next_block = || gathered.lock().pop();
        while let Some(block) = next_block() {
            routing.scatter(join, &block, &self.partitioner).await?;
        }
        Ok(routing)
    }
}

/// Blocks start small, so that a small input stays small.
#[cold]
fn add_block(blocks: &mut Vec<Block>, layout: RowLayout, most_bytes: usize) -> Outcome {
    let bytes = blocks.last().map_or(FIRST_BLOCK_BYTES, |last| 4 * last.capacity());
    blocks.pop_if(|last| last.is_empty());
    blocks.push(Block::try_with_capacity(bytes.min(most_bytes))?.with_layout(layout));
    Ok(())
}

impl Spillable for Sink {
    fn revocable_bytes(&self) -> usize {
        let gathered_bytes = match self.context.spill_enabled() {
            true => self.gathered.lock().iter().map(Block::capacity).sum(),
            false => 0,
        };
        self.partitioner.revocable_bytes() + gathered_bytes
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let (partitioned_bytes, all_bytes) =
            (self.partitioner.revocable_bytes(), self.revocable_bytes());
        if bytes > partitioned_bytes && all_bytes > partitioned_bytes {
            // The gathered rows reach the disk through the partitions.
            if bytes >= all_bytes {
                self.partitioner.spill(context, usize::MAX).await?;
                context.drain(0).await?;
            }
            self.partition_gathered().await?;
        }
        self.partitioner.spill(context, bytes).await
    }
}
