//! A few window functions by name, over rows in any order.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema};

use super::function::{Factory, Frame, FrameAccumulator, Function, Ranking, WindowCall};
use crate::aggregate::Aggregate;
use crate::aggregate::accumulator::{Accumulator, RowGroups};
use crate::error::{OperatorError, Outcome, Result};
use crate::plan::Flow;
use crate::rows::SortKey;

/// A function of a row's place in its partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WindowFunction {
    /// The row's number from one, named `row_number`. Ties are numbered in any order.
    RowNumber,
    /// The number of the first row that ties with it, named `rank`.
    Rank,
    /// The column's sum over the whole partition, named and typed as [`Aggregate::Sum`].
    Sum(String),
}

impl WindowFunction {
    fn bind(&self, input: &Schema) -> Result<WindowCall> {
        let ranking = |name, ranking| WindowCall {
            field: Arc::new(Field::new(name, DataType::Int64, false)),
            function: Function::Ranking(ranking),
        };
        Ok(match self {
            Self::RowNumber => ranking("row_number", Ranking::RowNumber),
            Self::Rank => ranking("rank", Ranking::Rank),
            Self::Sum(column) => {
                let call = Aggregate::Sum(column.clone()).bind(input, false)?;
                let (field, sum) = (call.field(), call.function);
                let accumulator = Factory::<dyn FrameAccumulator>::new(move || {
                    Box::new(PartitionTotals { groups: sum.fresh(), finished: 0 })
                });
                let (arguments, frame) = (vec![column.clone()], Frame::PARTITION);
                WindowCall {
                    field,
                    function: Function::Aggregate { arguments, frame, accumulator },
                }
            }
        })
    }
}

impl Flow {
    /// Gives every row with `functions` appended, computed within its partition in `order`.
    ///
    /// It is a [sort](Self::sort) by partition and order, and then
    /// [`window_in_order`](Self::window_in_order), so no partition has to fit.
    pub fn window(
        self,
        partition_by: &[&str],
        order: &[SortKey],
        functions: &[WindowFunction],
    ) -> Result<Flow> {
        let calls = functions.iter().map(|function| function.bind(&self.schema));
        let calls = calls.collect::<Result<_>>()?;
        let partition_keys = partition_by.iter().map(|&name| SortKey::ascending(name));
        let keys: Vec<_> = partition_keys.chain(order.iter().cloned()).collect();
        let sorted = if keys.is_empty() { self } else { self.sort(&keys)? };
        let order_by: Vec<_> = order.iter().map(|key| &key.column).collect();
        sorted.window_in_order(partition_by, &order_by, calls)
    }
}

/// An aggregation's function over whole partitions, each of which is one of its groups.
struct PartitionTotals {
    groups: Box<dyn Accumulator>,
    finished: usize,
}

impl FrameAccumulator for PartitionTotals {
    fn reset(&mut self) -> Outcome {
        Ok(self.groups.resize(self.finished + 1)?)
    }

    fn add(&mut self, arguments: &[ArrayRef], rows: Range<usize>) -> Outcome {
        let values = arguments[0].slice(rows.start, rows.len());
        Ok(self.groups.update(RowGroups::One(self.finished), &values)?)
    }

    fn retract(&mut self, _: &[ArrayRef], _: Range<usize>) -> Outcome {
        Err(OperatorError::InvalidPlan("a total's frame cannot move").into())
    }

    fn evaluate(&mut self, _: bool) -> Outcome<usize> {
        self.finished += 1;
        Ok(0)
    }

    fn take_results(&mut self) -> Outcome<ArrayRef> {
        let totals = self.groups.finish(0..std::mem::take(&mut self.finished))?;
        self.groups.resize(0)?;
        Ok(totals)
    }

    fn state_bytes(&self) -> usize {
        0
    }
}
