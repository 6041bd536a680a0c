//! Compression of blocks in place.
//!
//! A block passes through a workspace and back into its own memory, so neither direction asks
//! for memory that a limit could refuse. The store keeps one workspace for each thread that has
//! compressed at the same time as the others, charged to the process.

use memweir_tracker::{MemoryError, untracked};
use zstd::zstd_safe::{CCtx, DCtx};

use super::{Block, Compression, PAGE_BYTES};
use crate::lock::Mutex;

/// Larger blocks are stored as they are, which bounds a workspace.
pub(super) const MAX_RAW_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

pub(super) struct Codec {
    compression: Compression,
    idle: Mutex<Vec<Workspace>>,
}

#[derive(Default)]
struct Workspace {
    scratch: Vec<u8>,
    compressor: Option<CCtx<'static>>,
    decompressor: Option<DCtx<'static>>,
}

impl Codec {
    pub fn new(compression: Compression) -> Self {
        Self { compression, idle: Mutex::default() }
    }

    /// Replaces the contents with their compressed form, if that saves file space.
    pub fn compress(&self, block: &mut Block) {
        let raw_bytes = block.len();
        if self.compression == Compression::None
            || !(PAGE_BYTES + 1..=MAX_RAW_BYTES).contains(&raw_bytes)
        {
            return;
        }
        // LZ4 insists on room for its worst case. zstd just fails when it runs out.
        self.with_workspace(lz4_flex::block::get_maximum_output_size(raw_bytes), |workspace| {
            let Workspace { scratch, compressor, .. } = workspace;
            let packed_bytes = if self.compression == Compression::Lz4 {
                lz4_flex::block::compress_into(block, scratch).ok()
            } else {
                *compressor = compressor.take().or_else(CCtx::try_create);
                compressor
                    .as_mut()
                    .and_then(|c| c.compress(&mut scratch[..], block, ZSTD_LEVEL).ok())
            };
            if let Some(packed_bytes) = packed_bytes
                && packed_bytes.div_ceil(PAGE_BYTES) < raw_bytes.div_ceil(PAGE_BYTES)
            {
                block.truncate(packed_bytes);
                block.copy_from_slice(&scratch[..packed_bytes]);
            }
        });
    }

    /// Undoes [`compress`](Self::compress). Returns whether that gave exactly `raw_bytes`.
    pub fn decompress(&self, block: &mut Block, raw_bytes: usize) -> Result<bool, MemoryError> {
        self.with_workspace(raw_bytes, |Workspace { scratch, decompressor, .. }| {
            let raw = &mut scratch[..raw_bytes];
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

    fn with_workspace<R>(&self, scratch_bytes: usize, f: impl FnOnce(&mut Workspace) -> R) -> R {
        untracked(|| {
            let mut workspace = self.idle.lock().pop().unwrap_or_default();
            if workspace.scratch.len() < scratch_bytes {
                workspace.scratch = vec![0; scratch_bytes];
            }
            let result = f(&mut workspace);
            self.idle.lock().push(workspace);
            result
        })
    }
}
