//! Records whose keys sort, as bytes, in the order that was asked for.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use memweir::spill::Record;

use super::{Encoded, Placement, RowCodec, canonical, is_exact_key, make_batch, pick};
use crate::error::{OperatorError, Result, column_index};

/// One column of a sort order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SortKey {
    /// The column's name.
    pub column: String,
    /// Largest first.
    pub descending: bool,
    /// NULLs come before the values, whichever way those run. By default they come last.
    pub nulls_first: bool,
}

impl SortKey {
    /// Smallest first, NULLs last.
    pub fn ascending(column: impl Into<String>) -> Self {
        Self { column: column.into(), descending: false, nulls_first: false }
    }

    /// Largest first, NULLs last.
    pub fn descending(column: impl Into<String>) -> Self {
        Self { descending: true, ..Self::ascending(column) }
    }
}

#[derive(Debug)]
pub(crate) struct SortCodec {
    schema: SchemaRef,
    key_columns: Vec<usize>,
    keys: RowConverter,
    placement: Placement,
    values: RowCodec,
}

impl SortCodec {
    pub(crate) fn new(schema: &SchemaRef, order: &[SortKey]) -> Result<Self> {
        if order.is_empty() {
            return Err(OperatorError::InvalidPlan("a sort needs at least one key"));
        }
        let (mut key_columns, mut sort_fields) = (Vec::new(), Vec::new());
        for &SortKey { ref column, descending, nulls_first } in order {
            let index = column_index(schema, column)?;
            let data_type = schema.field(index).data_type().clone();
            key_columns.push(index);
            sort_fields.push(SortField::new_with_options(
                data_type,
                SortOptions { descending, nulls_first },
            ));
        }
        // A float's key has lost the sign of its zero and the bits of its NaN.
        let key_of = |column| {
            key_columns
                .iter()
                .position(|&key| key == column && is_exact_key(schema.field(key).data_type()))
        };
        let placement = Placement::new(0..schema.fields().len(), key_of);
        let values = RowCodec::new(&pick(schema.fields(), &placement.value_columns), 0)?;
        Ok(Self {
            schema: Arc::clone(schema),
            key_columns,
            keys: RowConverter::new(sort_fields)?,
            placement,
            values,
        })
    }

    pub(crate) fn encode_keys(&self, batch: &RecordBatch) -> Result<Rows> {
        let columns: Vec<ArrayRef> = self
            .key_columns
            .iter()
            .map(|&index| canonical(batch.column(index)))
            .collect::<Result<_>>()?;
        Ok(self.keys.convert_columns(&columns)?)
    }

    pub(crate) fn encode_values(&self, batch: &RecordBatch, out: &mut Encoded) -> Result<()> {
        self.values.encode(
            &pick(batch.columns(), &self.placement.value_columns),
            batch.num_rows(),
            out,
        )
    }

    /// The first column of `key`, in its canonical form.
    pub(crate) fn decode_first_key(&self, key: &[u8]) -> Result<ArrayRef> {
        Ok(self.keys.convert_rows([self.keys.parser().parse(key)])?.swap_remove(0))
    }

    pub(crate) fn decode(&self, records: &[Record<'_>]) -> Result<RecordBatch> {
        let parser = self.keys.parser();
        let keys = match self.placement.uses_keys() {
            true => {
                self.keys.convert_rows(records.iter().map(|record| parser.parse(record.key)))?
            }
            false => Vec::new(),
        };
        let values =
            self.values.decode(&records.iter().map(|record| record.value).collect::<Vec<_>>())?;
        make_batch(&self.schema, self.placement.assemble(&keys, &values), records.len())
    }
}
