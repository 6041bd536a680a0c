//! The table that one prober has read back from disk, where a revocation can reach it.
//!
//! It is a last resort, since giving it up costs a write, a read and another pass over probe rows.

use memweir::Lock;
use memweir::limits::Reservation;
use memweir::spill::{Block, OperatorContext, Partition, Spillable};

use super::bound::BoundJoin;
use super::build_rows::BuildRows;
use super::table::JoinTable;
use crate::error::Outcome;

#[derive(Default)]
pub(super) struct RestoredTable(Lock<State>);

#[derive(Default)]
struct State {
    content: Content,
    revocable_bytes: usize,
    has_loaded: bool,
}

#[derive(Default)]
enum Content {
    #[default]
    Empty,
    /// The blocks are still on disk too, so a revocation only drops them.
    Loading(Vec<Block>, Reservation),
    Table(Box<JoinTable>),
    /// The blocks of a revoked table in their order, with its match flags.
    Written(Partition),
}

impl RestoredTable {
    /// Starts a table in `room`. With no `revocable_bytes`, it is never revoked.
    pub(super) fn start_loading(&self, room: Reservation, revocable_bytes: usize) {
        let content = Content::Loading(Vec::new(), room);
        *self.0.lock() = State { content, revocable_bytes, has_loaded: true };
    }

    /// Returns `false` if the load has been revoked.
    pub(super) fn add_block(&self, block: Block) -> bool {
        let Content::Loading(blocks, _) = &mut self.0.lock().content else { return false };
        blocks.push(block);
        true
    }

    /// Indexes the blocks, which hold `rows` records. Returns `false` if the load has been revoked.
    pub(super) fn index(&self, join: &BoundJoin, rows: usize) -> Outcome<bool> {
        let state = &mut *self.0.lock();
        let Content::Loading(blocks, _room) = std::mem::take(&mut state.content) else {
            return Ok(false);
        };
        let table = JoinTable::build(join, BuildRows::new(blocks, rows), 0)?;
        let above_minimum_bytes = table.allocated_bytes().saturating_sub(join.least_chunk_bytes());
        state.revocable_bytes = state.revocable_bytes.min(above_minimum_bytes);
        state.content = Content::Table(Box::new(table));
        Ok(true)
    }

    /// Runs `work` on the table, unless that has been revoked.
    pub(super) fn with_table<R>(&self, work: impl FnOnce(&JoinTable) -> R) -> Option<R> {
        let Content::Table(table) = &self.0.lock().content else { return None };
        Some(work(table))
    }

    /// Frees the table, or returns its rows if it was revoked.
    pub(super) fn clear(&self) -> Option<Partition> {
        let state = &mut *self.0.lock();
        state.revocable_bytes = 0;
        let Content::Written(build) = std::mem::take(&mut state.content) else { return None };
        Some(build)
    }
}

impl Spillable for RestoredTable {
    fn revocable_bytes(&self) -> usize {
        self.0.lock().revocable_bytes
    }

    fn is_last_resort(&self) -> bool {
        self.0.lock().has_loaded
    }

    async fn spill(&self, context: &OperatorContext, _bytes: usize) -> Outcome {
        let state = &mut *self.0.lock();
        if std::mem::take(&mut state.revocable_bytes) > 0
            && let Content::Table(table) = std::mem::take(&mut state.content)
        {
            let mut build = table.into_partition();
            build.spill(context)?;
            state.content = Content::Written(build);
        }
        Ok(())
    }
}
