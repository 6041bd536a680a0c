//! Encodes items into a run of blocks.
//!
//! An item is one record, whose key is its fingerprint. A long one is preceded by records with no
//! key that hold its first fragments. So no block is oversized, and writing needs only one block.

use memweir_tracker::MemoryError;
use postcard::ser_flavors::{Flavor, Size};

use super::item::{Item, shape_of, unstorable};
use super::storage::Storage;
use crate::error::Error;
use crate::partition::Partition;
use crate::record::Record;
use crate::storage::Block;

/// Four fit in the smallest block.
const FRAGMENT_BYTES: usize = 1000;
/// A record's two lengths, and a fingerprint.
const HEADER_BYTES: usize = 5;
/// How many may be on their way to disk while memory is not short.
const IN_FLIGHT_BLOCKS: usize = 12;

/// Encoded items in order, in memory or on disk.
#[derive(Default)]
pub(super) struct Run {
    pub(super) partition: Partition,
    /// The length of its blocks together.
    pub(super) bytes: usize,
    /// The memory of its largest item, decoded or encoded, whichever is more.
    pub(super) largest_item_bytes: usize,
}

impl Run {
    #[inline]
    fn note_item(&mut self, bytes: usize) {
        self.largest_item_bytes = self.largest_item_bytes.max(bytes);
    }
}

/// The most that the records of `item` take in a block.
#[inline]
pub(super) fn stored_bytes<T: Item>(item: &T) -> Result<usize, Error> {
    let len: usize =
        postcard::serialize_with_flavor(item, Size::default()).map_err(unstorable::<T>)?;
    Ok(len + (len / FRAGMENT_BYTES + 1) * HEADER_BYTES)
}

/// The most memory that new blocks take for `stored_bytes` of records.
pub(super) fn bytes_to_write(stored_bytes: usize, storage: &Storage) -> usize {
    let blocks = stored_bytes.div_ceil(storage.block_bytes - FRAGMENT_BYTES - HEADER_BYTES);
    blocks * Block::footprint(storage.block_bytes)
}

/// Never waits for memory. When a block is refused it goes on to disk, through the workspace.
/// Where it cannot spill, its caller must reserve [`bytes_to_write`] first.
pub(super) struct RunWriter {
    pub(super) run: Run,
    pub(super) block: Block,
    rows: u64,
    keeps_in_memory: bool,
    /// Its caller reserves the blocks.
    pub(super) is_reserved: bool,
    storage: Storage,
    fragment: [u8; FRAGMENT_BYTES],
}

impl RunWriter {
    pub(super) fn new(storage: &Storage, keeps_in_memory: bool) -> Self {
        let (run, block, rows) = Default::default();
        let (storage, fragment) = (storage.clone(), [0; FRAGMENT_BYTES]);
        let is_reserved = !storage.context.may_spill_early();
        Self { run, block, rows, keeps_in_memory, is_reserved, storage, fragment }
    }

    #[inline]
    pub(super) fn push<T: Item>(&mut self, item: &T) -> Result<(), Error> {
        let (shape, mut failure) = (shape_of(item)?, None);
        self.run.note_item(self.storage.sizes.memory_bytes::<T>(shape));
        let fragments = Fragments { writer: self, len: 0, pushed_bytes: 0, failure: &mut failure };
        let len = postcard::serialize_with_flavor(item, fragments)
            .map_err(|error| failure.unwrap_or_else(|| unstorable::<T>(error)))?;
        self.push_fragment(&shape.fingerprint(), len)
    }

    #[inline(always)]
    fn push_fragment(&mut self, key: &[u8], len: usize) -> Result<(), Error> {
        while !self.block.push_record(Record { key, value: &self.fragment[..len] }) {
            self.next_block()?;
        }
        self.rows += 1;
        Ok(())
    }

    #[cold]
    fn next_block(&mut self) -> Result<(), Error> {
        let Storage { context, block_bytes, .. } = &self.storage.clone();
        let room = match self.is_reserved {
            true => None,
            false => context.tracker().try_reserve_optional(*block_bytes)?,
        };
        let has_room = self.is_reserved || room.is_some();
        self.keeps_in_memory &= has_room;
        self.close_block()?;
        self.storage.drain(if has_room { IN_FLIGHT_BLOCKS } else { 0 })?;
        let tracker = if has_room { context.tracker() } else { context.workspace() };
        let allocate = || Block::try_with_capacity(*block_bytes);
        self.block = match tracker.in_scope(allocate) {
            // Items that are pushed meanwhile count in the same tracker, and may have spent the room.
            Err(MemoryError::LimitExceeded(_)) if room.is_some() => {
                self.spill()?;
                self.storage.drain(0)?;
                context.workspace().in_scope(allocate)?
            }
            block => block?,
        };
        Ok(())
    }

    fn close_block(&mut self) -> Result<(), Error> {
        let (block, rows) = (std::mem::take(&mut self.block), std::mem::take(&mut self.rows));
        self.run.bytes += block.len();
        self.storage.context.tracker().in_scope(|| self.run.partition.push(block, rows));
        if self.keeps_in_memory { Ok(()) } else { self.spill() }
    }

    /// Starts to write the full blocks, and writes each later one as it fills.
    pub(super) fn spill(&mut self) -> Result<(), Error> {
        self.keeps_in_memory = false;
        self.run.partition.spill(&self.storage.context).map(drop)
    }

    /// Ends the run. The next one starts in memory.
    pub(super) fn take_run(&mut self) -> Result<Run, Error> {
        self.close_block()?;
        self.keeps_in_memory = true;
        Ok(std::mem::take(&mut self.run))
    }

    /// Ends a run that is all in the open block, and goes on in `spare`.
    pub(super) fn take_only_block(&mut self, mut spare: Block) -> Block {
        spare.clear();
        (self.run, self.rows) = Default::default();
        std::mem::replace(&mut self.block, spare)
    }
}

/// postcard's output. It ends with the length of the last fragment, which is not pushed yet.
struct Fragments<'a> {
    writer: &'a mut RunWriter,
    len: usize,
    pushed_bytes: usize,
    /// The cause, for which postcard's error has no room.
    failure: &'a mut Option<Error>,
}

impl Fragments<'_> {
    #[cold]
    fn overflow(&mut self, mut bytes: &[u8]) -> postcard::Result<()> {
        while let Some((head, tail)) = bytes.split_at_checked(FRAGMENT_BYTES - self.len) {
            self.writer.fragment[self.len..].copy_from_slice(head);
            if let Err(error) = self.writer.push_fragment(&[], FRAGMENT_BYTES) {
                *self.failure = Some(error);
                return Err(postcard::Error::SerializeBufferFull);
            }
            self.pushed_bytes += FRAGMENT_BYTES;
            self.writer.run.note_item(self.pushed_bytes + FRAGMENT_BYTES);
            (self.len, bytes) = (0, tail);
        }
        self.try_extend(bytes)
    }
}

impl Flavor for Fragments<'_> {
    type Output = usize;

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        let end = self.len + bytes.len();
        let Some(space) = self.writer.fragment.get_mut(self.len..end) else {
            return self.overflow(bytes);
        };
        space.copy_from_slice(bytes);
        self.len = end;
        Ok(())
    }

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    #[inline]
    fn finalize(self) -> postcard::Result<usize> {
        Ok(self.len)
    }
}
