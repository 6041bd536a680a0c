//! Compression of blocks in place.
//!
//! A block is copied through a scratch buffer and back into its own memory, so neither direction
//! asks for memory that a limit could refuse. The buffers and zstd's contexts are charged to the
//! process. They are pooled rather than kept per thread: each set takes over 1 MiB, and a pool
//! holds only as many as were ever in use at once.

use memweir_tracker::{Lock, MemoryError, untracked};
use zstd::zstd_safe::{CCtx, DCtx};

use crate::storage::{Block, Compression, PAGE_BYTES};

/// Larger blocks are stored as they are, which bounds a scratch buffer.
pub(crate) const MAX_COMPRESSIBLE_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

pub(crate) struct Codec {
    compression: Compression,
    idle: Lock<Vec<Scratch>>,
}

#[derive(Default)]
struct Scratch {
    buffer: Vec<u8>,
    compressor: Option<CCtx<'static>>,
    decompressor: Option<DCtx<'static>>,
}

impl Codec {
    pub fn new(compression: Compression) -> Self {
        Self { compression, idle: Lock::default() }
    }

    /// Replaces the contents with their compressed form, if that saves file space.
    pub fn compress(&self, block: &mut Block) {
        let raw_bytes = block.len();
        if self.compression == Compression::None
            || !(PAGE_BYTES + 1..=MAX_COMPRESSIBLE_BYTES).contains(&raw_bytes)
        {
            return;
        }
        // LZ4 needs room for its worst case. zstd fails cleanly when it runs out of room.
        self.with_scratch(lz4_flex::block::get_maximum_output_size(raw_bytes), |scratch| {
            let Scratch { buffer, compressor, .. } = scratch;
            let packed_bytes = if self.compression == Compression::Lz4 {
                lz4_flex::block::compress_into(block, buffer).ok()
            } else {
                *compressor = compressor.take().or_else(CCtx::try_create);
                let Some(context) = compressor else { return };
                context.compress(&mut buffer[..], block, ZSTD_LEVEL).ok()
            };
            if let Some(packed_bytes) = packed_bytes
                && packed_bytes.div_ceil(PAGE_BYTES) < raw_bytes.div_ceil(PAGE_BYTES)
            {
                block.truncate(packed_bytes);
                block.copy_from_slice(&buffer[..packed_bytes]);
            }
        });
    }

    /// Undoes [`compress`](Self::compress). Returns whether that gave exactly `raw_bytes`.
    pub fn decompress(&self, block: &mut Block, raw_bytes: usize) -> Result<bool, MemoryError> {
        self.with_scratch(raw_bytes, |Scratch { buffer, decompressor, .. }| {
            let raw = &mut buffer[..raw_bytes];
            let found_bytes = if self.compression == Compression::Lz4 {
                lz4_flex::block::decompress_into(block, raw).ok()
            } else {
                *decompressor = decompressor.take().or_else(DCtx::try_create);
                let context =
                    decompressor.as_mut().ok_or(MemoryError::OutOfMemory { bytes: raw_bytes })?;
                context.decompress(raw, block).ok()
            };
            block.clear();
            Ok(found_bytes == Some(raw_bytes) && block.append([raw]))
        })
    }

    fn with_scratch<R>(&self, bytes: usize, f: impl FnOnce(&mut Scratch) -> R) -> R {
        untracked(|| {
            let mut scratch = self.idle.lock().pop().unwrap_or_default();
            if scratch.buffer.len() < bytes {
                scratch.buffer = vec![0; bytes];
            }
            let result = f(&mut scratch);
            self.idle.lock().push(scratch);
            result
        })
    }
}
