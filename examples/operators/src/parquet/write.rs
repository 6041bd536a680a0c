//! Writes a flow to one Parquet file, which appears whole or not at all.

use std::fmt::{self, Display};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use memweir::spill::OperatorContext;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use tempfile::TempPath;

use crate::error::{OperatorError, Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::live_bytes;
use memweir::Lock;

const LARGEST_ROW_GROUP_BYTES: usize = 64 << 20;
const LARGEST_ROW_GROUP_ROWS: usize = 1 << 20;

/// Each chunk leaves its description in memory until the end, so chunks must not be tiny.
const LEAST_CHUNK_BYTES: usize = 16 << 10;

/// What an encoder holds for a column, however few values it has seen.
const COLUMN_BYTES: usize = 128 << 10;

/// A file that is being written under a temporary name. Dropping it leaves nothing behind.
pub struct ParquetOutput {
    sink: Arc<Sink>,
    temporary: TempPath,
}

struct Sink {
    path: PathBuf,
    schema: SchemaRef,
    /// With the number of rows in it. `None` once it is closed.
    file: Lock<Option<(SerializedFileWriter<File>, u64)>>,
    encoders: ArrowRowGroupWriterFactory,
    row_group_bytes: usize,
}

fn cannot_write(path: &Path, problem: impl Display) -> OperatorError {
    OperatorError::Write { path: path.to_owned(), problem: problem.to_string() }
}

fn failed(path: &Path, error: ParquetError) -> OperatorError {
    match error {
        ParquetError::External(cause) => cannot_write(path, cause),
        error => cannot_write(path, error),
    }
}

impl Flow {
    /// Ends the flow in a Parquet file, compressed with Snappy. Once the plan has run, call
    /// [`commit`](ParquetOutput::commit); until then a file at `path` stays as it is.
    ///
    /// Each driver encodes row groups of its own, and ends one when it fills the driver's minimum:
    /// an eighth of its memory, and about 150 KiB for each column. The footer takes about 1 KiB
    /// for each column of each row group besides. The rows of a sorted flow stay in order.
    pub fn write_parquet(self, path: impl AsRef<Path>) -> Result<ParquetOutput> {
        let (given, resources) = (path.as_ref(), self.resources());
        // Following a link replaces the file that it points to, and keeps the link.
        let path = fs::canonicalize(given).unwrap_or_else(|_| given.to_owned());
        let existing = fs::metadata(&path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(cannot_write(given, "it exists, and is not a regular file"));
        }
        let permissions = existing
            .map_or_else(|| Permissions::from_mode(0o666), |existing| existing.permissions());
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let temporary = tempfile::Builder::new()
            .prefix(".partial-")
            .permissions(permissions)
            .tempfile_in(folder);
        let (file, temporary) =
            temporary.map_err(|error| cannot_write(given, error.kind()))?.into_parts();

        let columns = ArrowSchemaConverter::new()
            .convert(&self.schema)
            .map_err(|error| failed(given, error))?
            .num_columns();
        let row_group_bytes = (resources.driver_bytes() / 8)
            .max(columns * LEAST_CHUNK_BYTES)
            .clamp(resources.scratch_bytes(), LARGEST_ROW_GROUP_BYTES);
        let page_bytes = (row_group_bytes / (8 * columns.max(1))).clamp(8 << 10, 1 << 20);
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_data_page_size_limit(page_bytes)
            .set_dictionary_page_size_limit(page_bytes)
            // Indexes of pages would stay in memory until the end, and grow with the file.
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let writer = ArrowWriter::try_new(file, Arc::clone(&self.schema), Some(properties.build()));
        let (file, encoders) = writer
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(|error| failed(given, error))?;
        let sink = Arc::new(Sink {
            path,
            schema: Arc::clone(&self.schema),
            file: Lock::new(Some((file, 0))),
            encoders,
            row_group_bytes,
        });

        let minimum_bytes = row_group_bytes
            + row_group_bytes / 2
            + columns * COLUMN_BYTES
            + resources.batch_bytes();
        let output = ParquetOutput { sink: Arc::clone(&sink), temporary };
        self.end(Step::new("write", minimum_bytes, 0, move |context| {
            let sink = Arc::clone(&sink);
            Operator::new(&context.clone(), async move |port: Port| {
                sink.consume(port, &context).await
            })
        }));
        Ok(output)
    }
}

impl Sink {
    async fn consume(&self, mut port: Port, context: &OperatorContext) -> Outcome {
        let (mut encoders, mut rows, mut empty_bytes) = (Vec::new(), 0, 0);
        let held_bytes = |encoders: &[ArrowColumnWriter]| {
            encoders.iter().map(ArrowColumnWriter::memory_size).sum::<usize>()
        };
        while let Some(batch) = port.recv().await {
            let _room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
            if rows == 0 {
                // The number only matters for encryption.
                encoders = self
                    .encoders
                    .create_column_writers(0)
                    .map_err(|error| failed(&self.path, error))?;
            }
            self.encode(&batch, &mut encoders).map_err(|error| failed(&self.path, error))?;
            if rows == 0 {
                // Some encoders take their buffers only with the first value.
                empty_bytes = held_bytes(&encoders).min(encoders.len() * COLUMN_BYTES);
            }
            rows += batch.num_rows();
            if held_bytes(&encoders) >= empty_bytes + self.row_group_bytes
                || rows >= LARGEST_ROW_GROUP_ROWS
            {
                self.append(std::mem::take(&mut encoders), std::mem::take(&mut rows))
                    .map_err(|error| failed(&self.path, error))?;
            }
        }
        Ok(self.append(encoders, rows).map_err(|error| failed(&self.path, error))?)
    }

    fn encode(
        &self,
        batch: &RecordBatch,
        encoders: &mut [ArrowColumnWriter],
    ) -> Result<(), ParquetError> {
        let mut encoders = encoders.iter_mut();
        for (field, column) in self.schema.fields().iter().zip(batch.columns()) {
            compute_leaves(field, column)?
                .iter()
                .zip(&mut encoders)
                .try_for_each(|(leaf, encoder)| encoder.write(leaf))?;
        }
        Ok(())
    }

    fn append(&self, encoders: Vec<ArrowColumnWriter>, rows: usize) -> Result<(), ParquetError> {
        let chunks: Vec<_> =
            encoders.into_iter().map(ArrowColumnWriter::close).collect::<Result<_, _>>()?;
        let mut file = self.file.lock();
        let Some((file, total_rows)) = file.as_mut().filter(|_| rows > 0) else { return Ok(()) };
        let mut row_group = file.next_row_group()?;
        chunks.into_iter().try_for_each(|chunk| chunk.append_to_row_group(&mut row_group))?;
        *total_rows += rows as u64;
        row_group.close().map(drop)
    }
}

impl ParquetOutput {
    /// Finishes the file, flushes it to disk and gives it its name. Returns its number of rows.
    ///
    /// Call it only after every driver of the plan has succeeded.
    pub fn commit(self) -> Result<u64> {
        let path = &self.sink.path;
        let (file, rows) = self
            .sink
            .file
            .lock()
            .take()
            .ok_or_else(|| cannot_write(path, "it is closed already"))?;
        file.into_inner()
            .map_err(|error| failed(path, error))?
            .sync_all()
            .map_err(|error| cannot_write(path, error))?;
        self.temporary.persist(path).map_err(|error| cannot_write(path, error.error))?;
        Ok(rows)
    }
}

impl fmt::Debug for ParquetOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParquetOutput").field("path", &self.sink.path).finish_non_exhaustive()
    }
}
