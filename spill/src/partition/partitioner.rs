//! Scatters records to partitions by hash.

use memweir_arena::KeyHasher;
use memweir_tracker::{Lock, MemoryError};

use super::{Partition, Partitioning, SpillLayout};
use crate::driver::{OperatorContext, Phase, Spillable};
use crate::error::Error;
use crate::record::Record;
use crate::row_layout::RowLayout;
use crate::storage::Block;

/// A partition in memory starts with a block this small, so that a small input stays small.
const FIRST_BLOCK_BYTES: usize = 8 << 10;
/// How many records are hashed at a time.
const HASHED_ROWS: usize = 128;

/// Copies records into one open block for each partition.
///
/// Full blocks stay in memory until their partition is spilled. From then on each is written as it
/// fills. Partitions are spilled from the last to the first, so that the instances of a parallel
/// operator keep the same ones in memory. Each partition keeps its records in the order they came.
///
/// Its blocks are charged to the operator's workspace, which must be at least
/// [`SpillLayout::workspace_bytes`].
///
/// ```
/// # use memweir_spill::*;
/// # use memweir_tracker::{MemoryManager, TaskKind};
/// # let task = MemoryManager::with_budget(8 << 20)?.task(TaskKind::Query, "q").start()?;
/// # let context = OperatorContext::new(&task.stage("example"));
/// # futures::executor::block_on(async {
/// let partitioner = Partitioner::new(&context, SpillLayout::new(64 << 10, 8));
/// let (hashes, keys) = ([7, 8, 7], [b"fig", b"yam", b"fig"]);
/// partitioner.push(&hashes, |row| Record { key: keys[row], value: b"" }).await?;
///
/// let figs = partitioner.partitioning().of(7);
/// let mut reader = partitioner.finish()?.swap_remove(figs).into_reader(&context, 0);
/// let block = reader.next_block().await?.unwrap();
/// assert_eq!(block.records().filter(|record| record.key == b"fig").count(), 2);
/// # Ok::<(), Error>(()) })?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Partitioner {
    pub(super) context: OperatorContext,
    pub(super) layout: SpillLayout,
    partitioning: Partitioning,
    depth: u32,
    state: Lock<State>,
}

#[derive(Debug, Default)]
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
        Self::at_depth(context, layout, 0)
    }

    /// [`new`](Self::new) for splitting a partition again. Give its [`depth`](Partition::depth)
    /// plus one.
    pub fn at_depth(context: &OperatorContext, layout: SpillLayout, depth: u32) -> Self {
        let state = Lock::new(State { first_spilled: layout.partitions(), ..State::default() });
        Self { state, ..Self::spilling(context, layout, depth) }
    }

    /// A partitioner that keeps no full block in memory.
    ///
    /// To split a partition again, give its [`depth`](Partition::depth) plus one.
    pub fn spilling(context: &OperatorContext, layout: SpillLayout, depth: u32) -> Self {
        context.note_depth(depth);
        let partitioning = layout.partitioning(depth);
        Self { context: context.clone(), layout, partitioning, depth, state: Lock::default() }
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
        self.push_as(RowLayout::VARIABLE, hashes, record_at).await
    }

    /// [`push`](Self::push) for records with the widths of `rows`, which are stored without their
    /// lengths. One of other widths is stored too, but ends its partition's open block.
    pub async fn push_as<'r>(
        &self,
        rows: RowLayout,
        hashes: &[u64],
        record_at: impl Fn(usize) -> Record<'r>,
    ) -> Result<(), Error> {
        let (mut row, mut refused_row) = (0, None);
        while row < hashes.len() {
            let step_bytes =
                self.layout.step_bytes().max(Block::footprint(record_at(row).max_stored_bytes()));
            // Spilling a block allocates its index entry and its request before it frees anything.
            let list_bytes = self.state.lock().resident_bytes / 32;
            let room = self.context.reserve_workspace(step_bytes + list_bytes).await?;
            let scatter = || self.scatter(rows, hashes, &record_at, &mut row, step_bytes);
            let result = self.context.timed(Phase::Partition, scatter);
            drop(room);
            match result {
                // A revocation reserves nothing, and full blocks may have used up its workspace.
                Err(Error::Memory(MemoryError::LimitExceeded(_)))
                    if self.context.is_revoking() && refused_row.replace(row) != Some(row) =>
                {
                    self.spill(&self.context, usize::MAX).await?;
                    self.context.drain(0).await?;
                }
                result => result?,
            }
            self.context.drain(self.layout.in_flight_bytes()).await?;
        }
        Ok(())
    }

    /// [`push`](Self::push) by the hashes of the records' keys.
    pub async fn push_by_key(
        &self,
        mut records: impl Iterator<Item = Record<'_>>,
    ) -> Result<(), Error> {
        let hasher = KeyHasher::default();
        loop {
            let batch: Vec<_> = records.by_ref().take(HASHED_ROWS).collect();
            if batch.is_empty() {
                return Ok(());
            }
            let hashes: Vec<_> = batch.iter().map(|record| hasher.hash_bytes(record.key)).collect();
            self.push(&hashes, |row| batch[row]).await?;
        }
    }

    /// Copies records from `next_row` on until new blocks would take more than `step_bytes`, and
    /// moves it to the first row that it left.
    fn scatter<'r>(
        &self,
        rows: RowLayout,
        hashes: &[u64],
        record_at: &impl Fn(usize) -> Record<'r>,
        next_row: &mut usize,
        mut step_bytes: usize,
    ) -> Result<(), Error> {
        let _entered = self.context.workspace().enter();
        let state = &mut *self.state.lock();
        self.prepare(state);
        let partitioning = self.partitioning;
        for (row, &hash) in hashes.iter().enumerate().skip(*next_row) {
            let (index, record) = (partitioning.of(hash), record_at(row));
            let open = &mut state.open[index];
            if open.block.push_record(record) {
                open.rows += 1;
                continue;
            }
            *next_row = row;
            if !self.push_to_new_block(state, index, rows, record, &mut step_bytes)? {
                return Ok(());
            }
        }
        *next_row = hashes.len();
        Ok(())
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
        rows: RowLayout,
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
        let layout = rows.admitting(record.key.len(), record.value.len());
        let mut block = Block::try_with_capacity(bytes)?.with_layout(layout);
        let rows = u64::from(block.push_record(record));
        let earlier = std::mem::replace(&mut state.open[index], OpenBlock { block, rows });
        self.close(state, index, earlier)?;
        // An oversized block is closed at once, so open blocks never outgrow the workspace.
        if bytes > full_bytes {
            let oversized = std::mem::take(&mut state.open[index]);
            self.close(state, index, oversized)?;
        }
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

    /// Closes the open blocks, and starts to write those of spilled partitions. The other
    /// partitions stay revocable until [`finish`](Self::finish).
    pub fn flush(&self) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        self.prepare(state);
        let mut open = std::mem::take(&mut state.open).into_iter().enumerate();
        open.try_for_each(|(index, open)| self.close(state, index, open))
    }

    /// Takes one partition after a flush, if there is one of that number.
    pub(super) fn take(&self, index: usize) -> Option<Partition> {
        let state = &mut *self.state.lock();
        let partition = std::mem::take(state.partitions.get_mut(index)?);
        state.resident_bytes -= partition.resident_bytes();
        Some(partition)
    }

    /// Flushes, and returns every partition by its number. The partitioner is empty afterwards. The
    /// last blocks of spilled partitions may still be on their way to disk.
    pub fn finish(&self) -> Result<Vec<Partition>, Error> {
        self.flush()?;
        let state = &mut *self.state.lock();
        state.resident_bytes = 0;
        Ok(std::mem::take(&mut state.partitions))
    }
}

impl Spillable for Partitioner {
    fn revocable_bytes(&self) -> usize {
        if self.context.spill_enabled() { self.state.lock().resident_bytes } else { 0 }
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let mut freed_bytes = 0;
        while context.spill_enabled()
            && state.first_spilled > 0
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
