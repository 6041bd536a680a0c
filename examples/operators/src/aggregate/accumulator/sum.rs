//! `sum` and `avg`.
//!
//! A running total is wide enough never to overflow, so whether a sum fits in 38 digits does not
//! depend on the order in which spilled parts of it meet.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Decimal256Array, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Field, Float64Type, i256};
use bytemuck::{Pod, Zeroable};
use memweir::{MemoryError, PodArray};

use super::{Accumulator, Count, WIDE_VARINT_BYTES, for_each_valid, unzigzag, widen, zigzag};
use crate::error::{OperatorError, Result, unsupported};
use crate::rows::{Encoded, read_varint};

const NARROW_DIGITS: u8 = 38;
const WIDE_DIGITS: u8 = 76;

/// What becomes of a total of integers or decimals. One of floats is always a double.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SumAs {
    Narrow,
    Wide,
    Average,
}

/// A group can be empty if the column can be NULL, or if there is only one group.
pub(crate) fn sum(
    field: &Field,
    result: SumAs,
    may_be_empty: bool,
) -> Result<Box<dyn Accumulator>> {
    use DataType::{Decimal32, Decimal64, Decimal128};
    let kind = |scale| Kind { name: field.name().as_str().into(), scale, result, may_be_empty };
    Ok(match *field.data_type() {
        Decimal128(19.., scale) => Sum::<Wide>::boxed(kind(Some(scale))),
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) => {
            Sum::<i128>::boxed(kind(Some(scale)))
        }
        ref other if other.is_integer() => Sum::<i128>::boxed(kind(Some(0))),
        ref other if other.is_floating() => Sum::<Compensated>::boxed(kind(None)),
        _ => return Err(unsupported(field, "summed")),
    })
}

#[derive(Clone)]
struct Kind {
    name: Arc<str>,
    /// `None` for floats.
    scale: Option<i8>,
    result: SumAs,
    may_be_empty: bool,
}

trait Total: Pod + Send + Sync {
    type Value: Copy;
    const STATE_BYTES: usize;
    fn values(input: &dyn Array) -> Result<Cow<'_, [Self::Value]>>;
    fn add(&mut self, value: Self::Value);
    fn merge(&mut self, state: &mut &[u8]);
    fn write(self, row: usize, out: &mut Encoded);
    /// Zero for floats.
    fn exact(self) -> i256;
    fn approximate(self) -> f64;
}

/// For values of up to 64 bits, of which it takes 2^63 to overflow.
impl Total for i128 {
    type Value = i128;
    const STATE_BYTES: usize = WIDE_VARINT_BYTES;

    fn values(input: &dyn Array) -> Result<Cow<'_, [i128]>> {
        Ok(widen(input))
    }

    #[inline(always)]
    fn add(&mut self, value: i128) {
        // Only a decimal that breaks its own precision can saturate, and then `finish` fails.
        *self = self.saturating_add(value);
    }

    #[inline(always)]
    fn merge(&mut self, state: &mut &[u8]) {
        Total::add(self, unzigzag(read_varint(state)));
    }

    #[inline(always)]
    fn write(self, row: usize, out: &mut Encoded) {
        out.push_varint(row, zigzag(self));
    }

    fn exact(self) -> i256 {
        i256::from_i128(self)
    }

    fn approximate(self) -> f64 {
        self as f64
    }
}

/// `low`, plus 2^128 for each time that it wrapped.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Wide {
    low: i128,
    wraps: i128,
}

impl Total for Wide {
    type Value = i128;
    const STATE_BYTES: usize = 2 * WIDE_VARINT_BYTES;

    fn values(input: &dyn Array) -> Result<Cow<'_, [i128]>> {
        Ok(widen(input))
    }

    #[inline(always)]
    fn add(&mut self, value: i128) {
        let (low, wrapped) = self.low.overflowing_add(value);
        self.low = low;
        self.wraps += if wrapped { value.signum() } else { 0 };
    }

    fn merge(&mut self, state: &mut &[u8]) {
        self.add(unzigzag(read_varint(state)));
        self.wraps += unzigzag(read_varint(state));
    }

    fn write(self, row: usize, out: &mut Encoded) {
        out.push_varint(row, zigzag(self.low));
        out.push_varint(row, zigzag(self.wraps));
    }

    fn exact(self) -> i256 {
        i256::from_i128(self.low).wrapping_add(i256::from_parts(0, self.wraps))
    }

    fn approximate(self) -> f64 {
        self.wraps as f64 * 2f64.powi(128) + self.low as f64
    }
}

/// A float sum that keeps what rounding lost, so that the order of the values hardly matters.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Compensated {
    sum: f64,
    lost: f64,
}

impl Total for Compensated {
    type Value = f64;
    const STATE_BYTES: usize = 16;

    fn values(input: &dyn Array) -> Result<Cow<'_, [f64]>> {
        Ok(match input.as_primitive_opt::<Float64Type>() {
            Some(doubles) => doubles.values()[..].into(),
            None => arrow::compute::cast(input, &DataType::Float64)?
                .as_primitive::<Float64Type>()
                .values()
                .to_vec()
                .into(),
        })
    }

    #[inline(always)]
    fn add(&mut self, value: f64) {
        let sum = self.sum + value;
        let from_value = sum - self.sum;
        self.lost += (self.sum - (sum - from_value)) + (value - from_value);
        self.sum = sum;
    }

    fn merge(&mut self, state: &mut &[u8]) {
        if let Some(bytes) = state.split_off(..Self::STATE_BYTES) {
            let other: Self = bytemuck::pod_read_unaligned(bytes);
            self.add(other.sum);
            self.lost += other.lost;
        }
    }

    fn write(self, row: usize, out: &mut Encoded) {
        out.push(row, bytemuck::bytes_of(&self));
    }

    fn exact(self) -> i256 {
        i256::ZERO
    }

    fn approximate(self) -> f64 {
        // With an infinity in the sum, what was lost is NaN.
        if self.sum.is_finite() { self.sum + self.lost } else { self.sum }
    }
}

struct Sum<T: Total> {
    kind: Kind,
    totals: PodArray<T>,
    /// Left out where every group is sure to have a value, and no average is asked for.
    count: Option<Count>,
}

impl<T: Total> Sum<T> {
    fn boxed(kind: Kind) -> Box<dyn Accumulator> {
        let count = (kind.result == SumAs::Average || kind.may_be_empty).then(Count::values);
        Box::new(Self { kind, totals: PodArray::new(), count })
    }
}

impl<T: Total> Accumulator for Sum<T> {
    fn fresh(&self) -> Box<dyn Accumulator> {
        Self::boxed(self.kind.clone())
    }

    fn output(&self) -> (DataType, bool) {
        let data_type = match (self.kind.result, self.kind.scale) {
            (SumAs::Narrow, Some(scale)) => DataType::Decimal128(NARROW_DIGITS, scale),
            (SumAs::Wide, Some(scale)) => DataType::Decimal256(WIDE_DIGITS, scale),
            _ => DataType::Float64,
        };
        (data_type, self.kind.may_be_empty)
    }

    fn allocated_bytes(&self) -> usize {
        self.totals.allocated_bytes() + self.count.as_ref().map_or(0, Count::allocated_bytes)
    }

    fn bytes_to_add(&self, groups: usize) -> usize {
        self.totals.bytes_to_add(groups)
            + self.count.as_ref().map_or(0, |count| count.bytes_to_add(groups))
    }

    fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
        self.totals.try_resize(groups, T::zeroed())?;
        self.count.as_mut().map_or(Ok(()), |count| count.resize(groups))
    }

    fn update(&mut self, ids: &[u32], input: &dyn Array) -> Result<()> {
        let (values, totals) = (T::values(input)?, &mut self.totals[..]);
        let values = &values[..];
        for_each_valid(ids, input, |group, row| totals[group].add(values[row]));
        self.count.as_mut().map_or(Ok(()), |count| count.update(ids, input))
    }

    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
        let totals = &mut self.totals[..];
        ids.iter().zip(&mut *states).for_each(|(&id, state)| totals[id as usize].merge(state));
        if let Some(count) = &mut self.count {
            count.merge(ids, states);
        }
    }

    fn add_state_bytes(&self, groups: Range<usize>, room: &mut [usize]) {
        room.iter_mut().for_each(|bytes| *bytes += T::STATE_BYTES);
        self.count.iter().for_each(|count| count.add_state_bytes(groups.clone(), room));
    }

    fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        self.totals[groups.clone()]
            .iter()
            .enumerate()
            .for_each(|(row, total)| total.write(row, out));
        self.count.iter().for_each(|count| count.write(groups.clone(), out));
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        let totals = self.totals[groups.clone()].iter();
        let counts = self.count.as_ref().map_or(&[][..], |count| &count.counts[groups]);
        let nulls = counts
            .contains(&0)
            .then(|| counts.iter().map(|&count| count > 0).collect::<NullBuffer>());
        if self.kind.result == SumAs::Average {
            let unit = 10f64.powi(self.kind.scale.unwrap_or(0).into());
            let averages = totals
                .zip(counts)
                .map(|(total, &count)| total.approximate() / (count as f64 * unit));
            return Ok(Arc::new(Float64Array::new(averages.collect(), nulls)));
        }
        let Some(scale) = self.kind.scale else {
            return Ok(Arc::new(Float64Array::new(
                totals.map(|total| total.approximate()).collect(),
                nulls,
            )));
        };
        let sums = totals.map(|total| total.exact());
        if self.kind.result == SumAs::Wide {
            let sums = Decimal256Array::new(sums.collect(), nulls);
            return Ok(Arc::new(sums.with_precision_and_scale(WIDE_DIGITS, scale)?));
        }
        let fits = |&sum: &i128| Decimal128Type::is_valid_decimal_precision(sum, NARROW_DIGITS);
        let sums: Option<Vec<i128>> = sums.map(|sum| sum.to_i128().filter(fits)).collect();
        let sums =
            sums.ok_or_else(|| OperatorError::SumOverflow { name: self.kind.name.to_string() })?;
        Ok(Arc::new(
            Decimal128Array::new(sums.into(), nulls)
                .with_precision_and_scale(NARROW_DIGITS, scale)?,
        ))
    }
}
