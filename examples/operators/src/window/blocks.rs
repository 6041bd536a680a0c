//! The revocable part of the backlog: numbered blocks, first those on disk, then those in memory.

use std::collections::VecDeque;

use memweir::Lock;
use memweir::spill::{Block, OperatorContext, Partition, PartitionReader, Spillable};

use crate::error::Outcome;

#[derive(Default)]
pub(super) struct Blocks(Lock<State>);

#[derive(Default)]
struct State {
    /// The number of the first block that is kept.
    first: usize,
    disk: Partition,
    /// Each with its count of rows.
    resident: VecDeque<(Block, u64)>,
    resident_bytes: usize,
}

/// A cursor's read-ahead on disk, and the number of the block that it gives next.
pub(super) type ReadAhead = Option<(PartitionReader, usize)>;

impl State {
    fn first_resident(&self) -> usize {
        self.first + self.disk.blocks()
    }
}

impl Blocks {
    pub(super) fn push(&self, block: Block, rows: u64) {
        let state = &mut *self.0.lock();
        state.resident_bytes += block.capacity();
        state.resident.push_back((block, rows));
    }

    /// Frees the blocks before `number`. Those on disk go together, once none of them is needed.
    pub(super) fn release_before(&self, number: usize) {
        let state = &mut *self.0.lock();
        let Some(resident) = number.checked_sub(state.first_resident()) else { return };
        for (block, _) in state.resident.drain(..resident) {
            state.resident_bytes -= block.capacity();
        }
        (state.first, state.disk) = (number, Partition::default());
    }

    /// Shows block `number` to `look`, from wherever it is by now.
    pub(super) async fn read<T>(
        &self,
        number: usize,
        ahead: &mut ReadAhead,
        context: &OperatorContext,
        buffer_bytes: usize,
        look: impl FnOnce(&Block) -> T,
    ) -> Outcome<T> {
        loop {
            // A reader ends at the blocks that were on disk when it began.
            if let Some((mut reader, _)) = ahead.take().filter(|(_, next)| *next == number)
                && let Some(block) = reader.next_block().await?
            {
                *ahead = Some((reader, number + 1));
                return Ok(look(&block));
            }
            let state = &mut *self.0.lock();
            if let Some(index) = number.checked_sub(state.first_resident()) {
                return Ok(look(&state.resident[index].0));
            }
            let reader = state.disk.reread_from(number - state.first, context, buffer_bytes)?;
            *ahead = Some((reader, number));
        }
    }
}

impl Spillable for Blocks {
    fn revocable_bytes(&self) -> usize {
        self.0.lock().resident_bytes
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let (state, mut freed_bytes) = (&mut *self.0.lock(), 0);
        while freed_bytes < bytes
            && let Some((block, rows)) = state.resident.pop_front()
        {
            state.resident_bytes -= block.capacity();
            state.disk.push(block, rows);
            freed_bytes += state.disk.spill(context)?;
        }
        state.resident.shrink_to_fit();
        Ok(())
    }
}
