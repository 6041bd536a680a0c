//! Brings back the dictionaries and runs that a flow has expanded.

use std::ops::Range;

use datafusion::arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::common::Result;
use memweir_operators::cast_exactly;

/// Gives `consume` those `rows` of each column, as the type beside it. They come in several pieces if
/// the keys of a dictionary cannot number all their values.
pub(super) fn for_each_piece(
    columns: &[(&ArrayRef, &DataType)],
    rows: Range<usize>,
    consume: &mut dyn FnMut(Vec<ArrayRef>, Range<usize>) -> Result<()>,
) -> Result<()> {
    let restored = columns.iter().map(|&(column, to)| match rows.len() == column.len() {
        true => cast_exactly(column, to),
        false => cast_exactly(&column.slice(rows.start, rows.len()), to),
    });
    match restored.collect() {
        Err(ArrowError::DictionaryKeyOverflowError | ArrowError::RunEndIndexOverflowError)
            if rows.len() > 1 =>
        {
            let middle = rows.start.midpoint(rows.end);
            for_each_piece(columns, rows.start..middle, consume)?;
            for_each_piece(columns, middle..rows.end, consume)
        }
        restored => consume(restored?, rows),
    }
}

/// Batches of `schema` with the `rows` of `columns`.
pub(super) fn batches<'a>(
    schema: &'a SchemaRef,
    columns: impl IntoIterator<Item = &'a ArrayRef>,
    rows: usize,
) -> Result<Vec<RecordBatch>> {
    let types = schema.fields().iter().map(|field| field.data_type());
    let mut batches = Vec::new();
    for_each_piece(
        &Vec::from_iter(columns.into_iter().zip(types)),
        0..rows,
        &mut |columns, rows| {
            let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
            batches.push(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?);
            Ok(())
        },
    )?;
    Ok(batches)
}
