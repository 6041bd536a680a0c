//! Joins small batches, such as those of a selective join, into larger ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;

use crate::error::OperatorError;
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::size::range_bytes;
use crate::rows::{cast_children, live_bytes};

/// What an array may take besides its rows and still be compact.
const ARRAY_BYTES: usize = 512;

impl Flow {
    /// Joins batches that have under a quarter of the usual size, and keeps the order of rows. It
    /// is for a consumer that pays much for each batch, and wants them all.
    pub fn coalesce(self) -> Flow {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let step = Step::new("coalesce", 3 * resources.batch_bytes(), 0, move |context| {
            Operator::new(&context.clone(), async move |mut port: Port| {
                let mut coalescer = Coalescer::new(resources.batch_rows(), resources.batch_bytes());
                while let Some(batch) = port.recv().await {
                    let room = context.reserve(|| resources.batch_bytes()).await?;
                    let ready = coalescer.push(batch).map_err(OperatorError::Arrow)?;
                    drop(room);
                    for batch in ready {
                        port.send(batch).await;
                    }
                }
                if let Some(rest) = coalescer.flush().map_err(OperatorError::Arrow)? {
                    port.send(rest).await;
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }
}

/// Joins batches that have under a quarter of both a number of rows and a number of bytes, until they
/// have half of either. Other batches pass as they are.
#[derive(Debug)]
pub struct Coalescer {
    most_rows: usize,
    most_bytes: usize,
    batches: Vec<RecordBatch>,
    rows: usize,
    /// With what their arrays and buffers take besides their rows.
    bytes: usize,
}

impl Coalescer {
    /// A coalescer that holds nothing.
    pub fn new(most_rows: usize, most_bytes: usize) -> Self {
        Self { most_rows, most_bytes, batches: Vec::new(), rows: 0, bytes: 0 }
    }

    /// Adds `batch`, and returns the batches that are ready, in order.
    pub fn push(&mut self, batch: RecordBatch) -> Result<Vec<RecordBatch>, ArrowError> {
        if batch.num_rows() == 0 {
            return Ok(Vec::new());
        }
        if !self.is_small(&batch) {
            return Ok(self.flush()?.into_iter().chain([batch]).collect());
        }
        self.hold(compact(&batch)?);
        if self.rows < self.most_rows / 2 && self.bytes < self.most_bytes / 2 {
            return Ok(Vec::new());
        }
        let Some(joined) = self.flush()? else { return Ok(Vec::new()) };
        // Many tiny batches reach the bytes by their overhead alone. A dictionary does not shrink.
        if !self.is_small(&joined) || joined.get_array_memory_size() > self.most_bytes / 2 {
            return Ok(vec![joined]);
        }
        self.hold(joined);
        Ok(Vec::new())
    }

    /// All rows that it holds.
    pub fn flush(&mut self) -> Result<Option<RecordBatch>, ArrowError> {
        let batches = std::mem::take(&mut self.batches);
        (self.rows, self.bytes) = (0, 0);
        batches.first().map(|first| concat_batches(first.schema_ref(), &batches)).transpose()
    }

    fn is_small(&self, batch: &RecordBatch) -> bool {
        batch.num_rows() < self.most_rows / 4 && live_bytes(batch.columns()) < self.most_bytes / 4
    }

    fn hold(&mut self, batch: RecordBatch) {
        self.rows += batch.num_rows();
        // Views that share their bytes are larger to the next operator than they are here.
        self.bytes += batch.get_array_memory_size().max(live_bytes(batch.columns()));
        self.batches.push(batch);
    }
}

/// `batch` with a copy of each column that keeps over twice its own bytes alive, as a slice or a few
/// views of a large buffer do.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().map(compact_column).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}

fn compact_column(column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let view_bytes = match column.data_type() {
        DataType::Utf8View | DataType::BinaryView => size_of::<u128>() * column.len(),
        _ => 0,
    };
    let own_bytes = view_bytes + range_bytes(column, 0..column.len());
    if column.get_array_memory_size() <= 2 * own_bytes + ARRAY_BYTES {
        return Ok(Arc::clone(column));
    }
    let copy = || take(column, &UInt32Array::from_iter_values(0..column.len() as u32), None);
    match column.data_type() {
        // Where all values are inline, `gc` alone keeps the old views.
        DataType::Utf8View => Ok(Arc::new(copy()?.as_string_view().gc())),
        DataType::BinaryView => Ok(Arc::new(copy()?.as_binary_view().gc())),
        DataType::Dictionary(..) | DataType::RunEndEncoded(..) => copy(),
        nested if nested.is_nested() => {
            cast_children(column, nested, |child, _| compact_column(child))
        }
        _ => copy(),
    }
}
