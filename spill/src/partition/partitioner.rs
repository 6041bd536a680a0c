//! Scatters records to partitions by hash.

use parking_lot::Mutex;

use super::{Partition, Partitioning, SpillLayout};
use crate::driver::{OperatorContext, Spillable};
use crate::error::Error;
use crate::profile::Phase;
use crate::record::Record;
use crate::storage::Block;

/// A partition in memory starts with a block this small, so that a small input stays small.
const FIRST_BLOCK_BYTES: usize = 8 << 10;

/// Copies records into one open block for each partition.
///
/// Full blocks stay in memory until their partition is spilled. From then on each is written as it
/// fills. Partitions are spilled from the last to the first, so that the instances of a parallel
/// operator keep the same ones in memory.
///
/// Its blocks are charged to the operator's workspace, which must be at least
/// [`SpillLayout::workspace_bytes`].
#[derive(Debug)]
pub struct Partitioner {
    context: OperatorContext,
    layout: SpillLayout,
    partitioning: Partitioning,
    depth: u32,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    open: Vec<OpenBlock>,
    partitions: Vec<Partition>,
    /// Partitions from this one on are spilled.
    first_spilled: usize,
    resident_bytes: usize,
}

#[derive(Debug, Default)]
struct OpenBlock {
    block: Block,
    rows: u64,
}

impl Partitioner {
    /// A partitioner for an operator's input, which starts with everything in memory.
    pub fn new(context: &OperatorContext, layout: SpillLayout) -> Self {
        Self::create(context, layout, 0, layout.partitions())
    }

    /// A partitioner that keeps no full block in memory.
    ///
    /// To split a partition again, give its [`depth`](Partition::depth) plus one.
    pub fn spilling(context: &OperatorContext, layout: SpillLayout, depth: u32) -> Self {
        context.note_depth(depth);
        Self::create(context, layout, depth, 0)
    }

    fn create(
        context: &OperatorContext,
        layout: SpillLayout,
        depth: u32,
        first_spilled: usize,
    ) -> Self {
        let state =
            State { open: Vec::new(), partitions: Vec::new(), first_spilled, resident_bytes: 0 };
        let partitioning = layout.partitioning(depth);
        Self { context: context.clone(), layout, partitioning, depth, state: Mutex::new(state) }
    }

    /// Its partition function.
    pub fn partitioning(&self) -> Partitioning {
        self.partitioning
    }

    /// Adds `record_at(row)` for each of `hashes`, reserving as it goes. It waits while too much
    /// is on its way to disk.
    pub async fn push<'r>(
        &self,
        hashes: &[u64],
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Result<(), Error> {
        let mut row = 0;
        while row < hashes.len() {
            let step_bytes =
                self.layout.step_bytes().max(Block::footprint(record_at(row).max_stored_bytes()));
            let room = self.context.reserve_workspace(step_bytes).await?;
            row = self
                .context
                .timed(Phase::Partition, || self.scatter(hashes, &record_at, row, step_bytes))?;
            drop(room);
            self.context.drain(self.layout.in_flight_bytes()).await?;
        }
        Ok(())
    }

    /// Copies records from `row` on until new blocks would take more than `step_bytes`, and
    /// returns the first row that it left.
    fn scatter<'r>(
        &self,
        hashes: &[u64],
        record_at: &impl Fn(usize) -> Record<'r>,
        first_row: usize,
        mut step_bytes: usize,
    ) -> Result<usize, Error> {
        let _entered = self.context.workspace().enter();
        let state = &mut *self.state.lock();
        self.prepare(state);
        let partitioning = self.partitioning;
        for (row, &hash) in hashes.iter().enumerate().skip(first_row) {
            let (index, record) = (partitioning.of(hash), record_at(row));
            let open = &mut state.open[index];
            if open.block.push_record(record) {
                open.rows += 1;
            } else if !self.push_to_new_block(state, index, record, &mut step_bytes)? {
                return Ok(row);
            }
        }
        Ok(hashes.len())
    }

    fn prepare(&self, state: &mut State) {
        state.open.resize_with(self.layout.partitions(), OpenBlock::default);
        state.partitions.resize_with(self.layout.partitions(), || Partition::at_depth(self.depth));
    }

    #[cold]
    fn push_to_new_block(
        &self,
        state: &mut State,
        index: usize,
        record: Record<'_>,
        step_bytes: &mut usize,
    ) -> Result<bool, Error> {
        let full_bytes = self.layout.block_bytes();
        let usual_bytes = match index < state.first_spilled {
            true => (state.open[index].block.capacity() * 4).max(FIRST_BLOCK_BYTES).min(full_bytes),
            false => full_bytes,
        };
        let bytes = usual_bytes.max(Block::footprint(record.max_stored_bytes()));
        let Some(left_bytes) = step_bytes.checked_sub(bytes) else { return Ok(false) };
        *step_bytes = left_bytes;
        let mut block = Block::try_with_capacity(bytes)?;
        let rows = u64::from(block.push_record(record));
        let mut closed = OpenBlock { block, rows };
        // An oversized block is closed at once, so open blocks never outgrow the workspace.
        if bytes <= full_bytes {
            std::mem::swap(&mut state.open[index], &mut closed);
        }
        self.close(state, index, closed)?;
        Ok(true)
    }

    fn close(&self, state: &mut State, index: usize, open: OpenBlock) -> Result<(), Error> {
        let partition = &mut state.partitions[index];
        state.resident_bytes += open.block.capacity();
        partition.push(open.block, open.rows);
        if index >= state.first_spilled {
            state.resident_bytes -= partition.spill(&self.context)?;
        }
        Ok(())
    }

    /// Closes the open blocks, and returns every partition by its number. The partitioner is empty
    /// afterwards. The last blocks of spilled partitions may still be on their way to disk.
    pub fn finish(&self) -> Result<Vec<Partition>, Error> {
        let state = &mut *self.state.lock();
        self.prepare(state);
        for (index, open) in std::mem::take(&mut state.open).into_iter().enumerate() {
            self.close(state, index, open)?;
        }
        state.resident_bytes = 0;
        Ok(std::mem::take(&mut state.partitions))
    }
}

impl Spillable for Partitioner {
    fn revocable_bytes(&self) -> usize {
        self.state.lock().resident_bytes
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let mut freed_bytes = 0;
        while state.first_spilled > 0
            && freed_bytes < bytes
            && (state.resident_bytes > 0 || bytes == usize::MAX)
        {
            state.first_spilled -= 1;
            if let Some(partition) = state.partitions.get_mut(state.first_spilled) {
                let spilled_bytes = partition.spill(context)?;
                state.resident_bytes -= spilled_bytes;
                freed_bytes += spilled_bytes;
            }
        }
        Ok(())
    }
}
