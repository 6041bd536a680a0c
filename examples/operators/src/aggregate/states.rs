//! The states of all of an aggregation's functions, for groups numbered from zero.

use std::ops::Range;

use arrow::array::{ArrayRef, NullArray, RecordBatch};
use memweir::MemoryError;
use memweir::spill::Record;

use super::accumulator::{Accumulator, RowGroups};
use crate::error::Result;
use crate::rows::Encoded;

pub(crate) struct States {
    /// Each function with the column that it reads.
    functions: Vec<(Box<dyn Accumulator>, Option<usize>)>,
}

impl States {
    pub(crate) fn new(functions: Vec<(Box<dyn Accumulator>, Option<usize>)>) -> Self {
        Self { functions }
    }

    pub(crate) fn fresh(&self) -> Self {
        Self::new(
            self.functions.iter().map(|(function, column)| (function.fresh(), *column)).collect(),
        )
    }

    fn each(&self) -> impl Iterator<Item = &dyn Accumulator> {
        self.functions.iter().map(|(function, _)| &**function)
    }

    pub(crate) fn allocated_bytes(&self) -> usize {
        self.each().map(Accumulator::allocated_bytes).sum()
    }

    pub(crate) fn bytes_to_add(&self, groups: usize) -> usize {
        self.each().map(|function| function.bytes_to_add(groups)).sum()
    }

    /// The most that the functions keep of a batch of `data_bytes`, or copy while they read it.
    pub(crate) fn kept_bytes(&self, data_bytes: usize) -> usize {
        data_bytes * self.each().filter(|function| function.keeps_values()).count().max(1)
    }

    /// The most that one group's states take when written, without the values that they keep.
    pub(crate) fn written_bytes(&self) -> usize {
        let mut room = [0];
        self.each().for_each(|function| function.add_state_bytes(0..0, &mut room));
        room[0]
    }

    pub(crate) fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
        self.functions.iter_mut().try_for_each(|(function, _)| function.resize(groups))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub(crate) fn update(&mut self, groups: RowGroups<'_>, batch: &RecordBatch) -> Result<()> {
        let nothing = NullArray::new(batch.num_rows());
        self.functions.iter_mut().try_for_each(|(function, column)| match column {
            Some(column) => function.update(groups, batch.column(*column)),
            None => function.update(groups, &nothing),
        })
    }

    /// Merges the states in the values of `records`.
    pub(crate) fn merge(&mut self, ids: &[u32], records: &[Record<'_>]) {
        let mut states: Vec<&[u8]> = records.iter().map(|record| record.value).collect();
        self.functions.iter_mut().for_each(|(function, _)| function.merge(ids, &mut states));
    }

    /// Replaces the rows of `out` by the states of `groups`.
    pub(crate) fn write(&self, groups: Range<usize>, out: &mut Encoded) {
        if self.each().any(Accumulator::keeps_values) {
            let mut room = vec![0; groups.len()];
            self.each().for_each(|function| function.add_state_bytes(groups.clone(), &mut room));
            out.begin(room.into_iter(), 0);
        } else {
            out.begin(std::iter::repeat_n(self.written_bytes(), groups.len()), 0);
        }
        self.each().for_each(|function| function.write(groups.clone(), out));
    }

    pub(crate) fn finish(&self, groups: Range<usize>) -> Result<Vec<ArrayRef>> {
        self.each().map(|function| function.finish(groups.clone())).collect()
    }

    /// The bytes of the results of `groups` that vary in size.
    pub(crate) fn result_bytes(&self, groups: Range<usize>) -> usize {
        self.each().map(|function| function.result_bytes(groups.clone())).sum()
    }
}
