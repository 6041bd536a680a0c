//! How much data a batch really holds, and cutting it to size.
//!
//! A slice keeps its whole buffer alive, and views may share bytes. Neither matters here: what
//! counts is the size that the rows have once they are copied.

use arrow::array::{Array, ArrayRef, AsArray, OffsetSizeTrait, RecordBatch};
use arrow::datatypes::DataType;

use memweir::spill::{OperatorContext, Phase, Record};

use crate::error::{Outcome, Result};
use crate::plan::Port;
use crate::resources::Resources;

fn view_lengths(column: &dyn Array) -> Option<impl Iterator<Item = usize>> {
    let views = column.as_string_view_opt().map(|array| array.views());
    let views = views.or_else(|| column.as_binary_view_opt().map(|array| array.views()))?;
    Some(views.iter().map(|&view| view as u32 as usize))
}

fn column_bytes(column: &dyn Array) -> usize {
    fn list_bytes<O: OffsetSizeTrait>(offsets: &[O], values: &dyn Array) -> usize {
        let (first, last) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        size_of_val(offsets) + column_bytes(&values.slice(first, last - first))
    }
    if let Some(width) = column.data_type().primitive_width() {
        return width * column.len();
    }
    if let Some(lengths) = view_lengths(column) {
        return lengths.sum::<usize>() + 4 * column.len();
    }
    match column.data_type() {
        DataType::List(_) => {
            list_bytes(column.as_list::<i32>().offsets(), column.as_list::<i32>().values())
        }
        DataType::LargeList(_) => {
            list_bytes(column.as_list::<i64>().offsets(), column.as_list::<i64>().values())
        }
        DataType::Map(..) => list_bytes(column.as_map().offsets(), column.as_map().entries()),
        DataType::FixedSizeList(..) => column_bytes(column.as_fixed_size_list().values()),
        DataType::Struct(_) => live_bytes(column.as_struct().columns()),
        DataType::Dictionary(..) => {
            let values = column.as_any_dictionary().values();
            column_bytes(values).div_ceil(values.len().max(1)) * column.len()
        }
        _ => column
            .to_data()
            .get_slice_memory_size()
            .unwrap_or_else(|_| column.get_buffer_memory_size()),
    }
}

pub(crate) fn live_bytes(columns: &[ArrayRef]) -> usize {
    columns.iter().map(|column| column_bytes(column)).sum()
}

/// About the most that one more copy of any one row takes.
pub(crate) fn widest_row_bytes(columns: &[ArrayRef]) -> usize {
    let widest = |column: &ArrayRef| match column.data_type() {
        // A copy of a view shares its bytes, but whoever encodes it next does not.
        data_type if super::is_bytes(data_type) => {
            let mut widest = 0;
            super::for_each_value(column, |_, value| widest = widest.max(value.len()));
            widest
        }
        _ => column_bytes(column).div_ceil(column.len().max(1)),
    };
    columns.iter().map(widest).sum()
}

/// Slices of `batch`, in order, that are each one row or within a batch's rows and bytes.
pub(crate) fn pieces(
    batch: &RecordBatch,
    resources: &Resources,
) -> impl Iterator<Item = RecordBatch> + Send + use<> {
    let (batch, most_rows, most_bytes) =
        (batch.clone(), resources.batch_rows(), resources.batch_bytes());
    let (mut start, mut guess) = (0, most_rows);
    std::iter::from_fn(move || {
        let mut rows = guess.min(batch.num_rows() - start);
        while rows > 0 {
            let piece =
                if rows == batch.num_rows() { batch.clone() } else { batch.slice(start, rows) };
            let bytes = live_bytes(piece.columns());
            if bytes <= most_bytes || rows == 1 {
                (start, guess) = (start + rows, (2 * rows).min(most_rows));
                return Some(piece);
            }
            rows = rows.div_ceil(bytes.div_ceil(most_bytes));
        }
        None
    })
}

/// Cuts `records` into batches, and gives each with its bytes.
pub(crate) fn batches_of<'a, I>(records: I, resources: &Resources) -> RecordBatches<I>
where
    I: Iterator<Item = Record<'a>>,
{
    RecordBatches {
        records,
        most_rows: resources.batch_rows(),
        most_bytes: resources.batch_bytes(),
    }
}

pub(crate) struct RecordBatches<I> {
    records: I,
    most_rows: usize,
    most_bytes: usize,
}

impl<'a, I: Iterator<Item = Record<'a>>> Iterator for RecordBatches<I> {
    type Item = (Vec<Record<'a>>, usize);

    fn next(&mut self) -> Option<Self::Item> {
        let mut record = self.records.next()?;
        let (mut batch, mut bytes) = (Vec::with_capacity(self.most_rows), 0);
        loop {
            batch.push(record);
            bytes += record.key.len() + record.value.len();
            let has_room = bytes < self.most_bytes && batch.len() < self.most_rows;
            match has_room.then(|| self.records.next()).flatten() {
                Some(next) => record = next,
                None => return Some((batch, bytes)),
            }
        }
    }
}

/// Builds batches of `records` with `decode`, each under a reservation, and sends them on.
pub(crate) async fn send_records<'a>(
    port: &mut Port,
    context: &OperatorContext,
    resources: &Resources,
    records: impl Iterator<Item = Record<'a>>,
    decode: impl Fn(&[Record<'a>]) -> Result<RecordBatch>,
) -> Outcome {
    for (chunk, bytes) in batches_of(records, resources) {
        let room = context.reserve(|| 2 * bytes).await?;
        let batch = context.timed(Phase::Recover, || decode(&chunk))?;
        drop((room, chunk));
        port.send(batch).await;
    }
    Ok(())
}
