//! Floats as DataFusion compares them.
//!
//! It orders them by their bits, so NaNs differ and -0 is below +0. As keys, the two zeros are equal.
//! memweir's operators follow SQL instead, so they are given integers that order like those bits.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use datafusion::common::float_semantics::normalize_floats;
use datafusion::common::{Result, not_impl_err};

use super::relation::Term;

/// Flips all but the sign of a negative number, and so is its own inverse.
macro_rules! flip {
    ($bits:expr, $signed:ty) => {{
        let bits = $bits as $signed;
        bits ^ (bits >> (<$signed>::BITS - 1)) & <$signed>::MAX
    }};
}

fn to_rank(values: &ArrayRef) -> ArrayRef {
    match values.as_primitive_opt::<Float64Type>() {
        Some(doubles) => {
            Arc::new(doubles.unary::<_, Int64Type>(|value| flip!(value.to_bits(), i64)))
        }
        None => {
            let floats = values.as_primitive::<Float32Type>();
            Arc::new(floats.unary::<_, Int32Type>(|value| flip!(value.to_bits(), i32)))
        }
    }
}

fn from_rank(ranks: &ArrayRef) -> ArrayRef {
    match ranks.as_primitive_opt::<Int64Type>() {
        Some(wide) => {
            Arc::new(wide.unary::<_, Float64Type>(|rank| f64::from_bits(flip!(rank, i64) as u64)))
        }
        None => {
            let narrow = ranks.as_primitive::<Int32Type>();
            Arc::new(narrow.unary::<_, Float32Type>(|rank| f32::from_bits(flip!(rank, i32) as u32)))
        }
    }
}

fn rank_type(data_type: &DataType) -> Result<Option<DataType>> {
    match data_type {
        DataType::Float64 => Ok(Some(DataType::Int64)),
        DataType::Float32 => Ok(Some(DataType::Int32)),
        DataType::Float16 => not_impl_err!("half floats have no rank"),
        DataType::Dictionary(_, values) if values.is_floating() => {
            not_impl_err!("a dictionary of floats has no rank")
        }
        _ => Ok(None),
    }
}

impl Term {
    /// The same values, for sorting and as the argument of a function.
    pub(super) fn for_order(self) -> Result<Self> {
        Ok(match rank_type(&self.data_type)? {
            Some(rank) => self.converted(rank, |values, _| Ok(to_rank(&values))),
            None => self,
        })
    }

    /// The same values, for joining and grouping.
    pub(super) fn for_equality(self) -> Result<Self> {
        Ok(match rank_type(&self.data_type)? {
            Some(rank) => self.converted(rank, |values, _| Ok(to_rank(&normalize_floats(&values)))),
            None => self,
        })
    }

    /// Undoes either, for values that were of type `original`.
    pub(super) fn unranked(self, original: &DataType) -> Self {
        match original.is_floating() {
            true => self.converted(original.clone(), |ranks, _| Ok(from_rank(&ranks))),
            false => self,
        }
    }
}
