//! Formats of which nothing is known but that they take a batch size, such as Avro or a host's own.
//!
//! A second read need not give the same rows, so the batch size cannot change within a file. It is
//! small enough for long rows from the start, and batches that turn out small are joined.

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use futures::TryStreamExt;
use memweir_operators::batches::{Coalescer, live_bytes};
use memweir_operators::expanded_type;

use super::budget::{Emitter, Partition, reserve};
use crate::exec::stateless::expansion::fixed_width;

/// A batch of rows this long takes what a partition may fetch at once.
const LONG_ROW_BYTES: usize = 64 << 10;

pub(super) async fn read(scan: &Partition, file: PartitionedFile, out: &mut Emitter) -> Result<()> {
    let Partition { config, store, budget, batch_rows, .. } = scan;
    let schema = config.projected_schema()?;
    let row_bytes = row_bytes(&schema);
    let rows = (budget.fetch_bytes / row_bytes.max(1)).clamp(1, *batch_rows);
    let mut batches = scan.open(&*config.file_source, Arc::clone(store), file, rows)?;
    // The values of several dictionaries may be more than their keys can number.
    let is_plain =
        schema.fields().iter().all(|it| expanded_type(it.data_type()) == *it.data_type());
    let mut coalescer =
        Coalescer::new(if is_plain { *batch_rows } else { 0 }, budget.batch_bytes());
    let mut largest_bytes = (rows * row_bytes).min(budget.batch_bytes());
    loop {
        // A decoder's buffers may double as they grow.
        let room = reserve(2 * largest_bytes).await?;
        let Some(batch) = batches.try_next().await? else { break };
        // A batch of another size may well be the only one, or the last.
        if batch.num_rows() == rows {
            largest_bytes = largest_bytes.max(live_bytes(batch.columns()));
        }
        let ready = coalescer.push(batch)?;
        drop(room);
        for batch in ready {
            out.emit(batch).await;
        }
    }
    if let Some(rest) = coalescer.flush()? {
        out.emit(rest).await;
    }
    Ok(())
}

/// The width of the columns that have a fixed one, and that of a long row if there are others.
fn row_bytes(schema: &Schema) -> usize {
    let widths = schema.fields().iter().map(|field| fixed_width(field.data_type()));
    let is_fixed = widths.clone().all(|width| width.is_some());
    widths.flatten().sum::<usize>() + if is_fixed { 0 } else { LONG_ROW_BYTES }
}
