//! An append-only sequence of blocks on disk.
//!
//! A stream is only an index: it has no file, buffer or descriptor of its own, so an operator can
//! have thousands. Its blocks are freed when it and all its readers are done with them.

mod completions;
mod entry;
mod file_stats;
mod index;
mod reader;
mod space;

use std::sync::Arc;

use index::Segment;
pub use reader::SpillReader;
pub use space::SpillSpace;

use super::{Block, SpillError};

/// Blocks on disk, in the order they were appended. Each takes 32 bytes of memory.
///
/// See [`SpillStore`](super::SpillStore) for an example.
#[derive(Default)]
pub struct SpillStream {
    segments: Vec<Arc<Segment>>,
    blocks: usize,
    bytes: u64,
    largest_block_bytes: usize,
}

impl SpillStream {
    /// Writes `block` to the page cache or queues it, and returns without waiting for the disk.
    ///
    /// Its memory is freed when the write ends. Until then it counts in the space's
    /// [`in_flight_bytes`](SpillSpace::in_flight_bytes), which nothing but
    /// [`drain`](SpillSpace::drain) bounds.
    ///
    /// # Errors
    ///
    /// When a quota is reached or the space has already failed. The block is then dropped. A write
    /// that fails later is reported by the space and by readers.
    pub fn append(&mut self, space: &SpillSpace, block: Block) -> Result<(), SpillError> {
        let raw_bytes = block.len();
        match self.segments.last_mut().and_then(Arc::get_mut) {
            Some(segment) if segment.accepts(space) => segment.append(block)?,
            _ => {
                let mut segment = Segment::new(space.clone());
                segment.append(block)?;
                self.segments.push(Arc::new(segment));
            }
        }
        self.blocks += 1;
        self.bytes += raw_bytes as u64;
        self.largest_block_bytes = self.largest_block_bytes.max(raw_bytes);
        Ok(())
    }

    /// Moves the blocks of `other` to the end of this stream, without I/O. They go on counting
    /// against the quota that they were written under.
    pub fn concat(&mut self, other: SpillStream) {
        self.segments.extend(other.segments);
        self.blocks += other.blocks;
        self.bytes += other.bytes;
        self.largest_block_bytes = self.largest_block_bytes.max(other.largest_block_bytes);
    }

    /// Whether it has no blocks.
    pub fn is_empty(&self) -> bool {
        self.blocks == 0
    }

    /// How many blocks it has.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The bytes in its blocks, before compression.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The length of its longest block, before compression.
    pub fn largest_block_bytes(&self) -> usize {
        self.largest_block_bytes
    }

    /// The most memory that a reader's buffers take, with the block that it is handing out.
    pub fn reader_bytes(&self, read_ahead_blocks: usize) -> usize {
        let buffers = read_ahead_blocks.saturating_add(1).min(self.blocks);
        buffers.saturating_mul(Block::footprint(self.largest_block_bytes))
    }

    /// A reader of the blocks appended so far, whose reads count in the stats of `space`.
    ///
    /// From its first poll, it fetches up to `read_ahead_blocks` beyond the one asked for.
    pub fn reader(&self, space: &SpillSpace, read_ahead_blocks: usize) -> SpillReader {
        SpillReader::new(self.segments.clone(), 0, space, read_ahead_blocks)
    }

    /// As [`reader`](Self::reader), but leaves out the blocks before number `first_block`. With it,
    /// a reader can follow a stream that is still growing.
    pub fn reader_from(
        &self,
        first_block: usize,
        space: &SpillSpace,
        read_ahead_blocks: usize,
    ) -> SpillReader {
        // Counted from the end, so that following a stream does not walk all of it each time.
        let (wanted, mut found) = (self.blocks.saturating_sub(first_block), 0);
        let mut first_segment = self.segments.len();
        while found < wanted {
            first_segment -= 1;
            found += self.segments[first_segment].entries.len();
        }
        let segments = self.segments[first_segment..].to_vec();
        SpillReader::new(segments, found - wanted, space, read_ahead_blocks)
    }

    /// As [`reader`](Self::reader), but gives each block's file space back once it has been read,
    /// unless another reader still needs it.
    pub fn into_reader(self, space: &SpillSpace, read_ahead_blocks: usize) -> SpillReader {
        SpillReader::new(self.segments, 0, space, read_ahead_blocks)
    }
}

debug_fields!(SpillStream, |stream| blocks: stream.blocks, bytes: stream.bytes);
