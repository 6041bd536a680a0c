//! Merges sorted runs into one sorted sequence of blocks.

use std::cmp::Reverse;
use std::future::poll_fn;
use std::task::{Context, Poll};

use memweir_arena::prefetch;
use memweir_tracker::{Lock, MemTracker, MemoryError, Reservation};

use super::forecast::Forecast;
use super::loser_tree::LoserTree;
use super::prefix::{LAST_PREFIX, Prefix, prefix_of};
use crate::driver::{OperatorContext, Phase, Spillable};
use crate::error::Error;
use crate::partition::{Partition, PartitionReader, SpillLayout, spill_each};
use crate::storage::Block;

/// How many runs the workspace alone can merge.
const LEAST_FAN_IN: usize = 4;

/// With one buffer for each run, there is a spare one to read ahead in for every so many runs.
const RUNS_PER_SPARE: usize = 16;
/// What a run takes besides its blocks while it is merged: its cursor and its reads.
const CURSOR_BYTES: usize = 2 << 10;

/// A k-way merge of the runs of one or more [`Sorter`](super::Sorter)s.
///
/// It takes as many runs at once as it gets buffers for. If those are too few, it first merges the
/// smallest runs into longer ones. Runs in memory stay revocable throughout. The operator's
/// workspace must be at least [`workspace_bytes`](Self::workspace_bytes).
#[derive(Debug)]
pub struct Merger {
    context: OperatorContext,
    layout: SpillLayout,
    buffers: MemTracker,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    waiting: Vec<Partition>,
    pass: Option<Pass>,
}

/// One merge of some runs.
#[derive(Debug)]
struct Pass {
    cursors: Vec<Cursor>,
    /// The start of each cursor's key, side by side because they are compared so often.
    prefixes: Vec<Prefix>,
    /// Cursors whose blocks have run out, and which must be refilled before the next comparison.
    empty: Vec<usize>,
    tree: Option<LoserTree>,
    forecast: Forecast,
    _buffers: Option<Reservation>,
}

#[derive(Debug)]
struct Cursor {
    reader: PartitionReader,
    /// `None` once the run has ended.
    block: Option<Block>,
    offset: usize,
}

impl Merger {
    /// `layout` gives the size of the blocks that it makes.
    pub fn new(context: &OperatorContext, layout: SpillLayout) -> Self {
        let buffers = context.side_tracker("merge buffers");
        Self { context: context.clone(), layout, buffers, state: Lock::default() }
    }

    /// What it needs to merge a few runs into another.
    pub fn workspace_bytes(layout: SpillLayout) -> usize {
        layout.workspace_bytes() + LEAST_FAN_IN * layout.block_bytes()
    }

    /// Adds runs. Call it before the first [`next_block`](Self::next_block).
    pub fn add(&self, runs: impl IntoIterator<Item = Partition>) {
        self.state.lock().waiting.extend(runs.into_iter().filter(|run| !run.is_empty()));
    }

    /// The next records in key order, or `None` at the end. Dropping the future loses records.
    pub async fn next_block(&self) -> Result<Option<Block>, Error> {
        while !self.state.lock().waiting.is_empty() {
            let depth = self.begin_pass().await?;
            if self.state.lock().waiting.is_empty() {
                break;
            }
            self.context.note_depth(depth);
            let mut run = Partition::at_depth(depth);
            while let Some((block, rows)) = self.merge_block().await? {
                run.push(block, rows);
                run.spill(&self.context)?;
                self.context.drain(self.layout.in_flight_bytes()).await?;
            }
            self.state.lock().waiting.push(run);
        }
        Ok(self.merge_block().await?.map(|(block, _)| block))
    }

    /// Starts on all waiting runs, or else on the smallest. Returns the depth of the result.
    async fn begin_pass(&self) -> Result<u32, Error> {
        let block_bytes = |run: &Partition| Block::footprint(run.largest_block_bytes());
        let sizes: Vec<usize> = {
            let waiting = &mut self.state.lock().waiting;
            waiting.sort_by_key(|run| Reverse(run.rows()));
            waiting.iter().rev().map(block_bytes).collect()
        };
        let (fan_in, blocks, room) = self.reserve_buffers(&sizes).await?;
        let uses_workspace = room.is_none() && self.context.may_spill_early();
        let tracker = if uses_workspace { self.context.workspace() } else { &self.buffers };

        let state = &mut *self.state.lock();
        // Merging more than it takes to make the next pass the last would only copy for nothing.
        let count =
            if fan_in >= sizes.len() { sizes.len() } else { fan_in.min(sizes.len() - fan_in + 1) };
        let runs = state.waiting.split_off(sizes.len() - count);
        let depth = runs.iter().map(Partition::depth).max().unwrap_or(0) + 1;
        let _entered = tracker.enter();
        let cursors = runs.into_iter().map(|run| {
            // A cursor drops its block before it asks for the next, which spares one buffer.
            let buffer_bytes = (blocks + 1) * block_bytes(&run);
            let reader = run.into_reader(&self.context, buffer_bytes).charged_to(tracker);
            Cursor { reader, block: None, offset: 0 }
        });
        let spare_buffers = if room.is_some() { spare_buffers(count, blocks) } else { 0 };
        state.pass = Some(Pass {
            cursors: cursors.collect(),
            prefixes: vec![LAST_PREFIX; count],
            empty: (0..count).collect(),
            tree: None,
            forecast: Forecast::new(count, spare_buffers),
            _buffers: room,
        });
        Ok(depth)
    }

    /// Reserves for a pass over runs with blocks of `sizes`, smallest run first. Returns how many
    /// runs it can merge, the buffers for each, and their reservation.
    async fn reserve_buffers(
        &self,
        sizes: &[usize],
    ) -> Result<(usize, usize, Option<Reservation>), Error> {
        let Self { context, buffers, layout, .. } = self;
        if !context.may_spill_early() {
            return Ok((sizes.len(), 1, None));
        }
        let is_huge = |bytes: &&usize| **bytes > layout.block_bytes();
        // Nothing revokes the buffers, so they leave room for the copies of a huge record.
        let margin_bytes = sizes.iter().filter(is_huge).max().map_or(0, |bytes| 4 * bytes);
        // Reading ahead in each run is given up before an extra pass is made.
        let fewer = std::iter::successors(Some(sizes.len()), |runs| Some(runs / 4 * 3));
        let fewer = fewer.take_while(|&runs| runs > LEAST_FAN_IN).map(|runs| (runs, 1));
        for (runs, blocks) in [(sizes.len(), 3), (sizes.len(), 2)].into_iter().chain(fewer) {
            let ahead_bytes =
                spare_buffers(runs, blocks) * sizes[..runs].iter().max().unwrap_or(&0);
            let bytes =
                blocks * sizes[..runs].iter().sum::<usize>() + ahead_bytes + runs * CURSOR_BYTES;
            if let Some(_margin) = context.reserve_or_spill_in(buffers, || margin_bytes).await?
                && let Some(room) = context.reserve_or_spill_in(buffers, || bytes).await?
            {
                return Ok((runs, blocks, Some(room)));
            }
        }
        if !sizes.iter().take(LEAST_FAN_IN).any(|bytes| is_huge(&bytes)) {
            return Ok((LEAST_FAN_IN, 1, None));
        }
        // Runs of huge records need more than the workspace, so merge the fewest possible.
        let bytes = sizes.iter().take(2).sum();
        Ok((2, 1, Some(context.reserve_in(buffers, || bytes).await?)))
    }

    /// Fills one block from the current pass, and ends the pass when it has no more.
    async fn merge_block(&self) -> Result<Option<(Block, u64)>, Error> {
        let Some(record_bytes) = self.refill().await? else {
            self.state.lock().pass = None;
            return Ok(None);
        };
        let bytes = self.layout.block_bytes().max(Block::footprint(record_bytes));
        let room = self.context.reserve_in(self.context.workspace(), || bytes).await?;
        let mut block = self.context.workspace().in_scope(|| Block::try_with_capacity(bytes))?;
        drop(room);
        let mut rows = 0;
        loop {
            let fill =
                || self.state.lock().pass.as_mut().map_or((0, true), |pass| pass.fill(&mut block));
            let (added, is_full) = self.context.timed(Phase::Sort, fill);
            rows += added;
            if is_full || self.refill().await?.is_none() {
                return Ok(Some((block, rows)));
            }
        }
    }

    /// Reads on in the runs that need it. Returns the size of the next record, if there is one.
    async fn refill(&self) -> Result<Option<usize>, Error> {
        let mut room = None;
        loop {
            let poll = |cx: &mut Context<'_>| {
                let pass = &mut self.state.lock().pass;
                pass.as_mut().map_or(Poll::Ready(Ok(None)), |pass| pass.poll_refill(cx))
            };
            let (refused, error) = match poll_fn(poll).await {
                Ok(record_bytes) => return Ok(record_bytes),
                Err(failure) => failure,
            };
            // Runs in memory can have used up the workspace, until they are revoked.
            let had_room = room.take().is_some_and(|(cursor, _)| cursor == refused);
            if had_room || !matches!(error, Error::Memory(MemoryError::LimitExceeded(_))) {
                return Err(error);
            }
            let wait = {
                let pass = &self.state.lock().pass;
                pass.as_ref().ok_or(error)?.cursors[refused].reader.wait_for_room()
            };
            room = Some((refused, wait.await?));
        }
    }
}

fn spare_buffers(runs: usize, buffers_each: usize) -> usize {
    if buffers_each == 1 { runs / RUNS_PER_SPARE } else { 0 }
}

impl Cursor {
    #[inline]
    fn key(&self) -> Option<&[u8]> {
        Some(self.block.as_ref()?.record_at(self.offset).key)
    }

    #[inline]
    fn prefix(&self) -> Prefix {
        self.key().map_or(LAST_PREFIX, prefix_of)
    }
}

#[inline(always)]
fn precedes(cursors: &[Cursor], prefixes: &[Prefix], left: usize, right: usize) -> bool {
    let ((left_high, left_low), (right_high, right_low)) = (prefixes[left], prefixes[right]);
    if (left_high == right_high) & (left_low == right_low) {
        return key_precedes(&cursors[left], &cursors[right]);
    }
    (left_high < right_high) | ((left_high == right_high) & (left_low < right_low))
}

#[inline(never)]
fn key_precedes(left: &Cursor, right: &Cursor) -> bool {
    left.key().is_some_and(|left| right.key().is_none_or(|right| left < right))
}

impl Pass {
    /// An error comes with its cursor. The cursors after that one are left for the next call.
    fn poll_refill(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<usize>, (usize, Error)>> {
        let Self { cursors, prefixes, empty, tree, forecast, .. } = self;
        let had_empty = !empty.is_empty();
        // All are polled before any is waited for, so that the first reads overlap.
        let mut failure = Ok(());
        empty.retain(|&index| {
            if failure.is_err() {
                return true;
            }
            match forecast.poll_next(index, &mut cursors[index].reader, cx) {
                Poll::Ready(Ok(block)) => {
                    (cursors[index].block, cursors[index].offset) = (block, 0);
                    prefixes[index] = cursors[index].prefix();
                    return false;
                }
                Poll::Ready(Err(error)) => failure = Err((index, error)),
                Poll::Pending => {}
            }
            true
        });
        failure?;
        if !empty.is_empty() {
            return Poll::Pending;
        }
        forecast.read_ahead(|run| cursors[run].reader.poll_next(cx));

        let precedes = |left, right| precedes(cursors, prefixes, left, right);
        if let Some(tree) = tree.as_mut().filter(|_| had_empty) {
            tree.replay(precedes);
        }
        let winner = tree.get_or_insert_with(|| LoserTree::new(cursors.len(), precedes)).winner();
        let Cursor { block, offset, .. } = &cursors[winner];
        Poll::Ready(Ok(block.as_ref().map(|block| block.record_at(*offset).max_stored_bytes())))
    }

    /// Copies records until `output` is full or a cursor needs a block. Returns how many, and
    /// whether `output` takes no more.
    fn fill(&mut self, output: &mut Block) -> (u64, bool) {
        let Self { cursors, prefixes, empty, tree: Some(tree), .. } = self else {
            return (0, true);
        };
        let mut rows = 0;
        loop {
            let winner = tree.winner();
            let cursor = &mut cursors[winner];
            let Some(block) = &cursor.block else { return (rows, true) };
            let mut records = block.records_from(cursor.offset);
            if !records.next().is_some_and(|record| output.push_record(record)) {
                return (rows, true);
            }
            (rows, cursor.offset) = (rows + 1, records.offset());
            if cursor.offset == block.len() {
                cursor.block = None;
                empty.push(winner);
                return (rows, false);
            }
            // There are more runs than the processor's own prefetcher can follow.
            for ahead in [128, 192] {
                prefetch(block.as_ptr().wrapping_add(cursor.offset + ahead));
            }
            prefixes[winner] = cursor.prefix();
            tree.replay(|left, right| precedes(cursors, prefixes, left, right));
        }
    }
}

impl Spillable for Merger {
    fn revocable_bytes(&self) -> usize {
        if !self.context.spill_enabled() {
            return 0;
        }
        let State { waiting, pass } = &*self.state.lock();
        let cursors = pass.iter().flat_map(|pass| &pass.cursors);
        let merging_bytes: usize = cursors.map(|cursor| cursor.reader.resident_bytes()).sum();
        merging_bytes + waiting.iter().map(Partition::resident_bytes).sum::<usize>()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        if !context.spill_enabled() {
            return Ok(());
        }
        let State { waiting, pass } = &mut *self.state.lock();
        let mut freed_bytes = spill_each(waiting, context, bytes)?;
        for cursor in pass.iter_mut().flat_map(|pass| &mut pass.cursors) {
            freed_bytes += if freed_bytes < bytes { cursor.reader.spill(context)? } else { 0 };
        }
        Ok(())
    }
}
