//! Finds the values at a percentile's position, in passes over values that have no order.
//!
//! Each pass makes a histogram of the range that holds the position, and narrows that range to the
//! values of one bucket. A pass decides at least seven bits, and about four passes are usual.

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, i256};

use super::feed::BoundCall;
use crate::error::{OperatorError, Result};
use crate::rows::{build_fixed, cast_exactly};

const BUCKETS: usize = 256;

/// What one percentile's histogram takes.
pub(super) const SEARCH_BYTES: usize = BUCKETS * size_of::<Bucket>();

#[derive(Clone, Copy)]
struct Bucket {
    count: u64,
    least: i256,
    most: i256,
}

const EMPTY: Bucket = Bucket { count: 0, least: i256::MAX, most: i256::MIN };

/// Turns values into integers that order as they do, and back.
#[derive(Clone, Copy)]
struct Ordinals {
    width: usize,
    is_signed: bool,
    /// The bits to flip in a negative value: all but the sign of a float.
    flipped: i256,
}

impl Ordinals {
    fn of(data_type: &DataType, width: usize) -> Self {
        let magnitude = if data_type.is_floating() { (1 << (8 * width - 1)) - 1 } else { 0 };
        Self {
            width,
            is_signed: !data_type.is_unsigned_integer(),
            flipped: i256::from_i128(magnitude),
        }
    }

    #[inline(always)]
    fn flip(self, bits: i256) -> i256 {
        if bits.is_negative() { bits ^ self.flipped } else { bits }
    }

    #[inline(always)]
    fn for_each(self, values: &[u8], mut visit: impl FnMut(i256)) {
        if self.width == 8 && self.is_signed {
            let bits = values.as_chunks().0.iter().map(|&value| i64::from_le_bytes(value));
            return bits.for_each(|bits| visit(self.flip(i256::from_i128(bits.into()))));
        }
        for value in values.chunks_exact(self.width) {
            let is_negative = self.is_signed && value[self.width - 1] >= 0x80;
            let mut bytes = [if is_negative { 0xff } else { 0 }; 32];
            bytes[..self.width].copy_from_slice(value);
            visit(self.flip(i256::from_le_bytes(bytes)));
        }
    }
}

/// The search for the one or two values at a percentile's position.
pub(super) struct Search {
    data_type: DataType,
    ordinals: Ordinals,
    /// The ranks that are sought, among the values in the range. They are equal or adjacent.
    ranks: [u64; 2],
    weight: f64,
    range: [i256; 2],
    /// Values that differ only in so many low bits share a bucket.
    shift: u8,
    buckets: Vec<Bucket>,
    found: Option<[i256; 2]>,
}

impl Search {
    /// `None` unless `call` is a percentile that has values.
    pub(super) fn new(call: &BoundCall, count: u64) -> Result<Option<Self>> {
        let (Some(percentile), Some(data_type), Some(last)) =
            (call.function.as_percentile(), &call.percentile_of, count.checked_sub(1))
        else {
            return Ok(None);
        };
        let fraction = percentile.fraction()?;
        if !(0.0..=1.0).contains(&fraction) {
            return Err(OperatorError::InvalidPlan("a percentile must be from 0 to 1"));
        }
        let position = fraction * last as f64;
        let mut search = Self {
            data_type: data_type.clone(),
            ordinals: Ordinals::of(data_type, data_type.primitive_width().unwrap_or(1)),
            ranks: [position.floor(), position.ceil()].map(|rank| last.min(rank as u64)),
            weight: position - position.floor(),
            range: [i256::MIN, i256::MAX],
            shift: 0,
            buckets: vec![EMPTY; BUCKETS],
            found: None,
        };
        let unused_bits = 255usize.saturating_sub(8 * search.ordinals.width) as u8;
        search.begin_pass([i256::MIN >> unused_bits, i256::MAX >> unused_bits]);
        Ok(Some(search))
    }

    pub(super) fn is_done(&self) -> bool {
        self.found.is_some()
    }

    fn begin_pass(&mut self, [least, most]: [i256; 2]) {
        let fits = |&shift: &u8| {
            let last_bucket = (most >> shift).checked_sub(least >> shift);
            last_bucket.is_some_and(|last| last < i256::from_i128(BUCKETS as i128))
        };
        (self.range, self.shift) = ([least, most], (0..u8::MAX).find(fits).unwrap_or(u8::MAX));
        self.buckets.fill(EMPTY);
    }

    pub(super) fn count(&mut self, values: &[u8]) {
        let Self { ordinals, range: [least, most], shift, ref mut buckets, found: None, .. } =
            *self
        else {
            return;
        };
        let first = least >> shift;
        ordinals.for_each(values, |value| {
            if least <= value && value <= most {
                let bucket = &mut buckets[(value >> shift).wrapping_sub(first).as_i128() as usize];
                bucket.count += 1;
                bucket.least = bucket.least.min(value);
                bucket.most = bucket.most.max(value);
            }
        });
    }

    /// Ends a pass.
    pub(super) fn narrow(&mut self) {
        if self.is_done() {
            return;
        }
        // Each rank's bucket, and how many values come before that.
        let [(lower, before), (upper, before_upper)] = self.ranks.map(|rank| {
            let mut before = 0;
            for bucket in &self.buckets {
                if rank < before + bucket.count {
                    return (*bucket, before);
                }
                before += bucket.count;
            }
            (EMPTY, before)
        });
        if before != before_upper || lower.least >= lower.most {
            self.found = Some([lower.most, upper.least]);
        } else {
            self.ranks = self.ranks.map(|rank| rank - before);
            self.begin_pass([lower.least, lower.most]);
        }
    }

    pub(super) fn result(&self, call: &BoundCall) -> Result<ArrayRef> {
        let (Some(found), Some(percentile)) = (self.found, call.function.as_percentile()) else {
            return Err(OperatorError::InvalidPlan("the values of a percentile were lost"));
        };
        let values = found.map(|value| self.ordinals.flip(value).to_le_bytes());
        let values = values[..if self.ranks[0] == self.ranks[1] { 1 } else { 2 }].iter();
        let values = values.map(|bytes| &bytes[..]);
        let neighbours = build_fixed(&self.data_type, self.ordinals.width, values, None)?;
        Ok(cast_exactly(
            &percentile.interpolate(&neighbours, self.weight)?,
            call.field.data_type(),
        )?)
    }
}
