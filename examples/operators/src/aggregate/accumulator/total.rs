//! The running total of one group.
//!
//! It is wide enough never to overflow, so whether a sum fits in 38 digits does not depend on the
//! order in which spilled parts of it meet.

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, i256};
use bytemuck::{Pod, Zeroable};

use super::fold::{RowGroups, fold, fold_integers};
use super::narrow::{NUMBER_BYTES, read_number, write_numbers};
use crate::error::Result;
use crate::rows::Encoded;

pub(super) trait Total: Pod + Send + Sync {
    const STATE_BYTES: usize;
    fn update(totals: &mut [Self], groups: RowGroups<'_>, input: &dyn Array) -> Result<()>;
    fn merge(&mut self, state: &mut &[u8]);
    fn write(totals: &[Self], out: &mut Encoded);
    /// Zero for floats.
    fn exact(self) -> i256;
    fn approximate(self) -> f64;

    /// The exact total if 128 bits hold it, and otherwise a number of more than 38 digits.
    fn clamped(self) -> i128 {
        self.exact().to_i128().unwrap_or(i128::MAX)
    }
}

/// For values of up to 64 bits, of which it takes 2^63 to overflow.
impl Total for i128 {
    const STATE_BYTES: usize = NUMBER_BYTES;

    fn update(totals: &mut [Self], groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        fold_integers(totals, groups, input, add_saturating);
        Ok(())
    }

    #[inline(always)]
    fn merge(&mut self, state: &mut &[u8]) {
        add_saturating(self, read_number(state));
    }

    fn write(totals: &[Self], out: &mut Encoded) {
        write_numbers(totals.iter().copied(), out);
    }

    fn exact(self) -> i256 {
        i256::from_i128(self)
    }

    fn approximate(self) -> f64 {
        self as f64
    }

    fn clamped(self) -> i128 {
        self
    }
}

/// Only a decimal that breaks its own precision can saturate, and then its sum is an error.
#[inline(always)]
fn add_saturating(total: &mut i128, value: i128) {
    // A branch keeps the check out of the chain of additions to one group.
    #[cold]
    #[inline(never)]
    fn bound(value: i128) -> i128 {
        if value < 0 { i128::MIN } else { i128::MAX }
    }
    *total = total.checked_add(value).unwrap_or_else(|| bound(value));
}

/// `low`, plus 2^128 for each time that it wrapped.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Wide {
    low: i128,
    wraps: i128,
}

impl Wide {
    #[inline(always)]
    fn add(&mut self, value: i128) {
        let (low, wrapped) = self.low.overflowing_add(value);
        self.low = low;
        if wrapped {
            std::hint::cold_path();
            self.wraps += value.signum();
        }
    }
}

impl Total for Wide {
    const STATE_BYTES: usize = 2 * NUMBER_BYTES;

    fn update(totals: &mut [Self], groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        fold(
            totals,
            groups,
            input,
            &input.as_primitive::<Decimal128Type>().values()[..],
            Self::add,
        );
        Ok(())
    }

    #[inline(always)]
    fn merge(&mut self, state: &mut &[u8]) {
        self.add(read_number(state));
        self.wraps += read_number(state);
    }

    fn write(totals: &[Self], out: &mut Encoded) {
        write_numbers(totals.iter().map(|total| total.low), out);
        write_numbers(totals.iter().map(|total| total.wraps), out);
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
pub(super) struct Compensated {
    sum: f64,
    lost: f64,
}

impl Compensated {
    #[inline(always)]
    fn add(&mut self, value: f64) {
        let sum = self.sum + value;
        let from_value = sum - self.sum;
        self.lost += (self.sum - (sum - from_value)) + (value - from_value);
        self.sum = sum;
    }
}

impl Total for Compensated {
    const STATE_BYTES: usize = 16;

    fn update(totals: &mut [Self], groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        let doubles = arrow::compute::cast(input, &DataType::Float64)?;
        fold(totals, groups, input, &doubles.as_primitive::<Float64Type>().values()[..], Self::add);
        Ok(())
    }

    fn merge(&mut self, state: &mut &[u8]) {
        if let Some(bytes) = state.split_off(..Self::STATE_BYTES) {
            let other: Self = bytemuck::pod_read_unaligned(bytes);
            self.add(other.sum);
            self.lost += other.lost;
        }
    }

    fn write(totals: &[Self], out: &mut Encoded) {
        totals.iter().enumerate().for_each(|(row, total)| out.push(row, bytemuck::bytes_of(total)));
    }

    fn exact(self) -> i256 {
        i256::ZERO
    }

    fn approximate(self) -> f64 {
        // With an infinity in the sum, or a step that overflowed, what was lost is NaN.
        if self.lost.is_finite() { self.sum + self.lost } else { self.sum }
    }
}
