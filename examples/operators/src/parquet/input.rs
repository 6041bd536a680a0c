//! An open file for the decoder, which keeps I/O errors apart from damage.
//!
//! The decoder turns I/O errors into text, and its own file reader opens a descriptor for each
//! page. This reader uses positioned reads on one descriptor, and records the first I/O error.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parquet_rs::errors::{ParquetError, Result as ParquetResult};
use parquet_rs::file::reader::{ChunkReader, Length};

use super::cannot_read;
use super::pages::{ChunkPages, Survey};
use crate::error::Result;
use crate::os::explain;

#[derive(Clone)]
pub(super) struct Input(Arc<Shared>);

struct Shared {
    path: PathBuf,
    file: File,
    bytes: u64,
    system_error: OnceLock<String>,
}

impl Input {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, file) = opened.map_err(|error| cannot_read(path, explain(&error)))?;
        let system_error = OnceLock::new();
        Ok(Self(Arc::new(Shared { path: path.to_owned(), file, bytes, system_error })))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0.path
    }

    pub(super) fn file(&self) -> &File {
        &self.0.file
    }

    pub(super) fn read(&self, range: Range<u64>) -> ParquetResult<Bytes> {
        self.get_bytes(range.start, (range.end - range.start) as usize)
    }

    pub(super) fn survey(&self, mut survey: Survey) -> ParquetResult<ChunkPages> {
        while let Some(request) = survey.request() {
            survey.push(self.read(request.range)?)?;
        }
        Ok(survey.finish())
    }

    /// Runs the decoder, which panics on some kinds of damage, and names the file if it fails.
    pub(super) fn decode<T, E: Display>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T> {
        let detail = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(decoded)) => return Ok(decoded),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its data contradicts its own description".to_owned(),
        };
        let damaged = format!("it is damaged, or no Parquet file ({detail})");
        Err(cannot_read(self.path(), self.0.system_error.get().unwrap_or(&damaged)))
    }
}

impl Length for Input {
    fn len(&self) -> u64 {
        self.0.bytes
    }
}

impl ChunkReader for Input {
    type T = BufReader<Reader>;

    fn get_read(&self, offset: u64) -> ParquetResult<Self::T> {
        Ok(BufReader::new(Reader { input: self.clone(), offset }))
    }

    fn get_bytes(&self, offset: u64, length: usize) -> ParquetResult<Bytes> {
        if length as u64 > self.len().saturating_sub(offset) {
            return Err(ParquetError::EOF(format!("{length} bytes at {offset} are past its end")));
        }
        let mut bytes = vec![0; length];
        Reader { input: self.clone(), offset }.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

pub(super) struct Reader {
    input: Input,
    offset: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A damaged offset must be reported as damage, and not as an I/O error.
        if self.offset >= self.input.len() {
            return Ok(0);
        }
        let bytes = self.input.file().read_at(buffer, self.offset).inspect_err(|error| {
            if error.kind() != io::ErrorKind::Interrupted {
                self.input.0.system_error.get_or_init(|| explain(error));
            }
        })?;
        self.offset += bytes as u64;
        Ok(bytes)
    }
}
