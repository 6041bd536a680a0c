//! Turns records into sorted runs.

use memweir_tracker::Reservation;
use parking_lot::Mutex;

use super::buffer::SortBuffer;
use crate::driver::{OperatorContext, Spillable};
use crate::error::Error;
use crate::partition::{Partition, SpillLayout, spill_each};
use crate::profile::Phase;
use crate::record::Record;
use crate::storage::Block;

/// Rows taken between two reservations, which bounds what each one is for.
const STEP_ROWS: usize = 4096;

/// Gathers records while memory lasts, and sorts them into runs for a [`Merger`](super::Merger).
///
/// A run stays in memory if there is room for it. Runs are written through the operator's
/// workspace, which must be at least [`SpillLayout::workspace_bytes`]. Its minimum must be at least
/// [`minimum_bytes`](Self::minimum_bytes).
#[derive(Debug)]
pub struct Sorter {
    context: OperatorContext,
    layout: SpillLayout,
    run_bytes: usize,
    state: Mutex<State>,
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
        Self { context: context.clone(), layout, run_bytes, state: Mutex::default() }
    }

    /// What it needs to make runs of a few blocks.
    pub fn minimum_bytes(layout: SpillLayout) -> usize {
        4 * layout.block_bytes() + 2 * STEP_ROWS * size_of::<u128>()
    }

    /// Adds `record_at(row)` for each of `rows` rows, reserving as it goes.
    pub async fn push<'r>(
        &self,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Result<(), Error> {
        let mut row = 0;
        while row < rows {
            let step = row..rows.min(row + STEP_ROWS);
            let block_bytes =
                self.layout.block_bytes().max(Block::footprint(record_at(row).max_stored_bytes()));
            let room = self.make_room(block_bytes, step.len()).await?;
            let is_full = {
                let buffer = &mut self.state.lock().buffer;
                row = self
                    .context
                    .timed(Phase::Partition, || buffer.fill(step, &record_at, block_bytes))?;
                buffer.block_bytes() >= self.run_bytes || !buffer.is_addressable()
            };
            drop(room);
            if is_full {
                self.end_run().await?;
            }
        }
        Ok(())
    }

    async fn make_room(&self, block_bytes: usize, rows: usize) -> Result<Reservation, Error> {
        let estimate = || self.state.lock().buffer.bytes_to_add(block_bytes, rows);
        if let Some(room) = self.context.reserve_or_spill(estimate).await? {
            return Ok(room);
        }
        self.write_run(false).await?;
        self.context.reserve(estimate).await
    }

    /// Sorts what it has gathered into a run, in memory if there is room for the copy.
    async fn end_run(&self) -> Result<(), Error> {
        if self.state.lock().buffer.is_empty() {
            return Ok(());
        }
        // Reordered records pack differently, so the copy can take a block more for every few.
        let estimate =
            || self.state.lock().buffer.block_bytes() / 8 * 9 + self.layout.block_bytes();
        let room = self.context.reserve_or_spill_in(self.context.workspace(), estimate).await?;
        self.write_run(room.is_some()).await
    }

    async fn write_run(&self, keep_in_memory: bool) -> Result<(), Error> {
        let mut buffer = std::mem::take(&mut self.state.lock().buffer);
        if buffer.is_empty() {
            return Ok(());
        }
        self.context.timed(Phase::Sort, || buffer.sort())?;
        let (mut run, mut rank) = (Partition::default(), 0);
        while rank < buffer.rows() {
            let bytes = self
                .layout
                .block_bytes()
                .max(Block::footprint(buffer.sorted(rank).max_stored_bytes()));
            let _room =
                if keep_in_memory { None } else { self.context.reserve_workspace(bytes).await? };
            let mut block =
                self.context.workspace().in_scope(|| Block::try_with_capacity(bytes))?;
            let copy = || {
                (rank..buffer.rows())
                    .take_while(|&rank| block.push_record(buffer.sorted(rank)))
                    .count()
            };
            let rows = self.context.timed(Phase::Sort, copy);
            rank += rows;
            run.push(block, rows as u64);
            if !keep_in_memory {
                run.spill(&self.context)?;
                self.context.drain(self.layout.in_flight_bytes()).await?;
            }
        }
        let mut state = self.state.lock();
        state.resident_run_bytes += run.resident_bytes();
        state.runs.push(run);
        Ok(())
    }

    /// Ends the last run, and returns them all. The sorter is empty afterwards.
    pub async fn finish(&self) -> Result<Vec<Partition>, Error> {
        self.end_run().await?;
        Ok(std::mem::take(&mut *self.state.lock()).runs)
    }

    /// Ends the last run, and keeps the runs revocable until [`finish`](Self::finish).
    pub async fn flush(&self) -> Result<(), Error> {
        self.end_run().await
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
        let state = self.state.lock();
        state.resident_run_bytes
            + state.buffer.allocated_bytes().saturating_sub(Self::minimum_bytes(self.layout))
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        if self.spill_runs(bytes)? >= bytes {
            return Ok(());
        }
        // The runs were charged to the workspace, which is whole again once they are written.
        context.drain(0).await?;
        self.write_run(false).await
    }
}
