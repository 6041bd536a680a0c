//! A stream's record of its blocks, and the owner of their file space.
//!
//! The index is a list of segments, each written through one space. Streams and readers share
//! segments, and only a sole owner changes one. So a reader needs no lock to see a fixed set of
//! blocks, and the last owner is the one that frees them.

use memweir_tracker::MemoryError;

use super::cipher::{Nonce, Tag};
use super::codec::MAX_RAW_BYTES;
use super::disk::Address;
use super::{Block, PAGE_BYTES, SpillError, SpillSpace};

/// Bounds a segment's spare capacity, and lets a reader free the index as it goes.
const MAX_SEGMENT_ENTRIES: usize = 512;
/// Blocks freed under one hold of the locks.
const RELEASE_BATCH: usize = 64;
/// Only blocks of up to 1 MiB are compressed, so what that saves fits in this many bits.
const SAVED_BITS: u32 = 20;

/// All that is kept in memory for one block.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// Meaningless for an empty block, which takes no file space.
    pub address: Address,
    /// The raw bytes, then in the low bits what compression saved of them.
    sizes: u64,
    /// Of all its bytes on disk, so that damage never reaches a decompressor.
    pub tag: Tag,
}

const _: () = assert!(size_of::<Entry>() <= 32 && MAX_RAW_BYTES <= 1 << SAVED_BITS);

impl Entry {
    /// An entry with no address or tag yet. Fails for a block of 16 TiB or more.
    pub fn new(raw_bytes: usize, stored_bytes: usize) -> Result<Self, MemoryError> {
        let raw = (raw_bytes as u64).checked_mul(1 << SAVED_BITS);
        let sizes = raw.ok_or(MemoryError::CapacityOverflow)? | (raw_bytes - stored_bytes) as u64;
        Ok(Self { sizes, ..Self::default() })
    }

    pub fn raw_bytes(&self) -> usize {
        (self.sizes >> SAVED_BITS) as usize
    }

    pub fn stored_bytes(&self) -> usize {
        self.raw_bytes() - (self.sizes % (1 << SAVED_BITS)) as usize
    }

    pub fn disk_bytes(&self) -> usize {
        self.stored_bytes().next_multiple_of(PAGE_BYTES)
    }
}

pub(super) struct Segment {
    pub space: SpillSpace,
    /// Never empty once the segment is in a stream. Entries are only ever added at the end, which
    /// keeps their nonces apart.
    pub entries: Vec<Entry>,
    /// Unique in the store.
    id: u64,
    /// This many entries at the front have given their file space back.
    released: usize,
}

impl Segment {
    pub fn new(space: SpillSpace) -> Self {
        let id = space.store().cipher.new_segment();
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
