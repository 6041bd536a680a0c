//! Which types can be keys, and what makes two keys equal.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{ArrowPrimitiveType, Field, Float16Type, Float32Type, Float64Type};

use super::is_bytes;
use crate::error::{OperatorError, Result, unsupported};

pub(crate) fn require_key_type(field: &Field) -> Result<()> {
    match field.data_type() {
        // Engines disagree on whether one month equals thirty days.
        Interval(_) => Err(unsupported(field, "a key")),
        Null | Boolean | FixedSizeBinary(_) => Ok(()),
        data_type if data_type.is_primitive() || is_bytes(data_type) => Ok(()),
        _ => Err(unsupported(field, "a key")),
    }
}

/// Gives equal floats equal bits: one zero, and one NaN, which sorts above every number.
pub(crate) fn canonical(column: &ArrayRef) -> ArrayRef {
    macro_rules! floats {
        ($type:ty) => {{
            type Float = <$type as ArrowPrimitiveType>::Native;
            // `NAN` promises no sign, so the bits are spelled out: all but the sign set.
            let nan = Float::from_bits(!Float::to_bits(-Float::default()));
            let canonical =
                |value: Float| if value.is_nan() { nan } else { value + Float::default() };
            Arc::new(column.as_primitive::<$type>().unary::<_, $type>(canonical))
        }};
    }
    match column.data_type() {
        Float16 => floats!(Float16Type),
        Float32 => floats!(Float32Type),
        Float64 => floats!(Float64Type),
        _ => Arc::clone(column),
    }
}

/// The digits before and after the point that an exact number can have.
fn digits(data_type: &DataType) -> Option<(i32, i32)> {
    Some(match *data_type {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => (i32::from(precision) - i32::from(scale), scale.into()),
        _ => return None,
    })
}

/// The type that holds every value of both, so that they can be compared.
pub(crate) fn common_type(left: &Field, right: &Field) -> Result<DataType> {
    require_key_type(left)?;
    require_key_type(right)?;
    let is_text = |data_type: &DataType| matches!(data_type, Utf8 | LargeUtf8 | Utf8View);
    let is_binary = |data_type: &DataType| {
        is_bytes(data_type) && !is_text(data_type) || matches!(data_type, FixedSizeBinary(_))
    };
    let common = match (left.data_type(), right.data_type()) {
        (left, right) if left == right => Some(left.clone()),
        (Null, other) | (other, Null) => Some(other.clone()),
        (left, right) if is_text(left) && is_text(right) => Some(Utf8View),
        (left, right) if is_binary(left) && is_binary(right) => Some(LargeBinary),
        (left, right) if left.is_unsigned_integer() && right.is_unsigned_integer() => Some(UInt64),
        (left, right) if [left, right].iter().all(|side| side.is_integer() && **side != UInt64) => {
            Some(Int64)
        }
        (left, right) if left.is_numeric() && right.is_numeric() => {
            match (digits(left), digits(right)) {
                (Some(left), Some(right)) => {
                    let scale = left.1.max(right.1);
                    match left.0.max(right.0) + scale {
                        precision @ ..=38 => Some(Decimal128(precision as u8, scale as i8)),
                        precision @ ..=76 => Some(Decimal256(precision as u8, scale as i8)),
                        _ => None,
                    }
                }
                _ => Some(Float64),
            }
        }
        (Date32 | Date64, Date32 | Date64) => Some(Date64),
        (Time32(left) | Time64(left), Time32(right) | Time64(right)) => {
            Some(match *left.max(right) {
                unit @ (arrow::datatypes::TimeUnit::Second
                | arrow::datatypes::TimeUnit::Millisecond) => Time32(unit),
                unit => Time64(unit),
            })
        }
        (Duration(left), Duration(right)) => Some(Duration(*left.max(right))),
        // Timestamps with zones are instants, and comparable. One with and one without are not.
        (Timestamp(left, left_zone), Timestamp(right, right_zone))
            if left_zone.is_some() == right_zone.is_some() =>
        {
            Some(Timestamp(*left.max(right), left_zone.clone()))
        }
        _ => None,
    };
    common.ok_or_else(|| OperatorError::IncomparableTypes {
        names: [left, right].map(|field| field.name().clone()),
        types: [left, right].map(|field| field.data_type().clone()),
    })
}
