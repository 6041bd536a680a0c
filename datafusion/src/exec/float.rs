//! Encodes floats as integers that compare as DataFusion compares the floats.
//!
//! DataFusion uses IEEE total order, so NaNs differ and -0 is below +0, except that the two zeros
//! are equal as keys. memweir's operators follow SQL instead, so they get the integers.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use datafusion::common::float_semantics::normalize_floats;
use datafusion::common::{Result, not_impl_err};

use super::relation::Term;

/// Flips all bits but the sign of a negative number. It is its own inverse.
macro_rules! flip {
    ($bits:expr, $signed:ty) => {{
        let bits = $bits as $signed;
        bits ^ (bits >> (<$signed>::BITS - 1)) & <$signed>::MAX
    }};
}

fn encode(values: &ArrayRef) -> ArrayRef {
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

fn decode(encoded: &ArrayRef) -> ArrayRef {
    match encoded.as_primitive_opt::<Int64Type>() {
        Some(wide) => {
            Arc::new(wide.unary::<_, Float64Type>(|bits| f64::from_bits(flip!(bits, i64) as u64)))
        }
        None => {
            let narrow = encoded.as_primitive::<Int32Type>();
            Arc::new(narrow.unary::<_, Float32Type>(|bits| f32::from_bits(flip!(bits, i32) as u32)))
        }
    }
}

fn encoded_type(data_type: &DataType) -> Result<Option<DataType>> {
    match data_type {
        DataType::Float64 => Ok(Some(DataType::Int64)),
        DataType::Float32 => Ok(Some(DataType::Int32)),
        DataType::Float16 => not_impl_err!("half floats have no integer encoding"),
        DataType::Dictionary(_, values) if values.is_floating() => {
            not_impl_err!("a dictionary of floats has no integer encoding")
        }
        _ => Ok(None),
    }
}

impl Term {
    /// Encodes floats for a sort key or the argument of an aggregate.
    pub(super) fn for_order(self) -> Result<Self> {
        Ok(match encoded_type(&self.data_type)? {
            Some(integer) => self.converted(integer, |values, _| Ok(encode(&values))),
            None => self,
        })
    }

    /// Encodes floats for a join key or a grouping key.
    pub(super) fn for_equality(self) -> Result<Self> {
        Ok(match encoded_type(&self.data_type)? {
            Some(integer) => {
                self.converted(integer, |values, _| Ok(encode(&normalize_floats(&values))))
            }
            None => self,
        })
    }

    /// Reverses either encoding, if `original` is a float type.
    pub(super) fn decode_floats(self, original: &DataType) -> Self {
        match original.is_floating() {
            true => self.converted(original.clone(), |encoded, _| Ok(decode(&encoded))),
            false => self,
        }
    }
}
