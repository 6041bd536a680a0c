//! Lets one aggregation finish what another began, by passing states in a binary column.

use std::ops::Range;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use memweir::MemoryError;

use super::{Accumulator, RowGroups};
use crate::error::Result;
use crate::rows::{Encoded, build_bytes, for_each_value};

/// Gives states in place of results.
pub(crate) struct ToStates(pub(crate) Box<dyn Accumulator>);

/// Takes states in place of values.
pub(crate) struct FromStates(pub(crate) Box<dyn Accumulator>);

macro_rules! as_inner {
    () => {
        fn fresh(&self) -> Box<dyn Accumulator> {
            Box::new(Self(self.0.fresh()))
        }

        fn allocated_bytes(&self) -> usize {
            self.0.allocated_bytes()
        }

        fn bytes_to_add(&self, groups: usize) -> usize {
            self.0.bytes_to_add(groups)
        }

        fn resize(&mut self, groups: usize) -> Result<(), MemoryError> {
            self.0.resize(groups)
        }

        fn merge(&mut self, ids: &[u32], states: &mut [&[u8]]) {
            self.0.merge(ids, states);
        }

        fn add_state_bytes(&self, groups: Range<usize>, room: &mut [usize]) {
            self.0.add_state_bytes(groups, room);
        }

        fn write(&self, groups: Range<usize>, out: &mut Encoded) {
            self.0.write(groups, out);
        }

        fn keeps_values(&self) -> bool {
            self.0.keeps_values()
        }

        fn result_bytes(&self, groups: Range<usize>) -> usize {
            self.0.result_bytes(groups)
        }
    };
}

impl Accumulator for ToStates {
    as_inner!();

    fn output(&self) -> (DataType, bool) {
        (DataType::LargeBinary, false)
    }

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        self.0.update(groups, input)
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        let (mut room, mut states) = (vec![0; groups.len()], Encoded::default());
        self.0.add_state_bytes(groups.clone(), &mut room);
        states.begin(room.into_iter(), 0);
        self.0.write(groups, &mut states);
        Ok(build_bytes(&DataType::LargeBinary, &states.iter().collect::<Vec<_>>(), None)?)
    }
}

impl Accumulator for FromStates {
    as_inner!();

    fn output(&self) -> (DataType, bool) {
        self.0.output()
    }

    fn update(&mut self, groups: RowGroups<'_>, input: &dyn Array) -> Result<()> {
        let mut states = vec![&[][..]; input.len()];
        for_each_value(input, |row, state| states[row] = state);
        self.0.merge(&groups.ids(input.len()), &mut states);
        Ok(())
    }

    fn finish(&self, groups: Range<usize>) -> Result<ArrayRef> {
        self.0.finish(groups)
    }
}
