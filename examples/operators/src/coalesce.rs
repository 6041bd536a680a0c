//! Joins small batches, such as those of a selective join, into larger ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take};
use arrow::datatypes::DataType;

use crate::error::Result;
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{live_bytes, make_batch};

impl Flow {
    /// Joins batches that have under a quarter of the usual size, and keeps the order of rows. It
    /// is for a consumer that pays much for each batch, and wants them all.
    pub fn coalesce(self) -> Flow {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let step = Step::new("coalesce", 3 * resources.batch_bytes(), 0, move |context| {
            Operator::new(&context.clone(), async move |mut port: Port| {
                let mut held = Held::default();
                while let Some(batch) = port.recv().await {
                    if !is_small(&batch, &resources) {
                        if let Some(earlier) = held.take()? {
                            port.send(earlier).await;
                        }
                        port.send(batch).await;
                        continue;
                    }
                    let room = context.reserve(|| resources.batch_bytes()).await?;
                    let full = held.add(batch, &resources)?;
                    drop(room);
                    if let Some(full) = full {
                        port.send(full).await;
                    }
                }
                if let Some(rest) = held.take()? {
                    port.send(rest).await;
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }
}

fn is_small(batch: &RecordBatch, resources: &Resources) -> bool {
    batch.num_rows() < resources.batch_rows() / 4
        && live_bytes(batch.columns()) < resources.batch_bytes() / 4
}

#[derive(Default)]
struct Held {
    batches: Vec<RecordBatch>,
    rows: usize,
    /// With what their arrays and buffers take besides their rows.
    bytes: usize,
}

impl Held {
    /// Returns all that it held, once that is no longer small.
    fn add(&mut self, batch: RecordBatch, resources: &Resources) -> Result<Option<RecordBatch>> {
        self.push(copy_of(&batch)?);
        if self.rows < resources.batch_rows() / 2 && self.bytes < resources.batch_bytes() / 2 {
            return Ok(None);
        }
        let Some(joined) = self.take()? else { return Ok(None) };
        // Views inside a nested column can keep more alive than their rows.
        if !is_small(&joined, resources) || joined.get_array_memory_size() > resources.batch_bytes()
        {
            return Ok(Some(joined));
        }
        self.push(copy_of(&joined)?);
        Ok(None)
    }

    fn push(&mut self, batch: RecordBatch) {
        self.rows += batch.num_rows();
        self.bytes += batch.get_array_memory_size();
        self.batches.push(batch);
    }

    fn take(&mut self) -> Result<Option<RecordBatch>> {
        let batches = std::mem::take(self).batches;
        Ok(batches.first().map(|first| concat_batches(first.schema_ref(), &batches)).transpose()?)
    }
}

/// A slice, or a few views, would otherwise keep whole buffers alive.
fn copy_of(batch: &RecordBatch) -> Result<RecordBatch> {
    let all = UInt32Array::from_iter_values(0..batch.num_rows() as u32);
    let columns = batch.columns().iter().map(|column| match column.data_type() {
        DataType::Utf8View => Ok(Arc::new(column.as_string_view().gc()) as ArrayRef),
        DataType::BinaryView => Ok(Arc::new(column.as_binary_view().gc()) as ArrayRef),
        _ => take(column, &all, None),
    });
    make_batch(batch.schema_ref(), columns.collect::<Result<_, _>>()?, batch.num_rows())
}
