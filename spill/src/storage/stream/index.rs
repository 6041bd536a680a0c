//! A stream's index of its blocks, which owns their file space.
//!
//! The index is a list of segments, each written through one space. Streams and readers share
//! segments, and only a sole owner changes one. So a reader needs no lock to see a fixed set of
//! blocks, and the last owner is the one that frees them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::entry::Entry;
use super::space::SpillSpace;
use crate::storage::encoding::Nonce;
use crate::storage::{Block, SpillError};

/// Bounds a segment's spare capacity, and lets a reader free the index as it goes.
const MAX_SEGMENT_ENTRIES: usize = 512;
/// The most blocks that are freed while the space and the disk stay locked.
const RELEASE_BATCH: usize = 64;

pub(super) struct Segment {
    pub space: SpillSpace,
    /// Never empty once the segment is in a stream. Entries are only ever added at the end, which
    /// keeps their nonces apart.
    pub entries: Vec<Entry>,
    /// Unique in the process.
    id: u64,
    /// This many entries at the front have given their file space back.
    released: usize,
}

impl Segment {
    pub fn new(space: SpillSpace) -> Self {
        // Uniqueness needs no memory ordering.
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Self { space, entries: Vec::with_capacity(1), id, released: 0 }
    }

    /// Queues `block` to be written as the next entry.
    pub fn append(&mut self, block: Block) -> Result<(), SpillError> {
        let entry = self.space.write(block, self.nonce(self.entries.len()))?;
        self.entries.push(entry);
        Ok(())
    }

    pub fn nonce(&self, entry: usize) -> Nonce {
        Nonce { segment: self.id, entry: entry as u32 }
    }

    pub fn accepts(&self, space: &SpillSpace) -> bool {
        self.space.is(space) && self.entries.len() < MAX_SEGMENT_ENTRIES
    }

    /// Frees the file space of the first `count` blocks.
    pub fn release_first(&mut self, count: usize) {
        for batch in self.entries[self.released..count].chunks(RELEASE_BATCH) {
            self.space.release(batch);
        }
        self.released = count;
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.release_first(self.entries.len());
    }
}
