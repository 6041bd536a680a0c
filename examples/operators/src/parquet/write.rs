//! Writes a flow to one Parquet file, which appears whole or not at all.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir::Lock;
use memweir::spill::OperatorContext;
use parquet_rs::arrow::arrow_writer::{
    ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet_rs::errors::ParquetError;
use parquet_rs::file::writer::SerializedFileWriter;

use super::cannot_write;
use super::partial::PartialFile;
use super::writer::{COLUMN_BYTES, Format, LEAST_CHUNK_BYTES};
use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::live_bytes;

const LARGEST_ROW_GROUP_BYTES: usize = 64 << 20;
const LARGEST_ROW_GROUP_ROWS: usize = 1 << 20;

/// A file that is being written, and has no name yet. Dropping it leaves nothing behind.
pub struct ParquetOutput {
    sink: Arc<Sink>,
    partial: PartialFile,
}

struct Sink {
    format: Format,
    /// The file and its row count. `None` once it is closed.
    file: Lock<Option<(SerializedFileWriter<File>, u64)>>,
    encoders: ArrowRowGroupWriterFactory,
    row_group_bytes: usize,
}

impl Flow {
    /// Ends the flow in a Parquet file, compressed with Snappy. Once the plan has run, call
    /// [`commit`](ParquetOutput::commit); until then a file at `path` stays as it is.
    ///
    /// A name that repeats gets `_1`, `_2` and so on. A column that Parquet cannot hold exactly is
    /// refused by name.
    ///
    /// Each driver encodes row groups of its own, and ends one when it fills the driver's minimum:
    /// an eighth of its memory, and about 150 KiB for each column. The footer takes about 1 KiB
    /// for each column of each row group besides. The rows of a sorted flow stay in order.
    pub fn write_parquet(self, path: impl AsRef<Path>) -> Result<ParquetOutput> {
        let (format, resources) = (Format::new(path.as_ref(), &self.schema)?, self.resources());
        let columns = format.parquet.num_columns();
        let row_group_bytes = (resources.driver_bytes() / 8)
            .max(columns * LEAST_CHUNK_BYTES)
            .clamp(resources.scratch_bytes(), LARGEST_ROW_GROUP_BYTES);
        let (writer, partial) = format.create(format.properties(row_group_bytes))?;
        let (file, encoders) =
            writer.into_serialized_writer().map_err(|error| format.failed(error))?;
        let sink =
            Arc::new(Sink { format, file: Lock::new(Some((file, 0))), encoders, row_group_bytes });

        let minimum_bytes = row_group_bytes
            + row_group_bytes / 2
            + columns * COLUMN_BYTES
            + resources.batch_bytes();
        let output = ParquetOutput { sink: Arc::clone(&sink), partial };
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
            let batch = self.format.store(&batch)?;
            if rows == 0 {
                // The row group's index matters only for encryption.
                encoders = self
                    .encoders
                    .create_column_writers(0)
                    .map_err(|error| self.format.failed(error))?;
            }
            Self::encode(&batch, &mut encoders).map_err(|error| self.format.failed(error))?;
            if rows == 0 {
                // Some encoders take their buffers only with the first value.
                empty_bytes = held_bytes(&encoders).min(encoders.len() * COLUMN_BYTES);
            }
            rows += batch.num_rows();
            if held_bytes(&encoders) >= empty_bytes + self.row_group_bytes
                || rows >= LARGEST_ROW_GROUP_ROWS
            {
                self.append(std::mem::take(&mut encoders), std::mem::take(&mut rows))
                    .map_err(|error| self.format.failed(error))?;
            }
        }
        Ok(self.append(encoders, rows).map_err(|error| self.format.failed(error))?)
    }

    fn encode(batch: &RecordBatch, encoders: &mut [ArrowColumnWriter]) -> Result<(), ParquetError> {
        let mut encoders = encoders.iter_mut();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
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
        let format = &self.sink.format;
        let open = self.sink.file.lock().take();
        let (mut file, rows) =
            open.ok_or_else(|| cannot_write(&format.path, "it is closed already"))?;
        file.finish().map_err(|error| format.failed(error))?;
        self.partial.commit(file.inner()).map_err(|error| format.failed(error))?;
        Ok(rows)
    }
}

impl fmt::Debug for ParquetOutput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParquetOutput")
            .field("path", &self.sink.format.path)
            .finish_non_exhaustive()
    }
}
