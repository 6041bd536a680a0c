//! A collection's trackers and spill space, and the sizes that follow from its task's room.

use std::io;
use std::sync::Arc;
use std::thread;

use memweir_tracker::{Task, untracked};

use super::sizes::Sizes;
use crate::driver::OperatorContext;
use crate::error::Error;
use crate::storage::SpillError;

/// As a main thread's, since helper threads serialize and compare the caller's items.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub(super) struct Storage {
    pub(super) context: OperatorContext,
    /// The most that the task could hold when the collection was made.
    pub(super) room_bytes: usize,
    pub(super) block_bytes: usize,
    pub(super) sizes: Arc<Sizes>,
}

impl Storage {
    pub(super) fn new(task: &Task, label: &str) -> Self {
        let room_bytes = task.room_bytes();
        // Small blocks let a merge read many runs at once, but below 64 KiB the disk is slow.
        let block_bytes =
            (room_bytes / 128).clamp(4 << 10, 64 << 10).max((room_bytes / 1024).min(256 << 10));
        // Workspaces cannot be revoked, so each doubling of their number adds at most 3% of the room.
        let count = task.live_stages() + 1;
        let block_bytes = block_bytes.min(room_bytes / 64 / count).max(4 << 10);
        let context = OperatorContext::new(&task.repeated_stage(label));
        let sizes = untracked(|| Arc::new(Sizes::new(context.side_tracker("sample"))));
        Self { context, room_bytes, block_bytes: 1 << block_bytes.ilog2(), sizes }
    }

    /// One block for each of a sorter's three writers, or for a queue's writer and reader.
    pub(super) fn workspace_bytes(&self) -> usize {
        4 * self.block_bytes
    }

    /// How much passes between a handle and the shared state at a time.
    pub(super) fn batch_bytes(&self) -> usize {
        (self.block_bytes / 2).min(32 << 10)
    }

    /// Waits until at most `blocks` are on their way to disk.
    pub(super) fn drain(&self, blocks: usize) -> Result<(), Error> {
        block_on(self.context.drain(blocks * self.block_bytes))
    }
}

/// What a thread allocates for its first wait outlives the task, so it is charged to none.
pub(super) fn block_on<F: Future>(future: F) -> F::Output {
    untracked(|| pollster::block_on(future))
}

/// Starts a thread through `spawn`. It runs outside any scope, and ends with its one job.
pub(super) fn start_helper<H>(
    spawn: impl FnOnce(thread::Builder) -> io::Result<H>,
) -> Result<H, Error> {
    let builder = || thread::Builder::new().name("memweir-helper".into()).stack_size(STACK_BYTES);
    untracked(|| spawn(builder()))
        .map_err(|cause| SpillError::Thread { cause: cause.into() }.into())
}
