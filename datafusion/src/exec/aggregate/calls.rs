//! Which rows each of DataFusion's functions is fed, and the columns that hold them.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::expressions::{Column, Literal};
use datafusion::physical_plan::udaf::AggregateFunctionExpr;
use memweir_operators::SortKey;
use memweir_operators::aggregate::{FunctionCall, InputRows};

use super::bridge::Bridge;
use super::states::{built_in_name, state_types};
use super::{Grouping, Results, whole};
use crate::error::to_datafusion;
use crate::exec::Expr;
use crate::exec::relation::{Evaluated, Relation, Term, place_in};

/// With `DISTINCT`, these give what they give without it for each distinct value once. Any other
/// function is told of `DISTINCT`, and handles that itself.
const DEDUPLICATED: [&str; 8] =
    ["count", "sum", "avg", "median", "percentile_cont", "var", "var_pop", "bit_xor"];

#[derive(Debug)]
pub(super) struct Call {
    bridge: Bridge,
    arguments: Vec<Expr>,
    filter: Option<Expr>,
    /// It gets each distinct value of its first argument once.
    is_distinct: bool,
    order: Vec<PhysicalSortExpr>,
}

impl Call {
    /// `skipped_sort` is the order in which DataFusion would have fed every function.
    pub(super) fn of(
        original: &Arc<AggregateFunctionExpr>,
        filter: Option<Expr>,
        input: &SchemaRef,
        is_staged: bool,
        skipped_sort: Option<&LexOrdering>,
    ) -> Result<Self> {
        let (name, mut function) = (built_in_name(original).unwrap_or(""), Arc::clone(original));
        let is_distinct = is_deduplicated(name, original);
        if is_distinct {
            function = rebuilt(&function, input, function.order_bys())?;
        }
        let fraction = fraction_of(name, &function);
        let (mut function, order) = match is_distinct || fraction.is_some() {
            true => (function, Vec::new()),
            false => with_order(function, skipped_sort)?,
        };
        // These list their rows as they come, so they need not keep sort keys as well.
        let lists_rows = lists_rows(&function);
        if lists_rows && !function.is_reversed() {
            function = rebuilt(&function, input, &[])?;
        }
        let states = state_types(&function, is_staged).filter(|_| !lists_rows);
        let (bridge, arguments) = Bridge::new(function, input, states, fraction)?;
        Ok(Self { bridge, arguments, filter, is_distinct, order })
    }

    /// Its result is a struct of the states that DataFusion's first stage would give.
    pub(super) fn giving_states(
        function: &Arc<AggregateFunctionExpr>,
        filter: Option<Expr>,
        input: &SchemaRef,
        skipped_sort: Option<&LexOrdering>,
    ) -> Result<Self> {
        let (function, order) = with_order(Arc::clone(function), skipped_sort)?;
        let states = state_types(&function, true).filter(|_| !lists_rows(&function));
        let (bridge, arguments) = Bridge::new(function, input, states, None)?;
        Ok(Self { bridge: bridge.giving_states()?, arguments, filter, is_distinct: false, order })
    }

    /// It is fed the columns `states` of `input`, which were computed from `rows`.
    pub(super) fn merging(
        function: &Arc<AggregateFunctionExpr>,
        states: &[Expr],
        filter: Option<Expr>,
        input: &Schema,
        rows: &Schema,
    ) -> Result<Self> {
        let types = states.iter().map(|state| state.data_type(input)).collect::<Result<_>>()?;
        let own_states = state_types(function, true).filter(|_| !lists_rows(function));
        let bridge = Bridge::merging(Arc::clone(function), rows, types, own_states)?;
        Ok(Self { bridge, arguments: states.to_vec(), filter, is_distinct: false, order: vec![] })
    }

    /// For a function that [`lists_values`]: it is fed `values`, and not its argument.
    pub(super) fn reading(self, values: &Expr) -> Self {
        Self { arguments: vec![Arc::clone(values); self.arguments.len()], ..self }
    }
}

fn is_deduplicated(name: &str, function: &AggregateFunctionExpr) -> bool {
    let is_column = function.expressions().into_iter().map(|it| !it.is::<Literal>());
    function.is_distinct()
        && DEDUPLICATED.contains(&name)
        && is_column.enumerate().all(|(at, is_column)| is_column == (at == 0))
}

fn lists_rows(function: &AggregateFunctionExpr) -> bool {
    matches!(built_in_name(function), Some("array_agg" | "string_agg")) && !function.is_distinct()
}

/// Whether the state of `function` is a list of its argument's values, and it needs no group to fit
/// when it is fed those.
pub(super) fn lists_values(function: &AggregateFunctionExpr, input: &Schema) -> bool {
    let name = built_in_name(function).unwrap_or("");
    let (arguments, states) = (function.expressions(), function.state_fields().unwrap_or_default());
    let (Some(value), [state]) = (arguments.first(), &states[..]) else { return false };
    let DataType::List(item) = state.data_type() else { return false };
    (is_deduplicated(name, function) || fraction_of(name, function).is_some())
        && function.order_bys().iter().all(|key| &key.expr == value)
        && value.data_type(input).is_ok_and(|own| own == *item.data_type() && !own.is_nested())
}

/// The order that `function` must be fed in, and the function to feed.
fn with_order(
    function: Arc<AggregateFunctionExpr>,
    skipped_sort: Option<&LexOrdering>,
) -> Result<(Arc<AggregateFunctionExpr>, Vec<PhysicalSortExpr>)> {
    // A function that only benefits from an order, as `first_value` does, can be pre-aggregated.
    if function.order_sensitivity() == AggregateOrderSensitivity::Beneficial
        && let Some(unordered) = Arc::clone(&function).with_beneficial_ordering(false)?
    {
        return Ok((Arc::new(unordered), Vec::new()));
    }
    let order = match function.order_bys() {
        _ if function.fun().order_sensitivity().is_insensitive() => Vec::new(),
        [] => skipped_sort.map_or_else(Vec::new, |order| order.to_vec()),
        own => own.to_vec(),
    };
    Ok((function, order))
}

/// `function` without `DISTINCT`, and with this `ORDER BY`.
fn rebuilt(
    function: &AggregateFunctionExpr,
    input: &SchemaRef,
    order: &[PhysicalSortExpr],
) -> Result<Arc<AggregateFunctionExpr>> {
    AggregateExprBuilder::new(Arc::new(function.fun().clone()), function.expressions())
        .schema(Arc::clone(input))
        .alias(function.name())
        .order_by(order.to_vec())
        .with_ignore_nulls(function.ignore_nulls())
        .build()
        .map(Arc::new)
}

/// The position among its sorted values, if `function` is an exact percentile at a constant one.
fn fraction_of(name: &str, function: &AggregateFunctionExpr) -> Option<f64> {
    let fraction = match name {
        _ if function.is_distinct() => return None,
        "median" => return Some(0.5),
        "percentile_cont" => function.expressions().into_iter().nth(1)?,
        _ => return None,
    };
    let ScalarValue::Float64(Some(fraction)) = *fraction.downcast_ref::<Literal>()?.value() else {
        return None;
    };
    let is_descending = function.order_bys().first().is_some_and(|key| key.options.descending);
    Some(if is_descending { 1.0 - fraction } else { fraction })
}

/// The places of a call's columns among the evaluated terms.
struct Places {
    arguments: Vec<usize>,
    filter: Option<usize>,
    /// Its sort keys, or the value that must be distinct.
    keys: Vec<usize>,
}

/// Groups `input`, and computes `calls`.
pub(super) fn aggregate(input: Relation, grouping: &Grouping, calls: &[Call]) -> Result<Results> {
    let (input, filters) = with_filters(input, calls)?;
    let (evaluated, mut places) = evaluate(input, grouping, calls, &filters)?;
    let evaluated = with_encoded_keys(evaluated, &mut places);
    let names = evaluated.names();
    let bind = |(call, places): (&Call, &Places)| {
        let named = |places: &[usize]| Vec::from_iter(places.iter().map(|&at| names[at].clone()));
        let sort_key = |(key, column): (&PhysicalSortExpr, String)| {
            let SortOptions { descending, nulls_first } = key.options;
            SortKey { column, descending, nulls_first }
        };
        let rows = match named(&places.keys) {
            keys if keys.is_empty() => InputRows::All,
            keys if call.is_distinct => InputRows::Distinct(keys),
            keys => InputRows::Ordered(call.order.iter().zip(keys).map(sort_key).collect()),
        };
        let mut bridge = call.bridge.clone();
        bridge.has_keys = grouping.has_visible_keys();
        FunctionCall {
            function: Arc::new(bridge),
            arguments: named(&places.arguments),
            filter: places.filter.map(|at| names[at].clone()),
            rows,
        }
    };
    let calls: Vec<_> = calls.iter().zip(&places).map(bind).collect();
    let flow = grouping.apply(evaluated, |flow, keys| flow.aggregate_with(keys, &calls));
    let flow = flow.map_err(to_datafusion)?;
    let result = |at| Term::column(grouping.width() + at, flow.schema());
    Ok(Results { terms: (0..calls.len()).map(result).collect(), flow })
}

/// Appends a column for each `FILTER` clause, so that a volatile one is evaluated once. Also returns
/// that column for each call.
fn with_filters(input: Relation, calls: &[Call]) -> Result<(Relation, Vec<Option<Expr>>)> {
    let (mut fields, mut columns) = (input.schema().fields().to_vec(), Vec::new());
    let mut terms = Vec::from_iter((0..fields.len()).map(|at| Term::column(at, input.schema())));
    for call in calls {
        columns
            .push(call.filter.as_ref().map(|_| Arc::new(Column::new("filter", terms.len())) as _));
        if let Some(filter) = &call.filter {
            terms.push(Term::of(filter, input.schema())?);
            fields.push(Arc::new(Field::new("filter", DataType::Boolean, true)));
        }
    }
    let evaluated = input.evaluate(terms);
    let schema = Arc::new(Schema::new(fields));
    Ok((Relation::new(evaluated.flow, &schema, evaluated.columns), columns))
}

/// Evaluates the keys, and then each distinct expression of `calls`.
fn evaluate(
    input: Relation,
    grouping: &Grouping,
    calls: &[Call],
    filters: &[Option<Expr>],
) -> Result<(Evaluated, Vec<Places>)> {
    let (mut terms, mut wanted) = (grouping.terms(input.schema())?, Vec::new());
    let mut places = Vec::new();
    for (index, (call, filter)) in calls.iter().zip(filters).enumerate() {
        let mut place = |expr: &Expr| {
            // An expression could fail in the rows that the filter drops.
            let guard = filter.as_ref().filter(|_| !expr.is::<Column>());
            let owner = is_volatile(expr).then_some(index);
            terms.len() + place_in(&mut wanted, (Arc::clone(expr), guard, owner))
        };
        let arguments: Vec<_> = call.arguments.iter().map(&mut place).collect();
        let keys = match call.is_distinct {
            true => arguments[..1].to_vec(),
            false => call.order.iter().map(|key| place(&key.expr)).collect(),
        };
        places.push(Places { arguments, filter: filter.as_ref().map(place), keys });
    }
    for (expr, guard, _) in wanted {
        terms.push(match guard {
            Some(guard) => Term::guarded(&expr, guard, input.schema())?,
            None => Term::of(&expr, input.schema())?,
        });
    }
    Ok((input.evaluate(terms), places))
}

/// Appends the `keys` of `places` in a form that compares as DataFusion does, and points to those.
fn with_encoded_keys(evaluated: Evaluated, places: &mut [Places]) -> Evaluated {
    let Evaluated { flow, columns } = evaluated;
    let mut keys = Vec::new();
    for key in places.iter_mut().flat_map(|places| &mut places.keys) {
        *key = columns.len() + place_in(&mut keys, columns[*key]);
    }
    let column = |&at: &usize| Term::column(at, flow.schema());
    let encoded = keys.iter().map(|at| column(at).for_order());
    let terms = columns.iter().map(column).chain(encoded).collect();
    whole(flow).evaluate(terms)
}
