//! One block's read or write, and who is told when it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use memweir_tracker::untracked;
use rustix::io::Errno;

use crate::storage::disk::Place;
use crate::storage::faults::SpillFaults;
use crate::storage::inbox::Inbox;
use crate::storage::index::Entry;
use crate::storage::{Block, SpillError, SpillSpace};

pub(in crate::storage) struct Job {
    purpose: Purpose,
    pub(super) entry: Entry,
    pub(super) place: Place,
    /// Has room for the entry's `disk_bytes`. For a write, all of them are initialised.
    pub(super) block: Block,
    /// What the block was charged, as its space or inbox counts it.
    memory_bytes: usize,
    pub(super) queued_at: Instant,
    /// An injected result that replaces the kernel's. Never a positive count.
    pub(super) forced: Option<Result<usize, Errno>>,
}

pub(in crate::storage) enum Purpose {
    Write { space: SpillSpace },
    Read { inbox: Arc<Inbox>, ticket: u64 },
}

#[derive(Clone, Copy, Default)]
pub(in crate::storage) struct Timing {
    pub queued: Duration,
    /// The block's share of the time that its transfer took.
    pub transfer: Duration,
}

impl Job {
    /// `block` holds the bytes for the disk for a write, and has room for the raw bytes for a read.
    pub fn new(
        purpose: Purpose,
        entry: Entry,
        place: Place,
        mut block: Block,
        faults: &SpillFaults,
    ) -> Self {
        let (forced, usable_bytes) = match purpose {
            Purpose::Write { .. } => (faults.on_write(&mut block), block.len()),
            Purpose::Read { .. } => (faults.on_read(), block.capacity()),
        };
        // No input can fail this, but the kernel is about to be trusted with the buffer.
        assert!(entry.disk_bytes() <= usable_bytes);
        let memory_bytes = Block::footprint(block.capacity());
        Self { purpose, entry, place, block, memory_bytes, queued_at: Instant::now(), forced }
    }

    pub(super) fn is_write(&self) -> bool {
        matches!(self.purpose, Purpose::Write { .. })
    }

    /// Whether `next` can share a transfer with this job, right behind it.
    pub(super) fn adjoins(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.place.file, &next.place.file)
            && self.place.offset + self.entry.disk_bytes() as u64 == next.place.offset
            && self.forced.or(next.forced).is_none()
    }

    /// Reports the outcome. A written block is freed first, so whoever wakes finds it gone.
    pub(super) fn finish(self, result: Result<Timing, SpillError>) {
        let Self { purpose, entry, place, block, memory_bytes, .. } = self;
        drop(place);
        match purpose {
            Purpose::Write { space } => {
                // Leaving a scope flushes this thread's batch of frees, so that limits see it too.
                untracked(|| drop(block));
                space.finish_write(entry, memory_bytes, result);
            }
            Purpose::Read { inbox, ticket } => {
                inbox.deliver(ticket, memory_bytes, result.map(|timing| (block, timing)));
            }
        }
    }
}
