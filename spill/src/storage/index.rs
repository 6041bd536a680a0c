//! A stream's record of its blocks, and the owner of their file space.
//!
//! The index is a list of segments, each written through one space. Streams and readers share
//! segments, and only a sole owner changes one. So a reader needs no lock to see a fixed set of
//! blocks, and the last owner is the one that frees them.

use super::disk::Address;
use super::{PAGE_BYTES, SpillSpace};

/// Bounds a segment's spare capacity, and lets a reader free the index as it goes.
const MAX_SEGMENT_ENTRIES: usize = 512;
/// Blocks freed under one hold of the locks.
const RELEASE_BATCH: usize = 64;

/// All that is kept in memory for one block.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// Meaningless for an empty block, which takes no file space.
    pub address: Address,
    pub raw_bytes: usize,
    /// What compression saved: zero for a block stored as it is.
    pub saved_bytes: u32,
    /// Of the stored bytes, so that damage never reaches a decompressor.
    pub checksum: u32,
}

const _: () = assert!(size_of::<Entry>() <= 24);

impl Entry {
    pub fn stored_bytes(&self) -> usize {
        self.raw_bytes - self.saved_bytes as usize
    }

    pub fn disk_bytes(&self) -> usize {
        self.stored_bytes().next_multiple_of(PAGE_BYTES)
    }
}

pub(super) struct Segment {
    pub space: SpillSpace,
    /// Never empty.
    pub entries: Vec<Entry>,
    /// This many entries at the front have given their file space back.
    released: usize,
}

impl Segment {
    pub fn new(space: SpillSpace, first: Entry) -> Self {
        Self { space, entries: vec![first], released: 0 }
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
