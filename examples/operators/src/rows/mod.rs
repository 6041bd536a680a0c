//! Conversions between Arrow's columns and the byte rows that are hashed, sorted and spilled.

mod cast;
mod codec;
mod column;
mod encoded;
mod key;
mod nested;
pub(crate) mod size;
mod sort_key;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{FieldRef, SchemaRef};
pub(crate) use cast::cast_children;
pub use cast::cast_exactly;
pub(crate) use codec::RowCodec;
pub(crate) use column::{
    build_bytes, build_fixed, fixed_values, for_each_value, is_bytes, with_bytes,
};
pub(crate) use encoded::{Encoded, read_varint};
pub(crate) use key::{canonical, common_type, is_exact_key};
pub use nested::{expanded_type, map_leaves};
pub use size::row_bytes;
pub(crate) use size::{
    batches_of, live_bytes, null_row_bytes, pieces, send_pieces, send_records, widest_row_bytes,
};
pub use sort_key::SortKey;
pub(crate) use sort_key::{EncodedKeys, SortCodec};

use crate::error::Result;

/// A batch that keeps its row count even if it has no columns.
pub(crate) fn make_batch(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns, &options)?)
}

pub(crate) fn pick<T: Clone>(items: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| items[index].clone()).collect()
}

pub(crate) fn nullable(field: &FieldRef) -> FieldRef {
    Arc::new(field.as_ref().clone().with_nullable(true))
}

/// Where a record keeps each output column, so that a key is not stored a second time.
#[derive(Debug)]
pub(crate) struct Placement {
    /// The input columns that go into a record's value.
    pub(crate) value_columns: Vec<usize>,
    /// For each output, its number among the keys or among the values.
    sources: Vec<Result<usize, usize>>,
}

impl Placement {
    /// `key_of` finds the key from which an input column can be rebuilt exactly, if there is one.
    pub(crate) fn new(
        outputs: impl Iterator<Item = usize>,
        key_of: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let mut value_columns = Vec::new();
        let source = |column| {
            key_of(column).ok_or_else(|| {
                value_columns.push(column);
                value_columns.len() - 1
            })
        };
        Self { sources: outputs.map(source).collect(), value_columns }
    }

    pub(crate) fn uses_keys(&self) -> bool {
        self.sources.iter().any(Result::is_ok)
    }

    pub(crate) fn assemble(&self, keys: &[ArrayRef], values: &[ArrayRef]) -> Vec<ArrayRef> {
        let column = |source: &Result<usize, usize>| {
            Arc::clone(source.map_or_else(|value| &values[value], |key| &keys[key]))
        };
        self.sources.iter().map(column).collect()
    }
}
