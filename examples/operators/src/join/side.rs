//! How the rows of one side of a join become records, and columns again.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use memweir::spill::Record;

use crate::error::Result;
use crate::rows::{
    Encoded, Placement, RowCodec, canonical, cast_exactly, is_bytes, is_exact_key, pick,
};

/// A value of the flag byte, which starts a build record's value if the join flags build matches:
/// the row has a match.
pub(super) const MATCHED: u8 = 1;
/// A value of the flag byte: the row's key is NULL, and the key's bytes mean nothing.
pub(super) const NULL_KEY: u8 = 2;

/// What becomes of a row with a NULL in its key.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NullKeys {
    /// It is not stored.
    Dropped,
    /// It is stored under [`NULL_KEY`], and matches nothing.
    Kept,
    /// It is a row like any other.
    Match,
}

pub(super) struct Side {
    key_columns: Vec<usize>,
    key_types: Vec<DataType>,
    keys: RowCodec,
    null_keys: NullKeys,
    /// The `output_count` columns of the result, then those that only the condition reads.
    carried_columns: Vec<usize>,
    output_count: usize,
    placement: Placement,
    values: RowCodec,
}

impl Side {
    /// With `has_flags`, each value starts with a flag byte.
    pub(super) fn new(
        schema: &SchemaRef,
        key_columns: Vec<usize>,
        common_types: &[DataType],
        null_keys: NullKeys,
        carried_columns: Vec<usize>,
        has_flags: bool,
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
            .map(|key_type| {
                Arc::new(Field::new("", key_type.clone(), null_keys == NullKeys::Match))
            })
            .collect();
        let key_of = |column: usize| {
            let field = schema.field(column);
            let may_be_lost = null_keys == NullKeys::Kept && field.is_nullable();
            let is_exact = is_exact_key(field.data_type()) && !may_be_lost;
            key_columns.iter().zip(&key_types).position(|(&key, key_type)| {
                key == column && is_exact && key_type == field.data_type()
            })
        };
        let placement = Placement::new(carried_columns.iter().copied(), key_of);
        let values =
            RowCodec::new(&pick(schema.fields(), &placement.value_columns), has_flags.into())?;
        Ok(Self {
            keys: RowCodec::new(&key_fields, 0)?,
            key_columns,
            key_types,
            null_keys,
            output_count: carried_columns.len(),
            carried_columns,
            placement,
            values,
        })
    }

    pub(super) fn with_output_count(self, output_count: usize) -> Self {
        Self { output_count, ..self }
    }

    /// Encodes the keys, and returns which rows have one that can match, unless all do.
    pub(super) fn encode_keys(
        &self,
        batch: &RecordBatch,
        out: &mut Encoded,
    ) -> Result<Option<NullBuffer>> {
        let (mut columns, mut valid) = (Vec::new(), None);
        for (&index, key_type) in self.key_columns.iter().zip(&self.key_types) {
            valid = NullBuffer::union(valid.as_ref(), batch.column(index).logical_nulls().as_ref());
            columns.push(canonical(&cast_exactly(batch.column(index), key_type)?)?);
        }
        self.keys.encode(&columns, batch.num_rows(), out)?;
        Ok(valid.filter(|valid| valid.null_count() > 0 && self.null_keys != NullKeys::Match))
    }

    pub(super) fn encode_values(&self, batch: &RecordBatch, out: &mut Encoded) -> Result<()> {
        self.values.encode(
            &pick(batch.columns(), &self.placement.value_columns),
            batch.num_rows(),
            out,
        )
    }

    pub(super) fn carried(&self, batch: &RecordBatch) -> Vec<ArrayRef> {
        pick(batch.columns(), &self.carried_columns)
    }

    pub(super) fn carries_columns(&self) -> bool {
        !self.carried_columns.is_empty()
    }

    pub(super) fn output_count(&self) -> usize {
        self.output_count
    }

    /// How many columns it carries, unless one is nested.
    pub(super) fn flat_columns(&self) -> Option<usize> {
        (self.keys.is_flat() && self.values.is_flat()).then_some(self.carried_columns.len())
    }

    pub(super) fn has_integer_keys(&self) -> bool {
        matches!(self.keys.width(), Some(1 | 2 | 4 | 8))
    }

    /// The carried columns of `records`.
    pub(super) fn decode(&self, records: &[Record<'_>]) -> Result<Vec<ArrayRef>> {
        self.decode_each(records.len(), |row| records[row])
    }

    pub(super) fn decode_each<'a>(
        &self,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'a>,
    ) -> Result<Vec<ArrayRef>> {
        let keys = match self.placement.uses_keys() {
            true if self.has_integer_keys() => {
                let widen = |row| read_integer(record_at(row).key).to_le_bytes();
                let keys: Vec<_> = (0..rows).map(widen).collect();
                self.keys.decode_each(rows, |row| &keys[row])?
            }
            true => self.keys.decode_each(rows, |row| record_at(row).key)?,
            false => Vec::new(),
        };
        let values = match self.placement.value_columns.is_empty() {
            true => Vec::new(),
            false => self.values.decode_each(rows, |row| record_at(row).value)?,
        };
        Ok(self.placement.assemble(&keys, &values))
    }
}

/// An integer key, which a record may keep in fewer bytes than its type has.
#[inline(always)]
pub(super) fn read_integer(stored: &[u8]) -> i64 {
    match *stored {
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
        [a, b] => i16::from_le_bytes([a, b]).into(),
        [a] => i8::from_le_bytes([a]).into(),
        _ => stored.first_chunk().map_or(0, |&bytes| i64::from_le_bytes(bytes)),
    }
}
