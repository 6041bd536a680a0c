//! Aggregate functions, each with one state for every group, in columns.
//!
//! A state can be written as a few bytes and merged into another. That is all that spilling,
//! parallel drivers and aggregation in stages need.

mod count;
mod extreme;
mod staged;
mod sum;

use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
pub(crate) use count::Count;
pub(crate) use extreme::extreme;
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

    /// Adds each row of `input` to the group in `ids`. A function with no input is given any column.
    fn update(&mut self, ids: &[u32], input: &dyn Array) -> Result<()>;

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

/// Visits the group of each row that is not NULL.
#[inline(always)]
fn for_each_valid(ids: &[u32], input: &dyn Array, mut visit: impl FnMut(usize, usize)) {
    match input.logical_nulls().filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => nulls.valid_indices().for_each(|row| visit(ids[row] as usize, row)),
        None => ids.iter().enumerate().for_each(|(row, &id)| visit(id as usize, row)),
    }
}

/// The most that a 128-bit number takes as a varint.
const WIDE_VARINT_BYTES: usize = memweir::spill::varint::len(u128::MAX);

/// Maps numbers of small magnitude to small ones, so that they make short varints.
#[inline(always)]
fn zigzag(value: i128) -> u128 {
    ((value << 1) ^ (value >> 127)) as u128
}

#[inline(always)]
fn unzigzag(value: u128) -> i128 {
    (value >> 1) as i128 ^ -((value & 1) as i128)
}

/// The values of an integer, decimal or temporal column of at most 128 bits, as numbers.
fn widen(input: &dyn Array) -> std::borrow::Cow<'_, [i128]> {
    use arrow::array::AsArray;
    fn convert<T: arrow::datatypes::ArrowNativeType + Into<i128>>(input: &dyn Array) -> Vec<i128> {
        let values = crate::rows::fixed_values(input, size_of::<T>());
        values.typed_data::<T>().iter().map(|&value| value.into()).collect()
    }
    let data_type = input.data_type();
    // A float's bits count as unsigned.
    let is_unsigned = data_type.is_unsigned_integer() || data_type.is_floating();
    match (data_type.primitive_width(), is_unsigned) {
        (Some(1), true) => convert::<u8>(input),
        (Some(2), true) => convert::<u16>(input),
        (Some(4), true) => convert::<u32>(input),
        (Some(8), true) => convert::<u64>(input),
        (Some(1), false) => convert::<i8>(input),
        (Some(2), false) => convert::<i16>(input),
        (Some(4), false) => convert::<i32>(input),
        (Some(8), false) => convert::<i64>(input),
        (Some(_), _) => {
            return input.as_primitive::<arrow::datatypes::Decimal128Type>().values()[..].into();
        }
        (None, _) => input
            .as_boolean_opt()
            .map_or_else(Vec::new, |flags| flags.values().iter().map(i128::from).collect()),
    }
    .into()
}
