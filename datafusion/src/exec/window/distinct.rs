//! `count(DISTINCT)` over frames that start with their partition, with no set of the values.
//!
//! Such a frame has a value if it has the first row with that value. A sort by value finds those
//! rows, a second sort restores the order, and a plain `count` then takes only them.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::Result;
use datafusion::functions_aggregate::count::Count;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_plan::WindowExpr;
use datafusion::physical_plan::expressions::{BinaryExpr, Column, case, is_not_null, lit};
use datafusion::physical_plan::windows::PlainAggregateWindowExpr;
use memweir_operators::SortKey;
use memweir_operators::window::{Function, Ranking, WindowCall};

use super::accumulator::as_aggregate;
use crate::error::to_datafusion;
use crate::exec::Expr;
use crate::exec::relation::{Relation, Term};
use crate::version::window_filter;

/// If `function` is such a count: `input` with one more column, and the plain count that reads it.
/// Otherwise both as they are.
pub(super) fn without_set(
    input: Relation,
    partition_by: &[Expr],
    function: &Arc<dyn WindowExpr>,
) -> Result<(Relation, Arc<dyn WindowExpr>)> {
    let (arguments, frame) = (function.expressions(), function.get_window_frame());
    let count = as_aggregate(&**function).filter(|aggregate| {
        aggregate.is_distinct()
            && aggregate.fun().inner().is::<Count>()
            && frame.is_ever_expanding()
    });
    let (Some(count), [argument]) = (count, &arguments[..]) else {
        return Ok((input, Arc::clone(function)));
    };
    let filter = window_filter(&**function)?;
    let value = match filter {
        Some(filter) => Term::guarded(argument, filter, input.schema())?,
        None => Term::of(argument, input.schema())?,
    };
    let occurrence = Arc::new(Column::new(OCCURRENCE, input.schema().fields().len()));
    let numbered = with_occurrences(input, partition_by, value)?;

    let is_first: Expr = Arc::new(BinaryExpr::new(occurrence, Operator::Eq, lit(1u64)));
    let conditions = [is_not_null(Arc::clone(argument))?].into_iter().chain(filter.cloned());
    let is_counted =
        conditions.fold(is_first, |all, one| Arc::new(BinaryExpr::new(all, Operator::And, one)));
    let arguments = vec![case(None, vec![(is_counted, lit(true))], None)?];
    let plain = AggregateExprBuilder::new(Arc::new(count.fun().clone()), arguments)
        .schema(Arc::clone(numbered.schema()))
        .alias(count.name())
        .build()?;
    let (order_by, frame) = (function.order_by(), Arc::clone(frame));
    let plain = PlainAggregateWindowExpr::new(Arc::new(plain), partition_by, order_by, frame, None);
    Ok((numbered, Arc::new(plain)))
}

const OCCURRENCE: &str = "occurrence";

/// Appends each row's number among those of its partition that have the same `value`.
fn with_occurrences(input: Relation, partition_by: &[Expr], value: Term) -> Result<Relation> {
    let (schema, width) = (Arc::clone(input.schema()), input.schema().fields().len());
    let payload = (0..width).map(|column| Ok(Term::column(column, &schema)));
    let keys = partition_by.iter().map(|key| Ok(Term::of(key, &schema)?.for_order()));
    let terms = payload.chain(keys).chain([value.for_order(), Term::row_numbers()].map(Ok));
    let evaluated = input.evaluate(terms.collect::<Result<_>>()?).narrowed()?;

    let names = evaluated.names().split_off(width);
    let order: Vec<_> = names.iter().map(SortKey::ascending).collect();
    let field = Arc::new(Field::new(OCCURRENCE, DataType::UInt64, false));
    let fields: Vec<_> = schema.fields().iter().chain([&field]).cloned().collect();
    let columns = [&evaluated.columns[..width], &[evaluated.flow.schema().fields().len()]].concat();
    let call = WindowCall { field, function: Function::Ranking(Ranking::RowNumber) };
    let last = names.len() - 1;
    let flow = evaluated.flow.sort(&order).and_then(|sorted| {
        sorted.window_in_order(&names[..last], &[""; 0], vec![call])?.sort(&order[last..])
    });
    Ok(Relation::new(flow.map_err(to_datafusion)?, &Arc::new(Schema::new(fields)), columns))
}
