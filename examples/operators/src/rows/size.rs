//! How much data a batch really holds, and cutting it to size.
//!
//! A slice keeps its whole buffer alive, and views may share bytes. Neither matters here: what
//! counts is the size that the rows have once they are copied.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericListViewArray, OffsetSizeTrait, RecordBatch, RunArray,
    new_null_array,
};
use arrow::array::{downcast_dictionary_array, downcast_run_array};
use arrow::datatypes::{DataType, FieldRef, RunEndIndexType};
use memweir::spill::{OperatorContext, Phase, Record};

use crate::error::{Outcome, Result};
use crate::plan::Port;
use crate::resources::Resources;

/// What Arrow's row format adds to each value inside a nested one, which exceeds a small value.
const ELEMENT_BYTES: usize = 12;

/// The bytes of `rows` of a column. It looks at no other rows, however much they share.
pub fn range_bytes(column: &dyn Array, rows: Range<usize>) -> usize {
    fn span<O: OffsetSizeTrait>(offsets: &[O], rows: &Range<usize>) -> Range<usize> {
        offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
    }
    fn view_bytes(views: &[u128]) -> usize {
        views.iter().map(|&view| 4 + view as u32 as usize).sum()
    }
    let count = rows.len();
    if let Some(width) = column.data_type().primitive_width() {
        return width * count;
    }
    match *column.data_type() {
        DataType::Utf8 => 4 * count + span(column.as_string::<i32>().offsets(), &rows).len(),
        DataType::Binary => 4 * count + span(column.as_binary::<i32>().offsets(), &rows).len(),
        DataType::LargeUtf8 => 8 * count + span(column.as_string::<i64>().offsets(), &rows).len(),
        DataType::LargeBinary => 8 * count + span(column.as_binary::<i64>().offsets(), &rows).len(),
        DataType::Utf8View => view_bytes(&column.as_string_view().views()[rows]),
        DataType::BinaryView => view_bytes(&column.as_binary_view().views()[rows]),
        DataType::FixedSizeBinary(width) => width as usize * count,
        DataType::List(_) => {
            let list = column.as_list::<i32>();
            4 * count + element_bytes(list.values(), span(list.offsets(), &rows))
        }
        DataType::LargeList(_) => {
            let list = column.as_list::<i64>();
            8 * count + element_bytes(list.values(), span(list.offsets(), &rows))
        }
        DataType::Map(..) => {
            let map = column.as_map();
            4 * count + element_bytes(map.entries(), span(map.offsets(), &rows))
        }
        DataType::ListView(_) => list_view_bytes(column.as_list_view::<i32>(), rows),
        DataType::LargeListView(_) => list_view_bytes(column.as_list_view::<i64>(), rows),
        DataType::FixedSizeList(_, length) => {
            let elements = rows.start * length as usize..rows.end * length as usize;
            count + element_bytes(column.as_fixed_size_list().values(), elements)
        }
        DataType::Struct(_) => {
            let fields = column.as_struct().columns().iter();
            count + fields.map(|field| element_bytes(field, rows.clone())).sum::<usize>()
        }
        DataType::Union(..) => {
            let union = column.as_union();
            let value = |row| (union.child(union.type_id(row)), union.value_offset(row));
            rows.map(value).map(|(child, at)| element_bytes(child, at..at + 1)).sum()
        }
        DataType::Dictionary(..) => downcast_dictionary_array!(
            column => {
                let value_bytes = |key: usize| range_bytes(column.values(), key..key + 1);
                let null_bytes = column.values().data_type().primitive_width().unwrap_or(8);
                rows.map(|row| column.key(row).map_or(null_bytes, value_bytes)).sum()
            }
            _ => count
        ),
        DataType::RunEndEncoded(..) => downcast_run_array!(
            column => run_bytes(column, rows),
            _ => count
        ),
        // A boolean takes a byte in a row.
        _ => count,
    }
}

fn element_bytes(values: &dyn Array, elements: Range<usize>) -> usize {
    ELEMENT_BYTES * elements.len() + range_bytes(values, elements)
}

fn list_view_bytes<O: OffsetSizeTrait>(
    list: &GenericListViewArray<O>,
    rows: Range<usize>,
) -> usize {
    let row_bytes = |row: usize| {
        let start = list.offsets()[row].as_usize();
        2 * size_of::<O>()
            + element_bytes(list.values(), start..start + list.sizes()[row].as_usize())
    };
    rows.map(row_bytes).sum()
}

fn run_bytes<R: RunEndIndexType>(runs: &RunArray<R>, rows: Range<usize>) -> usize {
    rows.map(|row| runs.get_physical_index(row))
        .map(|at| range_bytes(runs.values(), at..at + 1))
        .sum()
}

/// The bytes that `columns` take once they are copied.
pub fn live_bytes(columns: &[ArrayRef]) -> usize {
    columns.iter().map(|column| range_bytes(column, 0..column.len())).sum()
}

/// What a row takes that is NULL in all of `fields`.
pub(crate) fn null_row_bytes(fields: &[FieldRef]) -> usize {
    fields.iter().map(|field| range_bytes(&new_null_array(field.data_type(), 1), 0..1)).sum()
}

/// About the most that one more copy of any one row takes.
pub(crate) fn widest_row_bytes(columns: &[ArrayRef]) -> usize {
    let widest = |column: &ArrayRef| match column.data_type() {
        // A copy of a view shares its bytes, but encoding it copies them.
        data_type if super::is_bytes(data_type) => {
            let mut widest = 0;
            super::for_each_value(column, |_, value| widest = widest.max(value.len()));
            widest
        }
        data_type => data_type.primitive_width().unwrap_or_else(|| {
            (0..column.len()).map(|row| range_bytes(column, row..row + 1)).max().unwrap_or(0)
        }),
    };
    columns.iter().map(widest).sum()
}

/// A number of rows up to `most_rows` whose bytes are within `most_bytes`, or else one row, and those
/// bytes. `bytes_of` gives the bytes of the first so many rows.
pub fn fit_rows(
    most_rows: usize,
    most_bytes: usize,
    mut bytes_of: impl FnMut(usize) -> usize,
) -> (usize, usize) {
    let mut rows = most_rows;
    loop {
        let bytes = bytes_of(rows);
        if bytes <= most_bytes || rows <= 1 {
            return (rows, bytes);
        }
        // One long row further on says little about those before it, so no step is over 16-fold.
        rows = rows.div_ceil(bytes.div_ceil(most_bytes.max(1)).min(16));
    }
}

/// Slices of `batch`, in order, that are each one row or within `most_rows` and `most_bytes`.
pub fn cut(
    batch: &RecordBatch,
    most_rows: usize,
    most_bytes: usize,
) -> impl Iterator<Item = RecordBatch> + Send + use<> {
    let (batch, mut start, mut guess) = (batch.clone(), 0, most_rows.max(1));
    std::iter::from_fn(move || {
        let (rows, _) = fit_rows(guess.min(batch.num_rows() - start), most_bytes, |rows| {
            batch.columns().iter().map(|column| range_bytes(column, start..start + rows)).sum()
        });
        let piece = (rows > 0).then(|| match rows == batch.num_rows() {
            true => batch.clone(),
            false => batch.slice(start, rows),
        })?;
        (start, guess) = (start + rows, (2 * rows).min(most_rows.max(1)));
        Some(piece)
    })
}

/// `batch`, [`cut`] to the rows and bytes of a plan's batches.
pub(crate) fn pieces(
    batch: &RecordBatch,
    resources: &Resources,
) -> impl Iterator<Item = RecordBatch> + Send + use<> {
    cut(batch, resources.batch_rows(), resources.batch_bytes())
}

/// Sends `batch` on in [`pieces`], because the next operator's minimum allows for no more.
pub(crate) async fn send_pieces(port: &mut Port, batch: RecordBatch, resources: &Resources) {
    let pieces = pieces(&batch, resources);
    drop(batch);
    for piece in pieces {
        port.send(piece).await;
    }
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
        send_pieces(port, batch, resources).await;
    }
    Ok(())
}
