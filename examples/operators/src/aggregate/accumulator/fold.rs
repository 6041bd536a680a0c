//! The loops that add a column's values to their groups' states.

use std::borrow::Cow;

use arrow::array::{Array, AsArray};
use arrow::datatypes::ArrowNativeType;

use crate::rows::fixed_values;

/// Which group each row of a column belongs to.
#[derive(Clone, Copy)]
pub(crate) enum RowGroups<'a> {
    /// All are in this one, whose state then stays in registers.
    One(usize),
    Each(&'a [u32]),
}

impl<'a> RowGroups<'a> {
    /// The group of each of `rows` rows.
    pub(super) fn ids(self, rows: usize) -> Cow<'a, [u32]> {
        match self {
            Self::One(group) => vec![group as u32; rows].into(),
            Self::Each(ids) => ids.into(),
        }
    }
}

/// Adds each of `values` to the state of its group, unless its row of `input` is NULL.
#[inline(always)]
pub(super) fn fold<S: Copy, V: Copy>(
    states: &mut [S],
    groups: RowGroups<'_>,
    input: &dyn Array,
    values: &[V],
    add: impl Fn(&mut S, V),
) {
    match (groups, input.logical_nulls().filter(|nulls| nulls.null_count() > 0)) {
        (RowGroups::One(group), nulls) => {
            let mut state = states[group];
            match nulls {
                Some(nulls) => nulls.valid_indices().for_each(|row| add(&mut state, values[row])),
                None => values.iter().for_each(|&value| add(&mut state, value)),
            }
            states[group] = state;
        }
        (RowGroups::Each(ids), Some(nulls)) => {
            nulls.valid_indices().for_each(|row| add(&mut states[ids[row] as usize], values[row]));
        }
        (RowGroups::Each(ids), None) => {
            ids.iter().zip(values).for_each(|(&id, &value)| add(&mut states[id as usize], value));
        }
    }
}

/// [`fold`] over a boolean column, or a primitive one of at most 128 bits. A float is its bits.
pub(super) fn fold_integers<S: Copy>(
    states: &mut [S],
    groups: RowGroups<'_>,
    input: &dyn Array,
    add: impl Fn(&mut S, i128),
) {
    #[inline(never)]
    fn of<T: ArrowNativeType + Into<i128>, S: Copy>(
        states: &mut [S],
        groups: RowGroups<'_>,
        input: &dyn Array,
        add: impl Fn(&mut S, i128),
    ) {
        let values = fixed_values(input, size_of::<T>());
        fold(states, groups, input, values.typed_data::<T>(), |state, it| add(state, it.into()));
    }
    let data_type = input.data_type();
    let is_unsigned = data_type.is_unsigned_integer() || data_type.is_floating();
    match (data_type.primitive_width(), is_unsigned) {
        (Some(1), true) => of::<u8, S>(states, groups, input, add),
        (Some(2), true) => of::<u16, S>(states, groups, input, add),
        (Some(4), true) => of::<u32, S>(states, groups, input, add),
        (Some(8), true) => of::<u64, S>(states, groups, input, add),
        (Some(1), false) => of::<i8, S>(states, groups, input, add),
        (Some(2), false) => of::<i16, S>(states, groups, input, add),
        (Some(4), false) => of::<i32, S>(states, groups, input, add),
        (Some(8), false) => of::<i64, S>(states, groups, input, add),
        (Some(_), _) => of::<i128, S>(states, groups, input, add),
        (None, _) => {
            let flags: Vec<bool> = input.as_boolean().values().iter().collect();
            fold(states, groups, input, &flags, |state, flag| add(state, flag.into()));
        }
    }
}
