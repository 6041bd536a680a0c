//! Aggregate functions, each with one state for every group, in columns.
//!
//! A state can be written as a few bytes and merged into another. That is all that spilling,
//! parallel drivers and aggregation in stages need.

mod count;
mod extreme;
mod fold;
mod narrow;
mod staged;
mod sum;
mod total;

use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
pub(crate) use count::Count;
pub(crate) use extreme::extreme;
pub(crate) use fold::RowGroups;
use memweir::MemoryError;
pub(crate) use staged::{FromStates, ToStates};
pub(crate) use sum::{SumAs, sum};

use crate::error::Result;
use crate::rows::Encoded;

pub(crate) trait Accumulator: Send + Sync {
    /// The same function with no groups.
    fn fresh(&self) -> Box<dyn Accumulator>;

    /// The type of the result, and whether it can be NULL.
    fn output(&self) -> (DataType, bool);

    fn allocated_bytes(&self) -> usize;

    fn bytes_to_add(&self, groups: usize) -> usize;

    /// Adds groups that have seen no rows, or drops the last ones.
    fn resize(&mut self, groups: usize) -> Result<(), MemoryError>;

    /// Adds each row of `input` to its group. A function with no input is given any column.
    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()>;

    /// Takes a state off the front of each of `states`, and adds it to the group in `ids`.
    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]);

    /// Adds to `room[i]` the most bytes that [`write`](Self::write) takes for the `i`th of `groups`.
    /// Entries beyond `groups` get the size of a state that keeps no value.
    fn add_state_bytes(&self, groups: Range<usize>, room: &mut [usize]);

    /// Appends the state of each of `groups` to a row of `out`.
    fn write(&self, groups: Range<usize>, out: &mut Encoded);

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef>;

    /// Whether a state holds a copy of an input value, which [`bytes_to_add`](Self::bytes_to_add)
    /// leaves out.
    fn keeps_values(&self) -> bool {
        false
    }

    /// The bytes of the results of `groups`, if they vary in size.
    fn result_bytes(&self, _groups: Range<usize>) -> usize {
        0
    }
}
