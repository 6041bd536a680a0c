//! Encodes floats and intervals as integers that compare as DataFusion compares the originals.
//!
//! DataFusion uses IEEE total order, so NaNs differ and -0 is below +0, except that the two zeros
//! are equal as keys. It compares intervals field by field. memweir's operators follow SQL instead, so
//! they get the integers, also inside nested types.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, new_empty_array};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Float16Type, Float32Type, Float64Type, Int16Type,
    Int32Type, Int64Type, IntervalDayTime, IntervalDayTimeType, IntervalMonthDayNano,
    IntervalMonthDayNanoType, IntervalUnit,
};
use memweir_operators::{cast_exactly, map_leaves};

use super::relation::Term;
use crate::version::normalize_floats;

type Half = <Float16Type as ArrowPrimitiveType>::Native;

/// Flips all bits but the sign of a negative number. It is its own inverse.
macro_rules! flip {
    ($bits:expr, $signed:ty) => {{
        let bits = $bits as $signed;
        bits ^ (bits >> (<$signed>::BITS - 1)) & <$signed>::MAX
    }};
}

fn each<I: ArrowPrimitiveType, O: ArrowPrimitiveType>(
    values: &ArrayRef,
    convert: impl Fn(I::Native) -> O::Native,
) -> ArrayRef {
    Arc::new(values.as_primitive::<I>().unary::<_, O>(convert))
}

/// An integer that orders as the pair does.
fn pack(high: i32, low: i32) -> i64 {
    i64::from(high) << 32 | i64::from((low ^ i32::MIN) as u32)
}

fn unpack(pair: i64) -> (i32, i32) {
    ((pair >> 32) as i32, pair as i32 ^ i32::MIN)
}

fn encode(values: &ArrayRef) -> ArrayRef {
    match values.data_type() {
        DataType::Float16 => each::<Float16Type, Int16Type>(values, |it| flip!(it.to_bits(), i16)),
        DataType::Float32 => each::<Float32Type, Int32Type>(values, |it| flip!(it.to_bits(), i32)),
        DataType::Float64 => each::<Float64Type, Int64Type>(values, |it| flip!(it.to_bits(), i64)),
        DataType::Interval(IntervalUnit::DayTime) => {
            each::<IntervalDayTimeType, Int64Type>(values, |it| pack(it.days, it.milliseconds))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each::<IntervalMonthDayNanoType, Decimal128Type>(values, |it| {
                i128::from(pack(it.months, it.days)) << 64
                    | i128::from((it.nanoseconds ^ i64::MIN) as u64)
            })
        }
        _ => Arc::clone(values),
    }
}

/// `original` is not nested.
fn decode(encoded: &ArrayRef, original: &DataType) -> ArrayRef {
    match original {
        DataType::Float16 => {
            each::<Int16Type, Float16Type>(encoded, |it| Half::from_bits(flip!(it, i16) as u16))
        }
        DataType::Float32 => {
            each::<Int32Type, Float32Type>(encoded, |it| f32::from_bits(flip!(it, i32) as u32))
        }
        DataType::Float64 => {
            each::<Int64Type, Float64Type>(encoded, |it| f64::from_bits(flip!(it, i64) as u64))
        }
        DataType::Interval(IntervalUnit::DayTime) => {
            each::<Int64Type, IntervalDayTimeType>(encoded, |it| {
                let (days, milliseconds) = unpack(it);
                IntervalDayTime::new(days, milliseconds)
            })
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each::<Decimal128Type, IntervalMonthDayNanoType>(encoded, |it| {
                let (months, days) = unpack((it >> 64) as i64);
                IntervalMonthDayNano::new(months, days, it as i64 ^ i64::MIN)
            })
        }
        _ => Arc::clone(encoded),
    }
}

/// How the values of one type are encoded.
struct Encoding {
    /// The type without dictionaries and runs.
    plain: DataType,
    /// The types in `plain` that are not nested.
    leaves: Vec<DataType>,
    encoded: DataType,
}

impl Encoding {
    /// `None` if the values need none.
    fn of(data_type: &DataType) -> Option<Self> {
        let (plain, mut leaves) = (memweir_operators::expanded_type(data_type), Vec::new());
        let encoded = map_leaves(&new_empty_array(&plain), &mut |leaf| {
            leaves.push(leaf.data_type().clone());
            encode(leaf)
        });
        let encoded = encoded.ok()?.data_type().clone();
        (encoded != plain).then_some(Self { plain, leaves, encoded })
    }
}

impl Term {
    /// Encodes a sort key or the argument of an aggregate.
    pub(super) fn for_order(self) -> Self {
        self.encoded(Arc::clone)
    }

    /// Encodes a join key or a grouping key.
    pub(super) fn for_equality(self) -> Self {
        self.encoded(normalize_floats)
    }

    fn encoded(self, prepare: fn(&ArrayRef) -> ArrayRef) -> Self {
        let Some(Encoding { plain, encoded, .. }) = Encoding::of(&self.data_type) else {
            return self;
        };
        self.converted(encoded, move |values, _| {
            Ok(map_leaves(&cast_exactly(&prepare(&values), &plain)?, &mut encode)?)
        })
    }

    /// Reverses either encoding of values of the type `original`.
    pub(super) fn decoded(self, original: &DataType) -> Self {
        let Some(Encoding { plain, leaves, .. }) = Encoding::of(original) else { return self };
        self.converted(plain.clone(), move |encoded, _| {
            let mut leaves = leaves.iter();
            let decoded = map_leaves(&encoded, &mut |leaf| {
                decode(leaf, leaves.next().unwrap_or(&DataType::Null))
            })?;
            Ok(cast_exactly(&decoded, &plain)?)
        })
    }
}
