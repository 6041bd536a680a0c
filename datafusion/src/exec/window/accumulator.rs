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
use datafusion::physical_expr::window::{
    AggregateWindowExpr, PlainAggregateWindowExpr, SlidingAggregateWindowExpr,
};
use datafusion::physical_plan::WindowExpr;
use memweir::Error;
use memweir_operators::cast_exactly;
use memweir_operators::window::FrameAccumulator;

use crate::error::to_memweir;

/// The two views of `function`, if it is an aggregate.
pub(super) fn as_aggregate(
    function: &dyn WindowExpr,
) -> Option<(&dyn AggregateWindowExpr, &AggregateFunctionExpr)> {
    let any = function.as_any();
    match any.downcast_ref::<PlainAggregateWindowExpr>() {
        Some(plain) => Some((plain, plain.get_aggregate_expr())),
        None => {
            let sliding = any.downcast_ref::<SlidingAggregateWindowExpr>()?;
            Some((sliding, sliding.get_aggregate_expr()))
        }
    }
}

pub(super) struct Bridge {
    function: Arc<dyn WindowExpr>,
    /// Of the function's arguments. A further column is its `FILTER`.
    types: Vec<DataType>,
    /// The result of an empty frame.
    default: ScalarValue,
    accumulator: Option<Box<dyn Accumulator>>,
    /// The rows of one call. The list is reused.
    values: Vec<ArrayRef>,
    results: Vec<ScalarValue>,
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
            values: Vec::new(),
            results: Vec::new(),
        }
    }

    fn accumulator(&mut self) -> Result<&mut dyn Accumulator> {
        let accumulator = match (self.accumulator.take(), as_aggregate(&*self.function)) {
            (Some(accumulator), _) => accumulator,
            (None, Some((window, _))) => window.get_accumulator()?,
            (None, None) => return internal_err!("{} is no aggregate", self.function.name()),
        };
        Ok(&mut **self.accumulator.insert(accumulator))
    }

    /// Calls `apply` with those of `rows` that pass the filter.
    fn with_rows(
        &mut self,
        arguments: &[ArrayRef],
        rows: Range<usize>,
        apply: impl FnOnce(&mut dyn Accumulator, &[ArrayRef]) -> Result<()>,
    ) -> Result<()> {
        let mask = arguments.get(self.types.len()).map(|mask| mask.slice(rows.start, rows.len()));
        let mut values = std::mem::take(&mut self.values);
        for (column, data_type) in arguments.iter().zip(&self.types) {
            let mut column = column.slice(rows.start, rows.len());
            if let Some(mask) = &mask {
                column = filter(&column, as_boolean_array(mask)?)?;
            }
            values.push(cast_exactly(&column, data_type)?);
        }
        apply(self.accumulator()?, &values)?;
        values.clear();
        self.values = values;
        Ok(())
    }
}

impl FrameAccumulator for Bridge {
    fn reset(&mut self) -> Result<(), Error> {
        self.accumulator = None;
        self.accumulator().map(drop).map_err(to_memweir)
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
            false => self.accumulator().and_then(|it| it.evaluate()).map_err(to_memweir)?,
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
