//! One block's read or write, and the callback that gets its outcome.

use std::sync::Arc;
use std::time::Instant;

use crate::storage::disk::Place;
use crate::storage::faults::ForcedResult;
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
    /// Runs once, on an I/O thread.
    pub(super) on_end: Box<dyn FnOnce(Outcome) + Send>,
}

impl Request {
    pub fn new(
        direction: Direction,
        place: Place,
        block: Block,
        on_end: impl FnOnce(Outcome) + Send + 'static,
    ) -> Self {
        // No input can fail this check, but the safety of the system call rests on it.
        assert!(
            place.bytes
                <= if direction == Direction::Write { block.len() } else { block.capacity() }
        );
        let (created_at, on_end) = (Instant::now(), Box::new(on_end));
        Self { direction, place, block, created_at, forced: None, on_end }
    }

    /// Whether `next` starts where this request ends, so that they can share a transfer.
    pub(super) fn adjoins(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.place.file, &next.place.file)
            && self.place.offset + self.place.bytes as u64 == next.place.offset
            && self.forced.or(next.forced).is_none()
    }
}
