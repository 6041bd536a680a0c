//! A host's own aggregate functions, and the rows that each is fed.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, FieldRef};
use arrow::error::ArrowError;

use crate::rows::SortKey;

/// An aggregate function for [`Flow::aggregate_with`](crate::Flow::aggregate_with).
///
/// It reports no sizes, because the allocator measures its states. A call on its accumulator may
/// allocate up to twice what the states take already, besides what new groups and rows add.
pub trait AggregateFunction: fmt::Debug + Send + Sync {
    /// Its result.
    fn field(&self) -> FieldRef;

    /// An accumulator with no groups.
    fn accumulator(&self) -> Result<Box<dyn GroupsAccumulator>, ArrowError>;

    /// The columns of a partial state, if its accumulators can give and merge those. Rows are then
    /// pre-aggregated, which spares sorting them where groups are few. A function whose state keeps
    /// every row gains nothing by that.
    fn state_types(&self) -> Option<Vec<DataType>> {
        None
    }

    /// The function as a percentile of its first argument, if it is one. Its groups then need not
    /// fit in memory.
    fn as_percentile(&self) -> Option<&dyn Percentile> {
        None
    }
}

/// The states of one function, for groups that are numbered from zero.
///
/// Columns come with dictionaries and runs expanded.
pub trait GroupsAccumulator: Send {
    /// Adds each row of `arguments` to its group in `groups`. From now on there are `group_count`
    /// groups, of which some may never get a row.
    fn update(
        &mut self,
        arguments: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<(), ArrowError>;

    /// The result of each group.
    fn finish(self: Box<Self>) -> Result<ArrayRef, ArrowError>;

    /// Removes the first `count` groups and gives their states, as
    /// [`state_types`](AggregateFunction::state_types) lists them. The others are numbered anew.
    fn take_states(&mut self, _count: usize) -> Result<Vec<ArrayRef>, ArrowError> {
        Err(no_states())
    }

    /// As [`update`](Self::update), for rows that are states. A group's rows may follow its states.
    fn merge(
        &mut self,
        _states: &[ArrayRef],
        _groups: &[usize],
        _group_count: usize,
    ) -> Result<(), ArrowError> {
        Err(no_states())
    }
}

fn no_states() -> ArrowError {
    ArrowError::NotYetImplemented("the aggregate function has no partial states".to_owned())
}

/// A function whose result follows from the values at one position in sorted order.
///
/// The values are numbers, dates, times or durations. NULLs are skipped, and floats are in IEEE
/// total order.
pub trait Percentile {
    /// The position, from 0 for the smallest value to 1 for the largest.
    fn fraction(&self) -> Result<f64, ArrowError>;

    /// The result, as one row. `neighbours` has the value at the position, or the two around it.
    /// The position is then `weight` of the way from the first to the second.
    fn interpolate(&self, neighbours: &ArrayRef, weight: f64) -> Result<ArrayRef, ArrowError>;
}

/// A function, and what it reads.
#[derive(Clone, Debug)]
pub struct FunctionCall {
    /// The function.
    pub function: Arc<dyn AggregateFunction>,
    /// The columns that are its arguments.
    pub arguments: Vec<String>,
    /// A boolean column. The function gets only the rows in which that is true.
    pub filter: Option<String>,
    /// Which of a group's rows it gets, and in what order.
    pub rows: InputRows,
}

/// The rows of a group that a function gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InputRows {
    /// All. Those of one driver come in the order of its input.
    All,
    /// All, in this order. One driver's ties come in the order of its input.
    Ordered(Vec<SortKey>),
    /// One for each distinct value of these columns, NULL included.
    Distinct(Vec<String>),
}
