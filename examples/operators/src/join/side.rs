//! How the rows of one side of a join become records, and columns again.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use memweir::spill::Record;

use crate::error::Result;
use crate::rows::{Encoded, Placement, RowCodec, canonical, cast_exactly, is_bytes, pick};

/// The first byte of a marked record's value: it has been matched.
pub(super) const MATCHED: u8 = 1;
/// Or: its key is NULL, and its key's bytes mean nothing.
pub(super) const NULL_KEY: u8 = 2;

pub(super) struct Side {
    key_columns: Vec<usize>,
    key_types: Vec<DataType>,
    keys: RowCodec,
    output_columns: Vec<usize>,
    placement: Placement,
    values: RowCodec,
}

impl Side {
    /// `is_marked` is for a build side whose unmatched rows are kept.
    pub(super) fn new(
        schema: &SchemaRef,
        key_columns: Vec<usize>,
        common_types: &[DataType],
        output_columns: Vec<usize>,
        is_marked: bool,
    ) -> Result<Self> {
        // Every layout of a string encodes to the same bytes, so those need no cast.
        let key_type =
            |(&column, common): (&usize, &DataType)| match schema.field(column).data_type() {
                own if is_bytes(own) => own.clone(),
                _ => common.clone(),
            };
        let key_types: Vec<DataType> = key_columns.iter().zip(common_types).map(key_type).collect();
        let key_fields: Vec<FieldRef> = key_types
            .iter()
            .map(|key_type| Arc::new(Field::new("", key_type.clone(), false)))
            .collect();
        let key_of = |column: usize| {
            let field = schema.field(column);
            let is_exact = !(field.data_type().is_floating() || is_marked && field.is_nullable());
            key_columns.iter().zip(&key_types).position(|(&key, key_type)| {
                key == column && is_exact && key_type == field.data_type()
            })
        };
        let placement = Placement::new(output_columns.iter().copied(), key_of);
        let values =
            RowCodec::new(&pick(schema.fields(), &placement.value_columns), is_marked.into())?;
        Ok(Self {
            keys: RowCodec::new(&key_fields, 0)?,
            key_columns,
            key_types,
            output_columns,
            placement,
            values,
        })
    }

    /// Encodes the keys, and returns which rows have one with no NULL in it, unless all do.
    pub(super) fn encode_keys(
        &self,
        batch: &RecordBatch,
        out: &mut Encoded,
    ) -> Result<Option<NullBuffer>> {
        let (mut columns, mut valid) = (Vec::new(), None);
        for (&index, key_type) in self.key_columns.iter().zip(&self.key_types) {
            valid = NullBuffer::union(valid.as_ref(), batch.column(index).logical_nulls().as_ref());
            columns.push(canonical(&cast_exactly(batch.column(index), key_type)?));
        }
        self.keys.encode(&columns, batch.num_rows(), out)?;
        Ok(valid.filter(|valid| valid.null_count() > 0))
    }

    pub(super) fn encode_values(&self, batch: &RecordBatch, out: &mut Encoded) -> Result<()> {
        self.values.encode(
            &pick(batch.columns(), &self.placement.value_columns),
            batch.num_rows(),
            out,
        )
    }

    pub(super) fn output(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        pick(batch.columns(), &self.output_columns)
    }

    pub(super) fn output_count(&self) -> usize {
        self.output_columns.len()
    }

    pub(super) fn decode(&self, records: &[Record<'_>]) -> Result<Vec<ArrayRef>> {
        let keys = match self.placement.uses_keys() {
            true => {
                self.keys.decode(&records.iter().map(|record| record.key).collect::<Vec<_>>())?
            }
            false => Vec::new(),
        };
        let values = match self.placement.value_columns.is_empty() {
            true => Vec::new(),
            false => self
                .values
                .decode(&records.iter().map(|record| record.value).collect::<Vec<_>>())?,
        };
        Ok(self.placement.assemble(&keys, &values))
    }
}
