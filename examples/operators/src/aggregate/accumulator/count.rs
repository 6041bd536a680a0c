//! `count(*)` and `count(column)`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use memweir::{MemoryError, PodArray};

use super::fold::fold;
use super::narrow::{NUMBER_BYTES, read_number, write_numbers};
use super::{Accumulator, RowGroups};
use crate::error::Result;
use crate::rows::Encoded;

pub(crate) struct Count {
    skips_nulls: bool,
    pub(super) counts: PodArray<i64>,
}

impl Count {
    pub(crate) fn rows() -> Self {
        Self { skips_nulls: false, counts: PodArray::new() }
    }

    pub(crate) fn values() -> Self {
        Self { skips_nulls: true, ..Self::rows() }
    }
}

impl Accumulator for Count {
    fn fresh(&self) -> Box<dyn Accumulator> {
        Box::new(Self { skips_nulls: self.skips_nulls, counts: PodArray::new() })
    }

    fn output(&self) -> (DataType, bool) {
        (DataType::Int64, false)
    }

    fn allocated_bytes(&self) -> usize {
        self.counts.allocated_bytes()
    }

    fn bytes_to_add(&self, groups: usize) -> usize {
        self.counts.bytes_to_add(groups)
    }

    fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
        self.counts.try_resize(groups, 0)
    }

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        let counts = &mut self.counts[..];
        let skipped = if self.skips_nulls { input.logical_null_count() } else { 0 };
        match (groups, skipped) {
            (RowGroups::One(group), _) => counts[group] += (input.len() - skipped) as i64,
            (RowGroups::Each(ids), 0) => ids.iter().for_each(|&id| counts[id as usize] += 1),
            (RowGroups::Each(ids), _) => fold(counts, groups, input, ids, |count, _| *count += 1),
        }
        Ok(())
    }

    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
        let counts = &mut self.counts[..];
        ids.iter()
            .zip(states)
            .for_each(|(&id, state)| counts[id as usize] += read_number(state) as i64);
    }

    fn add_state_bytes(&self, _: Range<usize>, room: &mut [usize]) {
        room.iter_mut().for_each(|bytes| *bytes += NUMBER_BYTES);
    }

    fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        write_numbers(self.counts[groups].iter().map(|&count| count.into()), out);
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from(self.counts[groups].to_vec())))
    }
}
