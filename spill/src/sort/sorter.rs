//! Turns records into sorted runs.

use memweir_tracker::{Lock, Reservation};

use super::buffer::SortBuffer;
use super::entries::ENTRY_BYTES;
use crate::driver::{OperatorContext, Phase, Spillable};
use crate::error::Error;
use crate::partition::{Partition, SpillLayout, spill_each};
use crate::record::Record;
use crate::row_layout::RowLayout;
use crate::storage::Block;

/// The most rows that one reservation covers.
const STEP_ROWS: usize = 4096;

/// Gathers records while memory lasts, and sorts them into runs for a [`Merger`](super::Merger).
///
/// A run stays in memory if there is room for it. Runs are written through the operator's
/// workspace, which must be at least [`SpillLayout::workspace_bytes`]. Its minimum must be at least
/// [`minimum_bytes`](Self::minimum_bytes).
///
/// ```
/// # use memweir_spill::*;
/// # use memweir_tracker::{MemoryManager, TaskKind};
/// # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
/// # let context = OperatorContext::new(&task.stage("example"));
/// # futures::executor::block_on(async {
/// let layout = SpillLayout::new(64 << 10, 1);
/// let sorter = Sorter::new(&context, layout, 1 << 20);
/// let keys = [b"yam", b"fig", b"pea"];
/// sorter.push(keys.len(), |row| Record { key: keys[row], value: b"" }).await?;
///
/// let merger = Merger::new(&context, layout);
/// merger.add(sorter.finish().await?);
/// let block = merger.next_block().await?.unwrap();
/// assert!(block.records().map(|record| record.key).eq([b"fig", b"pea", b"yam"]));
/// # Ok::<(), Error>(()) })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Sorter {
    context: OperatorContext,
    layout: SpillLayout,
    row_layout: RowLayout,
    run_bytes: usize,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    buffer: SortBuffer,
    runs: Vec<Partition>,
    resident_run_bytes: usize,
}

impl Sorter {
    /// `layout` gives the size of blocks. A run ends at `run_bytes`, or earlier if memory is short.
    pub fn new(context: &OperatorContext, layout: SpillLayout, run_bytes: usize) -> Self {
        let (context, row_layout) = (context.clone(), RowLayout::VARIABLE);
        Self { context, layout, row_layout, run_bytes, state: Lock::default() }
    }

    /// Stores keys or values of fixed width with no lengths. Set it before the first push, and give
    /// the same to all sorters whose runs are merged together. A record of another width is an error.
    #[must_use]
    pub fn with_row_layout(self, row_layout: RowLayout) -> Self {
        Self { row_layout, ..self }
    }

    /// What it needs to make runs of a few blocks.
    pub fn minimum_bytes(layout: SpillLayout) -> usize {
        4 * layout.block_bytes() + 2 * STEP_ROWS * ENTRY_BYTES
    }

    /// Adds `record_at(row)` for each of `rows` rows, reserving as it goes. It may wait for memory,
    /// so a revocation must not call it.
    pub async fn push<'r>(
        &self,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Result<(), Error> {
        let mut row = 0;
        while row < rows {
            let step = row..rows.min(row + STEP_ROWS);
            let usual_bytes = self.layout.block_bytes();
            let block_bytes = usual_bytes.max(Block::footprint(record_at(row).max_stored_bytes()));
            let room = self.make_room(block_bytes, step.len()).await?;
            let is_full = {
                let buffer = &mut self.state.lock().buffer;
                row = self.context.timed(Phase::Partition, || {
                    buffer.fill(step, &record_at, block_bytes, usual_bytes, self.row_layout)
                })?;
                // The entries of very narrow rows take far more than their blocks.
                buffer.block_bytes().max(4 * buffer.rows()) >= self.run_bytes
                    || !buffer.is_addressable()
            };
            drop(room);
            // Once runs go to disk, keeping one in memory would only make another driver write its own.
            if is_full && self.has_written_a_run() {
                self.write_and_go_on().await?;
            } else if is_full {
                self.flush().await?;
            }
        }
        Ok(())
    }

    async fn make_room(&self, block_bytes: usize, rows: usize) -> Result<Reservation, Error> {
        let estimate = || self.state.lock().buffer.bytes_to_add(block_bytes, rows);
        // Waiting for another driver's run to be sorted would leave this one's core idle.
        if self.has_a_run_to_write() {
            if let Some(room) = self.context.tracker().try_reserve_optional(estimate())? {
                return Ok(room);
            }
            self.write_and_go_on().await?;
        }
        if let Some(room) = self.context.reserve_or_spill(estimate).await? {
            return Ok(room);
        }
        self.write_run(None).await?;
        self.context.reserve(estimate).await
    }

    /// Writes the buffer as a run, and keeps its room for entries.
    async fn write_and_go_on(&self) -> Result<(), Error> {
        let written = self.write_run(None).await?;
        let buffer = &mut self.state.lock().buffer;
        if buffer.is_empty() {
            *buffer = written.emptied();
        }
        Ok(())
    }

    fn has_written_a_run(&self) -> bool {
        self.state.lock().runs.last().is_some_and(Partition::is_spilled)
    }

    /// Whether its buffer is large enough for a run, and is all that it could spill.
    fn has_a_run_to_write(&self) -> bool {
        let State { buffer, resident_run_bytes, .. } = &*self.state.lock();
        let least_bytes = (self.run_bytes / 4).max(Self::minimum_bytes(self.layout));
        self.context.may_spill_early()
            && *resident_run_bytes == 0
            && buffer.block_bytes() >= least_bytes
    }

    /// Sorts what it has gathered into a run, in memory if there is room for the copy. Runs stay
    /// revocable until [`finish`](Self::finish).
    pub async fn flush(&self) -> Result<(), Error> {
        if self.state.lock().buffer.is_empty() {
            return Ok(());
        }
        // Reordered records pack differently, so the copy can take a block more for every few.
        let estimate =
            || self.state.lock().buffer.block_bytes() / 8 * 9 + self.layout.block_bytes();
        let room = self.context.reserve_or_spill_in(self.context.workspace(), estimate).await?;
        self.write_run(room).await.map(drop)
    }

    /// Copies the buffer's records into a run in key order, and returns the buffer. The run stays in
    /// memory if it has `room` and can reserve any further blocks that it needs.
    async fn write_run(&self, mut room: Option<Reservation>) -> Result<SortBuffer, Error> {
        let mut buffer = std::mem::take(&mut self.state.lock().buffer);
        if buffer.is_empty() {
            return Ok(buffer);
        }
        let (workspace, block_bytes) = (self.context.workspace(), self.layout.block_bytes());
        self.context.timed(Phase::Sort, || buffer.sort(block_bytes))?;
        let mut spare_blocks = room.as_ref().map_or(0, |room| room.bytes() / block_bytes);
        let mut keep_in_memory = room.is_some();
        let (mut run, mut rank) = (Partition::default(), 0);
        // This counts only at a wait for I/O, which a run that stays in memory never reaches.
        let _freeing = self.context.freeing(self.revocable_part(&buffer));
        while rank < buffer.rows() {
            // A copy of an oversized record might not fit in the workspace, so its block moves.
            let (block, rows) = if let Some(block) = buffer.take_oversized(rank, block_bytes) {
                (block, 1)
            } else {
                if keep_in_memory && spare_blocks == 0 {
                    drop(room);
                    // Nothing could revoke the buffer during a wait, so it is written instead.
                    room = match self.context.may_spill_early() {
                        true => workspace.try_reserve_optional(block_bytes)?,
                        false => Some(self.context.reserve_in(workspace, || block_bytes).await?),
                    };
                    keep_in_memory = room.is_some();
                }
                spare_blocks = spare_blocks.saturating_sub(1);
                if !keep_in_memory {
                    run.spill(&self.context)?;
                    room = self.context.reserve_workspace(block_bytes).await?;
                }
                let block = workspace.in_scope(|| Block::try_with_capacity(block_bytes))?;
                let mut block = block.with_layout(self.row_layout);
                let rows = self.context.timed(Phase::Sort, || buffer.copy_sorted(rank, &mut block));
                (block, rows)
            };
            rank += rows;
            run.push(block, rows as u64);
            if !keep_in_memory {
                room = None;
                run.spill(&self.context)?;
                self.context.drain(self.layout.in_flight_bytes()).await?;
            }
        }
        let mut state = self.state.lock();
        state.resident_run_bytes += run.resident_bytes();
        state.runs.push(run);
        Ok(buffer)
    }

    /// Ends the last run, and returns them all. The sorter is empty afterwards.
    pub async fn finish(&self) -> Result<Vec<Partition>, Error> {
        self.flush().await?;
        Ok(std::mem::take(&mut *self.state.lock()).runs)
    }

    /// The memory of `buffer` that the operator's minimum does not hold.
    fn revocable_part(&self, buffer: &SortBuffer) -> usize {
        buffer.allocated_bytes().saturating_sub(Self::minimum_bytes(self.layout))
    }

    fn spill_runs(&self, bytes: usize) -> Result<usize, Error> {
        let state = &mut *self.state.lock();
        let in_memory = state.runs.iter_mut().rev().filter(|run| run.resident_bytes() > 0);
        let freed_bytes = spill_each(in_memory, &self.context, bytes)?;
        state.resident_run_bytes -= freed_bytes;
        Ok(freed_bytes)
    }
}

impl Spillable for Sorter {
    fn revocable_bytes(&self) -> usize {
        if !self.context.spill_enabled() {
            return 0;
        }
        let state = self.state.lock();
        state.resident_run_bytes + self.revocable_part(&state.buffer)
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        if !context.spill_enabled() || self.spill_runs(bytes)? >= bytes {
            return Ok(());
        }
        // The runs were charged to the workspace, which is free again once they are written.
        context.drain(0).await?;
        self.write_run(None).await.map(drop)
    }
}
