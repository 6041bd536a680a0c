//! Compression of blocks in place, so that neither direction asks for memory that a limit could refuse.
//!
//! LZ4 keeps no memory. zstd's buffers and contexts are charged to the process. They are pooled rather
//! than kept per thread: each set takes over 1 MiB, and a pool holds only as many as were in use at once.

use memweir_tracker::{Lock, MemoryError, untracked};
use zstd::zstd_safe::{CCtx, DCtx};

use super::{MAX_COMPRESSIBLE_BYTES, lz4};
use crate::storage::{Block, Compression, PAGE_BYTES};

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

    /// Whether to compress a block of `raw_bytes`. `pays` decides for [`Compression::Auto`].
    pub fn accepts(&self, raw_bytes: usize, pays: impl FnOnce() -> bool) -> bool {
        (PAGE_BYTES + 1..=MAX_COMPRESSIBLE_BYTES).contains(&raw_bytes)
            && match self.compression {
                Compression::Auto => pays(),
                Compression::None => false,
                Compression::Lz4 | Compression::Zstd => true,
            }
    }

    /// Replaces the contents of a block that it [accepts](Self::accepts) with their compressed form,
    /// if that saves file space.
    pub fn compress(&self, block: &mut Block) {
        if self.compression != Compression::Zstd {
            return untracked(|| lz4::compress(block));
        }
        // zstd fails cleanly when it runs out of room.
        let room_bytes = block.len().next_multiple_of(PAGE_BYTES) - PAGE_BYTES;
        self.with_scratch(room_bytes, |Scratch { buffer, compressor, .. }| {
            *compressor = compressor.take().or_else(CCtx::try_create);
            if let Some(context) = compressor
                && let Ok(bytes) = context.compress(&mut buffer[..room_bytes], block, ZSTD_LEVEL)
            {
                block.truncate(bytes);
                block.copy_from_slice(&buffer[..bytes]);
            }
        });
    }

    /// Undoes [`compress`](Self::compress). Returns whether that gave exactly `raw_bytes`.
    pub fn decompress(&self, block: &mut Block, raw_bytes: usize) -> Result<bool, MemoryError> {
        if self.compression != Compression::Zstd {
            return Ok(lz4::decompress(block, raw_bytes).is_some());
        }
        self.with_scratch(raw_bytes, |Scratch { buffer, decompressor, .. }| {
            let raw = &mut buffer[..raw_bytes];
            *decompressor = decompressor.take().or_else(DCtx::try_create);
            let context =
                decompressor.as_mut().ok_or(MemoryError::OutOfMemory { bytes: raw_bytes })?;
            let found_bytes = context.decompress(raw, block).ok();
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
