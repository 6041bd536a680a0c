//! `sum` and `avg`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Decimal128Array, Decimal256Array, Float64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Field};
use memweir::{MemoryError, PodArray};

use super::total::{Compensated, Total, Wide};
use super::{Accumulator, Count, RowGroups};
use crate::error::{OperatorError, Result, unsupported};
use crate::rows::Encoded;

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

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        T::update(&mut self.totals, groups, input)?;
        self.count.as_mut().map_or(Ok(()), |count| count.update(groups, input))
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
        T::write(&self.totals[groups.clone()], out);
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
        if self.kind.result == SumAs::Wide {
            let sums = Decimal256Array::new(totals.map(|total| total.exact()).collect(), nulls);
            return Ok(Arc::new(sums.with_precision_and_scale(WIDE_DIGITS, scale)?));
        }
        let sums: Vec<i128> = totals.map(|total| total.clamped()).collect();
        if !sums.iter().all(|&sum| Decimal128Type::is_valid_decimal_precision(sum, NARROW_DIGITS)) {
            return Err(OperatorError::SumOverflow { name: self.kind.name.to_string() });
        }
        Ok(Arc::new(
            Decimal128Array::new(sums.into(), nulls)
                .with_precision_and_scale(NARROW_DIGITS, scale)?,
        ))
    }
}
