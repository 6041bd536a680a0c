//! Reads any part of an object into the caller's buffer, and keeps little of it.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::object_store::path::Path;
use datafusion::object_store::{GetOptions, GetResultPayload, ObjectStore, ObjectStoreExt};

use super::invalid;
use crate::scan::budget::{Budget, reserve};

/// Metadata is kept as it is read, and in parsed form, which is larger.
const METADATA_COPIES: usize = 4;

pub(super) struct Input {
    pub(super) path: Path,
    bytes: u64,
    origin: Origin,
}

enum Origin {
    /// It is read on this thread, as DataFusion does.
    Local { file: BufReader<File>, position: u64 },
    /// It is fetched in windows of one request each. The last one starts at `start`.
    Remote { store: Arc<dyn ObjectStore>, window_bytes: usize, window: Bytes, start: u64 },
}

impl Input {
    pub(super) async fn open(
        store: Arc<dyn ObjectStore>,
        path: Path,
        budget: Budget,
    ) -> Result<Self> {
        let options = GetOptions { range: Some((0..1_u64).into()), ..GetOptions::default() };
        let first = store.get_opts(&path, options).await?;
        let origin = match first.payload {
            GetResultPayload::File(mut file, _) => {
                Origin::Local { position: file.stream_position()?, file: BufReader::new(file) }
            }
            GetResultPayload::Stream(_) => {
                let window_bytes = budget.batch_bytes();
                Origin::Remote { store, window_bytes, window: Bytes::new(), start: 0 }
            }
        };
        Ok(Self { path, bytes: first.meta.size, origin })
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// What a read may allocate: a window, and the parts in which it arrives.
    pub(super) fn scratch_bytes(&self) -> usize {
        match self.origin {
            Origin::Local { .. } => 0,
            Origin::Remote { window_bytes, .. } => 2 * window_bytes.min(self.bytes as usize),
        }
    }

    /// The end of a part, which must lie inside the object.
    pub(super) fn end_of(&self, offset: u64, bytes: u64) -> Result<u64> {
        let end = offset.checked_add(bytes).filter(|&end| end <= self.bytes);
        end.ok_or_else(|| invalid(format!("{} is cut short", self.path)))
    }

    pub(super) async fn read_metadata(&mut self, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        self.end_of(offset, bytes)?;
        let _room = reserve(METADATA_COPIES * bytes as usize).await?;
        let mut metadata = vec![0; bytes as usize];
        self.read(offset, &mut metadata).await?;
        Ok(metadata)
    }

    pub(super) async fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<()> {
        let _room = match self.scratch_bytes() {
            0 => None,
            bytes => reserve(bytes).await?,
        };
        self.read_reserved(offset, into).await
    }

    /// For a caller that has reserved [`scratch_bytes`](Self::scratch_bytes).
    pub(super) async fn read_reserved(&mut self, mut offset: u64, into: &mut [u8]) -> Result<()> {
        let end = self.end_of(offset, into.len() as u64)?;
        match &mut self.origin {
            Origin::Local { file, position } => {
                file.seek_relative(offset.cast_signed() - position.cast_signed())?;
                file.read_exact(into)?;
                *position = end;
            }
            Origin::Remote { store, window_bytes, window, start } => {
                let mut rest = into;
                while !rest.is_empty() {
                    if !(*start..*start + window.len() as u64).contains(&offset) {
                        (*window, *start) = (Bytes::new(), offset);
                        let range = offset..self.bytes.min(offset + *window_bytes as u64);
                        *window = store.get_range(&self.path, range).await?;
                    }
                    let bytes = (&window[(offset - *start) as usize..]).read(rest)?;
                    if bytes == 0 {
                        return Err(invalid(format!("{} is cut short", self.path)));
                    }
                    (rest, offset) = (&mut rest[bytes..], offset + bytes as u64);
                }
            }
        }
        Ok(())
    }
}
