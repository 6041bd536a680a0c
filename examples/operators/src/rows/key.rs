//! What makes two keys equal.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    ArrowPrimitiveType, Field, Float16Type, Float32Type, Float64Type, IntervalDayTime,
    IntervalDayTimeType, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit,
};

use super::is_bytes;
use super::nested::{has_leaf, map_leaves};
use crate::error::{OperatorError, Result};

const DAY_MILLISECONDS: i64 = 86_400_000;
const DAY_NANOSECONDS: i128 = DAY_MILLISECONDS as i128 * 1_000_000;
const MONTH_NANOSECONDS: i128 = 30 * DAY_NANOSECONDS;

/// Whether equal values are the same value, so that a column can be rebuilt from its [`canonical`] form.
pub(crate) fn is_exact_key(data_type: &DataType) -> bool {
    !has_leaf(data_type, &|leaf| {
        leaf.is_floating()
            || matches!(leaf, Interval(IntervalUnit::DayTime | IntervalUnit::MonthDayNano))
    })
}

/// Gives equal values equal bits. There is one zero, and one NaN, which sorts above every number.
/// Intervals are carried into their largest units.
pub(crate) fn canonical(column: &ArrayRef) -> Result<ArrayRef> {
    match is_exact_key(column.data_type()) {
        true => Ok(Arc::clone(column)),
        false => Ok(map_leaves(column, &mut canonical_leaf)?),
    }
}

fn canonical_leaf(column: &ArrayRef) -> ArrayRef {
    macro_rules! each {
        ($type:ty, $canonical:expr) => {
            Arc::new(column.as_primitive::<$type>().unary::<_, $type>($canonical))
        };
    }
    macro_rules! floats {
        ($type:ty) => {{
            type Float = <$type as ArrowPrimitiveType>::Native;
            // `NAN` promises no sign, so the bits are spelled out: all but the sign set.
            let nan = Float::from_bits(!Float::to_bits(-Float::default()));
            each!($type, |value| if value.is_nan() { nan } else { value + Float::default() })
        }};
    }
    match column.data_type() {
        Float16 => floats!(Float16Type),
        Float32 => floats!(Float32Type),
        Float64 => floats!(Float64Type),
        Interval(IntervalUnit::DayTime) => each!(IntervalDayTimeType, |value| {
            let total = i64::from(value.days) * DAY_MILLISECONDS + i64::from(value.milliseconds);
            let (days, rest) = carry(total.into(), DAY_MILLISECONDS.into());
            IntervalDayTime::new(days, rest as i32)
        }),
        Interval(IntervalUnit::MonthDayNano) => each!(IntervalMonthDayNanoType, |value| {
            let days = 30 * i128::from(value.months) + i128::from(value.days);
            let (months, rest) =
                carry(days * DAY_NANOSECONDS + i128::from(value.nanoseconds), MONTH_NANOSECONDS);
            let (days, rest) = carry(rest, DAY_NANOSECONDS);
            IntervalMonthDayNano::new(months, days, rest as i64)
        }),
        _ => Arc::clone(column),
    }
}

/// As many whole `unit`s of `total` as 32 bits hold, and the rest.
fn carry(total: i128, unit: i128) -> (i32, i128) {
    let units = (total / unit).clamp(i32::MIN.into(), i32::MAX.into());
    (units as i32, total - units * unit)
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
        (Interval(_), Interval(_)) => Some(Interval(IntervalUnit::MonthDayNano)),
        (left, right) if left.is_nested() && right.is_nested() => common_nested(left, right),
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

/// Lists of any layout compare, and structs by the order of their fields.
fn common_nested(left: &DataType, right: &DataType) -> Option<DataType> {
    let child = |left: &Field, right: &Field| {
        let is_nullable = left.is_nullable() || right.is_nullable();
        Some(Arc::new(Field::new(left.name(), common_type(left, right).ok()?, is_nullable)))
    };
    let item = |list: &DataType| match list {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => Some(Arc::clone(item)),
        _ => None,
    };
    match (left, right) {
        (Struct(left), Struct(right)) if left.len() == right.len() => left
            .iter()
            .zip(right)
            .map(|(left, right)| child(left, right))
            .collect::<Option<_>>()
            .map(Struct),
        (Map(left, _), Map(right, _)) => Some(Map(child(left, right)?, false)),
        _ => Some(LargeList(child(&*item(left)?, &*item(right)?)?)),
    }
}
