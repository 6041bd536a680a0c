//! Records whose keys sort, as bytes, in the order that was asked for.

mod integers;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, Scalar};
use arrow::compute::SortOptions;
use arrow::compute::is_null;
use arrow::compute::kernels::cmp;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, Rows, SortField};
use integers::IntegerKeys;
use memweir::spill::{Record, RowLayout};

use super::{Encoded, Placement, RowCodec, canonical, is_bytes, is_exact_key, make_batch, pick};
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
    first_key: SortOptions,
    keys: KeyFormat,
    placement: Placement,
    values: RowCodec,
    layout: RowLayout,
}

#[derive(Debug)]
enum KeyFormat {
    Integers(IntegerKeys),
    Arrow(RowConverter),
}

/// The sort keys of one batch.
pub(crate) enum EncodedKeys {
    Fixed { width: usize, bytes: Vec<u8> },
    Arrow(Rows),
}

impl EncodedKeys {
    #[inline(always)]
    pub(crate) fn get(&self, row: usize) -> &[u8] {
        match self {
            Self::Fixed { width, bytes } => &bytes[row * width..][..*width],
            Self::Arrow(rows) => rows.row(row).data(),
        }
    }
}

impl SortCodec {
    pub(crate) fn new(schema: &SchemaRef, order: &[SortKey]) -> Result<Self> {
        let Some(&SortKey { descending, nulls_first, .. }) = order.first() else {
            return Err(OperatorError::InvalidPlan("a sort needs at least one key"));
        };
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
        let fields = key_columns.iter().map(|&index| schema.field(index));
        let (key_width, keys) = match IntegerKeys::new(fields.zip(order)) {
            Some(keys) => (Some(keys.width), KeyFormat::Integers(keys)),
            None => (None, KeyFormat::Arrow(RowConverter::new(sort_fields)?)),
        };
        Ok(Self {
            schema: Arc::clone(schema),
            key_columns,
            first_key: SortOptions { descending, nulls_first },
            keys,
            placement,
            layout: RowLayout::new(key_width, values.width()),
            values,
        })
    }

    /// The widths that all its records share.
    pub(crate) fn layout(&self) -> RowLayout {
        self.layout
    }

    /// The most that the batches of a [`KeyRange`](memweir::spill::KeyRange) of `range_bytes` take.
    /// `None` with nested columns, where a NULL of one byte can decode to any size.
    pub(crate) fn most_decoded_bytes(&self, range_bytes: usize) -> Option<usize> {
        let types = || self.schema.fields().iter().map(|field| field.data_type());
        // A row has 16 bytes of the range for its entry. An empty string has one, and 16 as a view.
        let strings = types().filter(|data_type| is_bytes(data_type)).count();
        let view_bytes = range_bytes / (16 + strings) * 16 * strings;
        (!types().any(|data_type| data_type.is_nested())).then_some(2 * range_bytes + view_bytes)
    }

    pub(crate) fn encode_keys(&self, batch: &RecordBatch) -> Result<EncodedKeys> {
        let columns: Vec<ArrayRef> = self
            .key_columns
            .iter()
            .map(|&index| canonical(batch.column(index)))
            .collect::<Result<_>>()?;
        Ok(match &self.keys {
            KeyFormat::Integers(keys) => EncodedKeys::Fixed {
                width: keys.width,
                bytes: keys.encode(&columns, batch.num_rows()),
            },
            KeyFormat::Arrow(keys) => EncodedKeys::Arrow(keys.convert_columns(&columns)?),
        })
    }

    pub(crate) fn encode_values(&self, batch: &RecordBatch, out: &mut Encoded) -> Result<()> {
        self.values.encode(
            &pick(batch.columns(), &self.placement.value_columns),
            batch.num_rows(),
            out,
        )
    }

    /// The rows whose first key does not come after the one value of `bound`, which is canonical.
    /// `None` if that takes encoding them.
    pub(crate) fn first_key_not_after(
        &self,
        batch: &RecordBatch,
        bound: &ArrayRef,
    ) -> Result<Option<BooleanArray>> {
        let column = batch.column(self.key_columns[0]);
        let is_flat = column.data_type().is_primitive() || is_bytes(column.data_type());
        if !is_flat {
            return Ok(None);
        }
        if bound.is_null(0) {
            return Ok(self.first_key.nulls_first.then(|| is_null(column)).transpose()?);
        }
        let compare = if self.first_key.descending { cmp::gt_eq } else { cmp::lt_eq };
        let (kept, nulls) = compare(&canonical(column)?, &Scalar::new(bound))?.into_parts();
        let kept = match nulls {
            Some(nulls) if self.first_key.nulls_first => &kept | &!nulls.inner(),
            Some(nulls) => &kept & nulls.inner(),
            None => kept,
        };
        Ok(Some(BooleanArray::new(kept, None)))
    }

    /// The key columns, in their canonical form.
    pub(crate) fn decode_keys(&self, records: &[Record<'_>]) -> Result<Vec<ArrayRef>> {
        Ok(match &self.keys {
            KeyFormat::Integers(keys) => keys.decode(records)?,
            KeyFormat::Arrow(keys) => {
                let parser = keys.parser();
                keys.convert_rows(records.iter().map(|record| parser.parse(record.key)))?
            }
        })
    }

    pub(crate) fn decode(&self, records: &[Record<'_>]) -> Result<RecordBatch> {
        let keys = if self.placement.uses_keys() { self.decode_keys(records)? } else { Vec::new() };
        let values =
            self.values.decode(&records.iter().map(|record| record.value).collect::<Vec<_>>())?;
        make_batch(&self.schema, self.placement.assemble(&keys, &values), records.len())
    }
}
