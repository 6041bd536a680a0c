//! What stays in memory of a block on disk, and the encoding and decoding of that block.

use memweir_tracker::MemoryError;

use crate::row_layout::RowLayout;
use crate::storage::disk::Address;
use crate::storage::encoding::{MAX_COMPRESSIBLE_BYTES, Nonce, Tag};
use crate::storage::store::Store;
use crate::storage::{Block, PAGE_BYTES, SpillError};

/// The bytes that compression saves in one block fit in this many bits.
const SAVED_BITS: u32 = MAX_COMPRESSIBLE_BYTES.ilog2();
/// Set in the sizes of a compressed block.
const COMPRESSED: u64 = 1 << 47;

/// The default is the entry of an empty block, which takes no file space and has no address.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    pub address: Address,
    /// From the top, 16 bits of row layout, [`COMPRESSED`], and the raw length. In a compressed
    /// block, that is followed by `SAVED_BITS` for the bytes that compression saved.
    format: u64,
    /// Covers all of the block's bytes on disk, so that damage never reaches a decompressor.
    tag: Tag,
}

const _: () = assert!(size_of::<Entry>() <= 32 && MAX_COMPRESSIBLE_BYTES.is_power_of_two());

impl Entry {
    /// Compresses `block` if asked, and pads and encrypts it, in place. The entry has no address yet.
    pub fn encode(
        store: &Store,
        nonce: Nonce,
        block: &mut Block,
        compresses: bool,
    ) -> Result<Self, MemoryError> {
        let raw_bytes = block.len() as u64;
        if raw_bytes >= COMPRESSED {
            return Err(MemoryError::CapacityOverflow);
        }
        if compresses {
            store.shared.codec.compress(block);
        }
        let sizes = match raw_bytes - block.len() as u64 {
            0 => raw_bytes,
            saved_bytes => COMPRESSED | raw_bytes << SAVED_BITS | saved_bytes,
        };
        let format = u64::from(block.layout().to_bits()) << 48 | sizes;
        block.pad_to_page();
        Ok(Self { address: Address::default(), format, tag: store.cipher.seal(nonce, block)? })
    }

    /// Turns the bytes that were read into the block that was appended, in place.
    pub fn decode(&self, store: &Store, nonce: Nonce, block: &mut Block) -> Result<(), SpillError> {
        if self.is_empty() {
            return Ok(());
        }
        let disk = &store.find_site()?.disk;
        let corrupt = |problem| disk.corrupt(self.address, problem);
        store.cipher.open(nonce, block, self.tag).map_err(corrupt)?;
        block.truncate(self.compressed_bytes());
        if block.len() < self.raw_bytes()
            && !store.shared.codec.decompress(block, self.raw_bytes())?
        {
            return Err(corrupt("does not decompress"));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.raw_bytes() == 0
    }

    pub fn layout(&self) -> RowLayout {
        RowLayout::from_bits((self.format >> 48) as u16)
    }

    /// The raw length, and the bytes that compression saved.
    fn sizes(&self) -> (usize, usize) {
        let sizes = (self.format % COMPRESSED) as usize;
        match self.format & COMPRESSED {
            0 => (sizes, 0),
            _ => (sizes >> SAVED_BITS, sizes % (1 << SAVED_BITS)),
        }
    }

    pub fn raw_bytes(&self) -> usize {
        self.sizes().0
    }

    fn compressed_bytes(&self) -> usize {
        let (raw_bytes, saved_bytes) = self.sizes();
        raw_bytes - saved_bytes
    }

    pub fn disk_bytes(&self) -> u64 {
        self.compressed_bytes().next_multiple_of(PAGE_BYTES) as u64
    }
}
