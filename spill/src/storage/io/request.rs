//! One block's read or write, and the callback that gets its outcome.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memweir_tracker::untracked;

use crate::storage::disk::Place;
use crate::storage::faults::{ForcedResult, SpillFaults};
use crate::storage::{Block, SpillError, SpillStats};

/// The block, with the counts and times of its transfer. After an error it is already freed.
pub(crate) type Outcome = Result<(Block, SpillStats), SpillError>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

pub(crate) struct Request {
    pub(super) direction: Direction,
    pub(super) place: Place,
    /// Has room for `place.bytes`. For a write, all of them are initialised.
    pub(super) block: Block,
    pub(super) created_at: Instant,
    pub(super) forced: Option<ForcedResult>,
    /// Runs once, on the thread that made the transfer.
    pub(super) on_end: Box<dyn FnOnce(Outcome) + Send>,
}

impl Request {
    pub fn new(
        direction: Direction,
        place: Place,
        mut block: Block,
        faults: &SpillFaults,
        on_end: impl FnOnce(Outcome) + Send + 'static,
    ) -> Self {
        // No input can fail this check, but the safety of the system call rests on it.
        assert!(
            place.bytes
                <= if direction == Direction::Write { block.len() } else { block.capacity() }
        );
        let forced = match direction {
            Direction::Write => faults.on_write(&mut block),
            Direction::Read => faults.on_read(),
        };
        let (created_at, on_end) = (Instant::now(), Box::new(on_end));
        Self { direction, place, block, created_at, forced, on_end }
    }

    /// The directory whose queue it belongs in.
    pub fn directory(&self) -> usize {
        self.place.directory
    }

    /// Ends a request whose transfer succeeded, and took `time`.
    ///
    /// # Safety
    ///
    /// For a read, the kernel must have filled the block's first `place.bytes`.
    pub(super) unsafe fn complete(self, queue_time: Duration, time: Duration) {
        let Self { direction, place, mut block, on_end, .. } = self;
        let (mut stats, bytes) =
            (SpillStats { queue_time, ..Default::default() }, place.bytes as u64);
        if direction == Direction::Write {
            (stats.written_blocks, stats.written_bytes, stats.write_time) = (1, bytes, time);
            place.file.count_written(bytes);
        } else {
            (stats.read_blocks, stats.read_bytes, stats.read_time) = (1, bytes, time);
            // SAFETY: `new` checked the capacity, and the caller guarantees the rest.
            unsafe { block.set_len(place.bytes) };
        }
        // Whoever the callback wakes must not find the file held by this request.
        drop(place);
        on_end(Ok((block, stats)));
    }

    pub(super) fn fail(self, error: SpillError) {
        let Self { place, block, on_end, .. } = self;
        // Leaving a scope flushes this thread's batch of frees, so limits see this one.
        untracked(|| drop((place, block)));
        on_end(Err(error));
    }

    /// Whether `next` starts where this request ends, so that they can share a transfer.
    pub(super) fn adjoins(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.place.file, &next.place.file)
            && self.place.offset + self.place.bytes as u64 == next.place.offset
            && self.forced.or(next.forced).is_none()
    }
}
