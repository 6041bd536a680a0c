//! `count(*)` and `count(column)`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Int64Array};
use arrow::datatypes::DataType;
use memweir::{MemoryError, PodArray};

use super::{Accumulator, for_each_valid};
use crate::error::Result;
use crate::rows::{Encoded, read_varint};

const STATE_BYTES: usize = 10;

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

    fn update(&mut self, ids: &[u32], input: &dyn Array) -> Result<()> {
        let counts = &mut self.counts[..];
        match self.skips_nulls {
            true => for_each_valid(ids, input, |group, _| counts[group] += 1),
            false => ids.iter().for_each(|&id| counts[id as usize] += 1),
        }
        Ok(())
    }

    fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
        let counts = &mut self.counts[..];
        ids.iter()
            .zip(states)
            .for_each(|(&id, state)| counts[id as usize] += read_varint(state) as i64);
    }

    fn add_state_bytes(&self, _: Range<usize>, room: &mut [usize]) {
        room.iter_mut().for_each(|bytes| *bytes += STATE_BYTES);
    }

    fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        self.counts[groups]
            .iter()
            .enumerate()
            .for_each(|(row, &count)| out.push_varint(row, count as u128));
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from(self.counts[groups].to_vec())))
    }
}
