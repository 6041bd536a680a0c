//! The keys of a hash aggregation as bytes, a batch at a time.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::FieldRef;

use super::accumulator::RowGroups;
use super::repeats::KeyColumns;
use super::states::States;
use crate::error::{Outcome, Result};
use crate::rows::{Encoded, RowCodec, build_bytes, canonical, for_each_value};

/// Stands for NULL among strings. It is not UTF-8.
const NULL_TEXT: &[u8] = &[0xff];

pub(super) enum KeyFormat {
    /// A lone string is its own key, and is read where it lies.
    Text(FieldRef),
    Rows(RowCodec),
}

/// The keys of a batch's rows. Rows that repeat a key may share one.
pub(super) struct BatchKeys<'a> {
    pub(super) keys: Vec<&'a [u8]>,
    key_of_row: Option<&'a [u32]>,
}

impl KeyFormat {
    pub(super) fn new(fields: &[FieldRef]) -> Result<Self> {
        Ok(match fields {
            [field] if field.data_type().is_string() => Self::Text(field.clone()),
            _ => Self::Rows(RowCodec::new(fields, 0)?),
        })
    }

    /// The width of every key, if it is fixed.
    pub(super) fn width(&self) -> Option<usize> {
        match self {
            Self::Text(_) => None,
            Self::Rows(codec) => codec.width(),
        }
    }

    /// With no columns, all rows share the empty key.
    pub(super) fn encode<'a>(
        &self,
        KeyColumns { columns, key_of_row }: &'a KeyColumns,
        buffer: &'a mut Encoded,
    ) -> Result<BatchKeys<'a>> {
        let rows = columns.first().map_or(1, |column| column.len());
        let keys = match self {
            Self::Text(_) => {
                let mut keys = vec![NULL_TEXT; rows];
                for_each_value(&*columns[0], |row, text| keys[row] = text);
                keys
            }
            Self::Rows(codec) => {
                let columns: Vec<_> = columns.iter().map(canonical).collect::<Result<_>>()?;
                codec.encode(&columns, rows, buffer)?;
                Encoded::iter(buffer).collect()
            }
        };
        Ok(BatchKeys { keys, key_of_row: key_of_row.as_deref() })
    }

    pub(super) fn decode(&self, keys: &[&[u8]]) -> Result<Vec<ArrayRef>> {
        let is_null = |key: &&[u8]| matches!(*key, NULL_TEXT);
        match self {
            Self::Text(field) if field.is_nullable() && keys.iter().any(is_null) => {
                let nulls: NullBuffer = keys.iter().map(|key| !is_null(key)).collect();
                let texts: Vec<&[u8]> =
                    keys.iter().map(|key| if is_null(key) { &[][..] } else { *key }).collect();
                Ok(vec![build_bytes(field.data_type(), &texts, Some(nulls))?])
            }
            Self::Text(field) => Ok(vec![build_bytes(field.data_type(), keys, None)?]),
            Self::Rows(codec) => codec.decode(keys),
        }
    }
}

impl BatchKeys<'_> {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn total_bytes(&self) -> usize {
        self.keys.iter().map(|key| key.len()).sum()
    }

    /// Adds each row of `batch` to the group that `ids` gives for its key.
    pub(super) fn update(&self, states: &mut States, ids: &[u32], batch: &RecordBatch) -> Outcome {
        let mapped: Vec<u32>;
        let groups = match (ids, self.key_of_row) {
            (&[id], _) => RowGroups::One(id as usize),
            (_, Some(keys)) => {
                mapped = keys.iter().map(|&key| ids[key as usize]).collect();
                RowGroups::Each(&mapped)
            }
            (_, None) => RowGroups::Each(ids),
        };
        Ok(states.update(groups, batch)?)
    }

    /// Replaces `states` by a group for each key, with no table to find equal ones.
    pub(super) fn load(&self, states: &mut States, batch: &RecordBatch) -> Outcome {
        states.resize(0)?;
        states.resize(self.len())?;
        self.update(states, &(0..self.len() as u32).collect::<Vec<_>>(), batch)
    }
}
