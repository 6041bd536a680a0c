//! A function's results for some rows, before they are copied out.
//!
//! Many rows can have one long value as their result. So results stay references to values until it
//! is known how many of them fill a batch.

use arrow::array::{Array, ArrayRef};
use arrow::compute::interleave;
use arrow::datatypes::DataType;

use crate::error::Result;
use crate::rows::{cast_exactly, live_bytes, widest_row_bytes};

/// An array of values, and a position in it.
pub(super) type Pick = (usize, usize);

#[derive(Default)]
pub(super) struct Results {
    values: Vec<ArrayRef>,
    /// One for each row.
    picks: Vec<Pick>,
    taken: usize,
    widest_bytes: usize,
}

impl Results {
    pub(super) fn new(values: Vec<ArrayRef>, picks: Vec<Pick>) -> Self {
        Self { values, picks, taken: 0, widest_bytes: 0 }
    }

    /// Each value is the result of one row.
    pub(super) fn of_each(values: Vec<ArrayRef>) -> Self {
        let picks = values.iter().enumerate();
        let picks = picks.flat_map(|(array, values)| (0..values.len()).map(move |at| (array, at)));
        let picks = picks.collect();
        Self::new(values, picks)
    }

    /// Casts the values and measures them, which the other methods rely on.
    pub(super) fn typed_as(mut self, data_type: &DataType) -> Result<Self> {
        for values in &mut self.values {
            *values = cast_exactly(values, data_type)?;
            self.widest_bytes =
                self.widest_bytes.max(widest_row_bytes(std::slice::from_ref(values)));
        }
        Ok(self)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.taken == self.picks.len()
    }

    /// How many of the next rows, at least one, are within both limits, and about what they take.
    pub(super) fn fitting(&self, most_rows: usize, most_bytes: usize) -> (usize, usize) {
        let picks = &self.picks[self.taken..self.picks.len().min(self.taken + most_rows)];
        if self.widest_bytes * picks.len() <= most_bytes {
            return (picks.len(), self.widest_bytes * picks.len());
        }
        let (mut rows, mut bytes) = (0, 0);
        for &(array, at) in picks {
            let value_bytes = live_bytes(&[self.values[array].slice(at, 1)]);
            if rows > 0 && bytes + value_bytes > most_bytes {
                break;
            }
            (rows, bytes) = (rows + 1, bytes + value_bytes);
        }
        (rows, bytes)
    }

    pub(super) fn take(&mut self, rows: usize) -> Result<ArrayRef> {
        let values: Vec<&dyn Array> = self.values.iter().map(AsRef::as_ref).collect();
        let column = interleave(&values, &self.picks[self.taken..][..rows])?;
        self.taken += rows;
        if self.is_empty() {
            *self = Self::default();
        }
        Ok(column)
    }
}
