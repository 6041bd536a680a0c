//! Merges sorted runs into one sorted sequence of blocks.

use std::cmp::Reverse;
use std::future::poll_fn;
use std::task::{Context, Poll};

use memweir_tracker::{Lock, MemTracker, MemoryError, Reservation};

use super::key_range::KeyRange;
use super::output::Output;
use super::pass::Pass;
use super::run_reader::{ReadAhead, RunReader};
use crate::driver::{OperatorContext, Phase, Spillable};
use crate::error::Error;
use crate::partition::{Partition, SpillLayout, spill_each};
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
///
/// [`next_block`](Self::next_block) merges on the caller's thread. To merge on many, take
/// [`next_range`](Self::next_range) and have each range sorted by any of them.
#[derive(Debug)]
pub struct Merger {
    context: OperatorContext,
    layout: SpillLayout,
    buffers: MemTracker,
    shares_reads: bool,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    waiting: Vec<Partition>,
    pass: Option<Pass>,
    /// Each run of the pass has a buffer for a block that another thread fetched.
    has_shared_buffers: bool,
}

impl Merger {
    /// `layout` gives the size of the blocks that it makes.
    pub fn new(context: &OperatorContext, layout: SpillLayout) -> Self {
        let buffers = context.side_tracker("merge buffers");
        Self {
            context: context.clone(),
            layout,
            buffers,
            shares_reads: false,
            state: Lock::default(),
        }
    }

    /// Keeps a buffer of each run for [`read_ahead`](Self::read_ahead), if memory allows.
    #[must_use]
    pub fn with_shared_reads(self) -> Self {
        Self { shares_reads: true, ..self }
    }

    /// What it needs to merge a few runs into another.
    pub fn workspace_bytes(layout: SpillLayout) -> usize {
        layout.workspace_bytes() + LEAST_FAN_IN * layout.block_bytes()
    }

    /// Adds runs, all of one [`RowLayout`](crate::RowLayout). Call it before any record is taken.
    pub fn add(&self, runs: impl IntoIterator<Item = Partition>) {
        self.state.lock().waiting.extend(runs.into_iter().filter(|run| !run.is_empty()));
    }

    /// The next records in key order, or `None` at the end. Dropping the future loses records.
    pub async fn next_block(&self) -> Result<Option<Block>, Error> {
        self.prepare().await?;
        Ok(self.merge_block().await?.map(|(block, _)| block))
    }

    /// Copies the next records into `block`, over its contents and in no particular order. It
    /// compares only a few of them, so it is far cheaper than [`next_block`](Self::next_block) if
    /// `block` has a few KiB for each run. Dropping the future loses records.
    ///
    /// The range is empty at the end, and if the next record is too large for `block`. Call
    /// `next_block` then. The two can take turns freely.
    pub async fn next_range(&self, block: Block) -> Result<KeyRange, Error> {
        let runs = self.prepare().await?;
        let mut output = Output::unsorted(block, runs);
        self.set_chunk_bytes(output.chunk_bytes);
        self.fill(&mut output).await?;
        Ok(output.into_range())
    }

    /// The reads that have come due since the last call, for another thread to do. There are none
    /// without [`with_shared_reads`](Self::with_shared_reads).
    pub fn read_ahead(&self) -> ReadAhead {
        let mut reads = ReadAhead::default();
        if let State { pass: Some(pass), has_shared_buffers: true, .. } = &mut *self.state.lock() {
            pass.readers().for_each(|reader| reads.add(reader));
        }
        reads
    }

    /// Merges runs until one pass is left, reserves its buffers, and returns how many runs it has.
    /// Taking records does this too. Call it to size their blocks, or before reserving for them.
    pub async fn prepare(&self) -> Result<usize, Error> {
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
        Ok(self.state.lock().pass.as_ref().map_or(0, Pass::runs))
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
        state.has_shared_buffers = self.shares_reads && blocks > 2 && count == sizes.len();
        let own_blocks = blocks - usize::from(state.has_shared_buffers);
        let _entered = tracker.enter();
        let readers = runs.into_iter().map(|run| {
            // A cursor drops its block before it asks for the next, which spares one buffer.
            let buffer_bytes = (own_blocks + 1) * block_bytes(&run);
            RunReader::new(run.into_reader(&self.context, buffer_bytes).charged_to(tracker))
        });
        let spare_buffers = if room.is_some() { spare_buffers(count, blocks) } else { 0 };
        state.pass = Some(Pass::new(readers, spare_buffers, room));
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
        self.set_chunk_bytes(0);
        let Some(record_bytes) = self.refill().await? else {
            self.state.lock().pass = None;
            return Ok(None);
        };
        let bytes = self.layout.block_bytes().max(Block::footprint(record_bytes));
        let room = self.context.reserve_in(self.context.workspace(), || bytes).await?;
        let block = self.context.workspace().in_scope(|| Block::try_with_capacity(bytes))?;
        drop(room);
        let mut output = Output::sorted(block);
        self.fill(&mut output).await?;
        Ok(Some(output.into_block()))
    }

    fn set_chunk_bytes(&self, chunk_bytes: usize) {
        self.state.lock().pass.iter_mut().for_each(|pass| pass.set_chunk_bytes(chunk_bytes));
    }

    async fn fill(&self, output: &mut Output) -> Result<(), Error> {
        while self.refill().await?.is_some() {
            let fill = || self.state.lock().pass.as_mut().is_none_or(|pass| pass.fill(output));
            if self.context.timed(Phase::Sort, fill) {
                break;
            }
        }
        Ok(())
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
                pass.as_ref().ok_or(error)?.reader(refused).wait_for_room()
            };
            room = Some((refused, wait.await?));
        }
    }
}

fn spare_buffers(runs: usize, buffers_each: usize) -> usize {
    if buffers_each == 1 { runs / RUNS_PER_SPARE } else { 0 }
}

impl Spillable for Merger {
    fn revocable_bytes(&self) -> usize {
        if !self.context.spill_enabled() {
            return 0;
        }
        let State { waiting, pass, .. } = &*self.state.lock();
        let merging_bytes = pass.as_ref().map_or(0, Pass::resident_bytes);
        merging_bytes + waiting.iter().map(Partition::resident_bytes).sum::<usize>()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        if !context.spill_enabled() {
            return Ok(());
        }
        let State { waiting, pass, .. } = &mut *self.state.lock();
        let mut freed_bytes = spill_each(waiting, context, bytes)?;
        for reader in pass.iter_mut().flat_map(Pass::readers) {
            freed_bytes += if freed_bytes < bytes { reader.spill(context)? } else { 0 };
        }
        Ok(())
    }
}
