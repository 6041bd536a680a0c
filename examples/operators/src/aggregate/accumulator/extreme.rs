//! `min` and `max`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StringViewArray};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field};
use memweir::{Allocator, MemoryError, PodArray};

use super::fold::fold_integers;
use super::narrow::{NUMBER_BYTES, read_number, write_numbers};
use super::{Accumulator, RowGroups};
use crate::error::{Result, unsupported};
use crate::rows::{
    Encoded, build_bytes, build_fixed, cast_exactly, for_each_value, is_bytes, read_varint,
};

pub(crate) fn extreme(
    field: &Field,
    is_max: bool,
    may_be_empty: bool,
) -> Result<Box<dyn Accumulator>> {
    let kind = Kind { data_type: field.data_type().clone(), is_max, may_be_empty };
    match field.data_type() {
        DataType::Interval(_) | DataType::Decimal256(..) => {
            Err(unsupported(field, "the input of min or max"))
        }
        other if other.is_primitive() || *other == DataType::Boolean => {
            Ok(Box::new(Number { kind, ranks: PodArray::new() }))
        }
        other if is_bytes(other) || matches!(other, DataType::FixedSizeBinary(_)) => {
            Ok(Box::new(Text { kind, values: Vec::new(), value_bytes: 0 }))
        }
        _ => Err(unsupported(field, "the input of min or max")),
    }
}

#[derive(Clone)]
struct Kind {
    data_type: DataType,
    is_max: bool,
    may_be_empty: bool,
}

/// Keeps the highest *rank* of each group: a number that orders as the values do, and for `min`
/// the other way round.
struct Number {
    kind: Kind,
    ranks: PodArray<i128>,
}

/// Below every rank, since even 38 digits leave the ends of the range free.
const NO_RANK: i128 = i128::MIN;

/// The bits of a float's sign, and of its infinity.
#[derive(Clone, Copy)]
struct FloatBits(i128, i128);

impl FloatBits {
    const NANS_FROM: i128 = 1 << 64;

    fn of(data_type: &DataType) -> Option<Self> {
        match data_type {
            DataType::Float16 => Some(Self(1 << 15, 0x7c00)),
            DataType::Float32 => Some(Self(1 << 31, f32::INFINITY.to_bits().into())),
            DataType::Float64 => Some(Self(1 << 63, f64::INFINITY.to_bits().into())),
            _ => None,
        }
    }

    /// NaNs go above all numbers, and -0 just below +0 so that the result does not depend on order.
    fn rank(self, bits: i128) -> i128 {
        let (Self(sign, infinity), magnitude) = (self, bits & !self.0);
        match magnitude {
            _ if magnitude > infinity => Self::NANS_FROM + bits,
            _ if bits & sign != 0 => !magnitude,
            _ => magnitude,
        }
    }

    fn bits(self, rank: i128) -> i128 {
        match rank {
            Self::NANS_FROM.. => rank - Self::NANS_FROM,
            ..0 => !rank | self.0,
            _ => rank,
        }
    }
}

impl Number {
    fn flip(&self) -> i128 {
        if self.kind.is_max { 0 } else { !0 }
    }
}

impl Accumulator for Number {
    fn fresh(&self) -> Box<dyn Accumulator> {
        Box::new(Self { kind: self.kind.clone(), ranks: PodArray::new() })
    }

    fn output(&self) -> (DataType, bool) {
        (self.kind.data_type.clone(), self.kind.may_be_empty)
    }

    fn allocated_bytes(&self) -> usize {
        self.ranks.allocated_bytes()
    }

    fn bytes_to_add(&self, groups: usize) -> usize {
        self.ranks.bytes_to_add(groups)
    }

    fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
        self.ranks.try_resize(groups, NO_RANK)
    }

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        let (float, flip) = (FloatBits::of(&self.kind.data_type), self.flip());
        fold_integers(&mut self.ranks, groups, input, |kept, value| {
            let rank = float.map_or(value, |float| float.rank(value)) ^ flip;
            // A branch that is seldom taken, so rows of one group do not wait for each other.
            if rank > *kept {
                *kept = rank;
            }
        });
        Ok(())
    }

    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
        for (&id, state) in ids.iter().zip(states) {
            let (kept, number) = (&mut self.ranks[id as usize], read_number(state));
            let rank = if number == -1 { NO_RANK } else { number + i128::from(number < 0) };
            *kept = rank.max(*kept);
        }
    }

    fn add_state_bytes(&self, _: Range<usize>, room: &mut [usize]) {
        room.iter_mut().for_each(|bytes| *bytes += NUMBER_BYTES);
    }

    fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        // Negative ranks leave -1 to `NO_RANK`, so that an empty group does not widen the column.
        let number = |&rank: &i128| if rank == NO_RANK { -1 } else { rank - i128::from(rank < 0) };
        write_numbers(self.ranks[groups].iter().map(number), out);
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        let (ranks, data_type) = (&self.ranks[groups], &self.kind.data_type);
        let nulls = ranks
            .contains(&NO_RANK)
            .then(|| ranks.iter().map(|&rank| rank != NO_RANK).collect::<NullBuffer>());
        let float = FloatBits::of(data_type);
        let value = |&rank: &i128| match rank {
            NO_RANK => 0,
            _ => float.map_or(rank ^ self.flip(), |float| float.bits(rank ^ self.flip())),
        };
        let Some(width) = data_type.primitive_width() else {
            return Ok(Arc::new(BooleanArray::new(
                ranks.iter().map(|rank| value(rank) == 1).collect(),
                nulls,
            )));
        };
        let values: Vec<[u8; 16]> = ranks.iter().map(|rank| value(rank).to_le_bytes()).collect();
        Ok(build_fixed(data_type, width, values.iter().map(|bytes| &bytes[..]), nulls)?)
    }
}

struct Text {
    kind: Kind,
    values: Vec<Option<Box<[u8]>>>,
    value_bytes: usize,
}

/// About what the heap adds to a small block.
const BOX_OVERHEAD_BYTES: usize = 24;

impl Text {
    #[inline(always)]
    fn offer(&mut self, group: usize, value: &[u8]) {
        let beats = |kept: &[u8]| match (value.first(), kept.first()) {
            // Most comparisons are decided by the first byte, which spares a call to `memcmp`.
            (Some(offered), Some(kept)) if offered != kept => (offered > kept) == self.kind.is_max,
            _ => value != kept && (value > kept) == self.kind.is_max,
        };
        if self.values[group].as_deref().is_none_or(beats) {
            self.value_bytes += value.len() + BOX_OVERHEAD_BYTES;
            let old = self.values[group].replace(value.into());
            self.value_bytes -= old.map_or(0, |old| old.len() + BOX_OVERHEAD_BYTES);
        }
    }

    /// A view has its string's first four bytes, padded with zeros, which rule out most rows.
    fn offer_views(&mut self, group: usize, texts: &StringViewArray) {
        let (flip, mut best) = (if self.kind.is_max { 0 } else { !0 }, 0);
        for (row, &view) in texts.views().iter().enumerate() {
            let prefix = ((view >> 32) as u32).swap_bytes() ^ flip;
            if prefix >= best && texts.is_valid(row) {
                best = prefix;
                self.offer(group, texts.value(row).as_bytes());
            }
        }
    }
}

impl Accumulator for Text {
    fn fresh(&self) -> Box<dyn Accumulator> {
        Box::new(Self { kind: self.kind.clone(), values: Vec::new(), value_bytes: 0 })
    }

    fn output(&self) -> (DataType, bool) {
        (self.kind.data_type.clone(), self.kind.may_be_empty)
    }

    fn allocated_bytes(&self) -> usize {
        self.values.capacity() * size_of::<Box<[u8]>>() + self.value_bytes
    }

    /// The values' own bytes are the caller's to add.
    fn bytes_to_add(&self, groups: usize) -> usize {
        let wanted = self.values.len() + groups;
        let grown = if wanted > self.values.capacity() {
            wanted.max(2 * self.values.capacity())
        } else {
            0
        };
        Allocator::footprint(grown * size_of::<Box<[u8]>>()) + groups * BOX_OVERHEAD_BYTES
    }

    fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
        let dropped = self.values.iter().skip(groups).flatten();
        self.value_bytes -= dropped.map(|value| value.len() + BOX_OVERHEAD_BYTES).sum::<usize>();
        self.values.resize(groups, None);
        Ok(())
    }

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        if !is_bytes(input.data_type()) {
            return self.update(groups, &arrow::compute::cast(input, &DataType::LargeBinary)?);
        }
        match (groups, input.as_string_view_opt()) {
            (RowGroups::One(group), Some(texts)) => self.offer_views(group, texts),
            (RowGroups::One(group), None) => for_each_value(input, |_, it| self.offer(group, it)),
            (RowGroups::Each(ids), _) => {
                for_each_value(input, |row, value| self.offer(ids[row] as usize, value));
            }
        }
        Ok(())
    }

    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
        for (&id, state) in ids.iter().zip(states) {
            if let Some(value) = (read_varint(state) as usize)
                .checked_sub(1)
                .and_then(|length| state.split_off(..length))
            {
                self.offer(id as usize, value);
            }
        }
    }

    fn add_state_bytes(&self, groups: Range<usize>, room: &mut [usize]) {
        room.iter_mut().for_each(|bytes| *bytes += 10);
        groups.zip(room).for_each(|(group, bytes)| *bytes += self.result_bytes(group..group + 1));
    }

    fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        for (row, value) in self.values[groups].iter().enumerate() {
            out.push_varint(row, value.as_ref().map_or(0, |value| value.len() as u128 + 1));
            out.push(row, value.as_deref().unwrap_or_default());
        }
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        let (kept, data_type) = (&self.values[groups], &self.kind.data_type);
        let nulls =
            kept.contains(&None).then(|| kept.iter().map(Option::is_some).collect::<NullBuffer>());
        let values: Vec<&[u8]> =
            kept.iter().map(|value| value.as_deref().unwrap_or_default()).collect();
        let layout = if is_bytes(data_type) { data_type } else { &DataType::LargeBinary };
        Ok(cast_exactly(&build_bytes(layout, &values, nulls)?, data_type)?)
    }

    fn keeps_values(&self) -> bool {
        true
    }

    fn result_bytes(&self, groups: Range<usize>) -> usize {
        self.values[groups].iter().flatten().map(|value| value.len()).sum()
    }
}
