//! Any of DataFusion's aggregate functions as a window's accumulator.
//!
//! Its accumulator gets the calls that DataFusion's own window would make, cut at the ends of batches.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::compute::filter;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, SlidingAggregateWindowExpr};
use datafusion::physical_plan::WindowExpr;
use memweir::Error;
use memweir_operators::window::FrameAccumulator;

use crate::error::to_memweir;
use crate::exec::restore::for_each_piece;

/// The aggregate that `function` is, if it is one.
pub(super) fn as_aggregate(function: &dyn WindowExpr) -> Option<&AggregateFunctionExpr> {
    let any = function.as_any();
    let plain = any.downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr);
    plain.or(any.downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr))
}

pub(super) struct Bridge {
    function: Arc<dyn WindowExpr>,
    /// Of the function's arguments. A further column is its `FILTER`.
    types: Vec<DataType>,
    /// The result of an empty frame.
    default: ScalarValue,
    accumulator: Option<Box<dyn Accumulator>>,
    results: Vec<ScalarValue>,
    /// Empty between calls. A moving frame makes one or two calls for each row.
    slices: Vec<ArrayRef>,
}

impl Bridge {
    pub(super) fn new(
        function: Arc<dyn WindowExpr>,
        types: Vec<DataType>,
        default: ScalarValue,
    ) -> Self {
        Self {
            function,
            types,
            default,
            accumulator: None,
            results: Vec::new(),
            slices: Vec::new(),
        }
    }

    /// Calls `apply` with those of `rows` that pass the filter.
    fn with_rows(
        &mut self,
        arguments: &[ArrayRef],
        rows: Range<usize>,
        apply: impl Fn(&mut dyn Accumulator, &[ArrayRef]) -> Result<()>,
    ) -> Result<()> {
        let Self { accumulator, types, slices, .. } = self;
        let (accumulator, mask) = (started(accumulator)?, arguments.get(types.len()));
        if arguments.iter().map(|column| column.data_type()).eq(&*types) {
            slices.extend(arguments.iter().map(|column| column.slice(rows.start, rows.len())));
            let outcome = apply(accumulator, slices);
            slices.clear();
            return outcome;
        }
        for_each_piece(
            &Vec::from_iter(arguments.iter().zip(&*types)),
            rows,
            &mut |mut values, rows| {
                if let Some(mask) = mask {
                    let mask = as_boolean_array(mask)?.slice(rows.start, rows.len());
                    for column in &mut values {
                        *column = filter(column, &mask)?;
                    }
                }
                apply(accumulator, &values)
            },
        )
    }
}

fn started(accumulator: &mut Option<Box<dyn Accumulator>>) -> Result<&mut dyn Accumulator> {
    match accumulator {
        Some(accumulator) => Ok(&mut **accumulator),
        None => internal_err!("no partition has been started"),
    }
}

impl FrameAccumulator for Bridge {
    fn reset(&mut self) -> Result<(), Error> {
        self.accumulator = None;
        let accumulator = match as_aggregate(&*self.function) {
            Some(aggregate) if self.function.as_any().is::<SlidingAggregateWindowExpr>() => {
                aggregate.create_sliding_accumulator()
            }
            Some(aggregate) => aggregate.create_accumulator(),
            None => internal_err!("{} is no aggregate", self.function.name()),
        };
        self.accumulator = Some(accumulator.map_err(to_memweir)?);
        Ok(())
    }

    fn add(&mut self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<(), Error> {
        self.with_rows(arguments, rows, |it, values| it.update_batch(values)).map_err(to_memweir)
    }

    fn retract(&mut self, arguments: &[ArrayRef], rows: Range<usize>) -> Result<(), Error> {
        self.with_rows(arguments, rows, |it, values| it.retract_batch(values)).map_err(to_memweir)
    }

    fn evaluate(&mut self, is_empty: bool) -> Result<usize, Error> {
        let result = match is_empty {
            true => self.default.clone(),
            false => {
                started(&mut self.accumulator).and_then(|it| it.evaluate()).map_err(to_memweir)?
            }
        };
        let bytes = result.size() - size_of::<ScalarValue>();
        self.results.push(result);
        Ok(bytes)
    }

    fn take_results(&mut self) -> Result<ArrayRef, Error> {
        ScalarValue::iter_to_array(std::mem::take(&mut self.results)).map_err(to_memweir)
    }

    fn state_bytes(&self) -> usize {
        self.accumulator.as_ref().map_or(0, |accumulator| accumulator.size())
    }
}
