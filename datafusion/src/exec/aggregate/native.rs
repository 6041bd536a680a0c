//! The functions that memweir's hash aggregation has of its own, with DataFusion's result types.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::kernels::zip::zip;
use datafusion::arrow::compute::{is_null, nullif};
use datafusion::arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DataType, Decimal128Type, Decimal256Type, DecimalType, Field,
    Int64Type, Schema, UInt64Type,
};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::EmitTo;
use datafusion::physical_plan::expressions::Literal;
use datafusion::physical_plan::udaf::AggregateFunctionExpr;
use memweir_operators::Aggregate;
use memweir_operators::cast_exactly;

use super::{Grouping, Results};
use crate::error::to_datafusion;
use crate::exec::Expr;
use crate::exec::relation::{Relation, Term, place_in};

#[derive(Debug)]
pub(super) struct Measure {
    kind: Kind,
    function: Arc<AggregateFunctionExpr>,
    /// One, except for a `MergedAverage`.
    arguments: Vec<Expr>,
    /// Its `FILTER` clause.
    filter: Option<Expr>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    CountRows,
    Count,
    CountDistinct,
    Min,
    Max,
    Sum,
    FloatAverage,
    /// A sum and a count, which DataFusion's own accumulator divides.
    DecimalAverage,
    /// The sum of partial counts.
    MergedCount,
    /// The sums of partial sums and of partial counts, divided in the same way.
    MergedAverage,
}

/// Groups `input`, and computes `measures`.
pub(super) fn aggregate(
    input: Relation,
    grouping: &Grouping,
    measures: &[Measure],
) -> Result<Results> {
    let mut terms = grouping.terms(input.schema())?;
    let key_count = terms.len();
    for measure in measures {
        terms.extend(measure.inputs(input.schema())?);
    }
    let evaluated = input.evaluate(terms);
    let mut arguments = evaluated.columns[key_count..].iter();
    // Measures share equal functions: an average can reuse a sum and a count.
    let (mut functions, mut columns) = (Vec::new(), Vec::new());
    for measure in measures {
        let own = arguments.by_ref().take(measure.arguments.len());
        let own = measure.functions(own.map(|&at| evaluated.flow.schema().field(at)).collect());
        let column = |function| grouping.width() + place_in(&mut functions, function);
        columns.push(own.into_iter().map(column).collect::<Vec<_>>());
    }
    let flow = grouping.aggregate(evaluated, &functions).map_err(to_datafusion)?;
    let outputs = measures.iter().zip(&columns);
    let terms = outputs.map(|(measure, own)| measure.output(own, flow.schema())).collect();
    Ok(Results { flow, terms })
}

/// Whether memweir's `min` and `max` take this type.
fn has_extremes(data_type: &DataType) -> bool {
    use DataType::*;
    match data_type {
        Dictionary(_, values) => !values.is_floating() && has_extremes(values),
        Interval(_) | Decimal256(..) | Float16 => false,
        Boolean => true,
        other => other.is_primitive() || other.is_string() || other.is_binary(),
    }
}

impl Measure {
    /// `None` if memweir lacks the function.
    pub(super) fn of(
        function: &Arc<AggregateFunctionExpr>,
        filter: Option<Expr>,
        input: &Schema,
    ) -> Option<Self> {
        use DataType::{Decimal128, Float64, Int64, UInt64};
        let [argument] = <[Expr; 1]>::try_from(function.expressions()).ok()?;
        // Match on the type, since a host may register its own function under a built-in name.
        let udf = function.fun().inner();
        let is_constant =
            argument.downcast_ref::<Literal>().is_some_and(|one| !one.value().is_null());
        let kind = match (argument.data_type(input).ok()?, function.is_distinct()) {
            _ if !function.order_bys().is_empty() => return None,
            (_, true) if udf.is::<Count>() => Kind::CountDistinct,
            _ if udf.is::<Count>() && is_constant && filter.is_none() => Kind::CountRows,
            _ if udf.is::<Count>() => Kind::Count,
            (values, _) if udf.is::<Min>() && has_extremes(&values) => Kind::Min,
            (values, _) if udf.is::<Max>() && has_extremes(&values) => Kind::Max,
            (Int64 | UInt64 | Float64 | Decimal128(..), false) if udf.is::<Sum>() => Kind::Sum,
            (Float64, false) if udf.is::<Avg>() => Kind::FloatAverage,
            (Decimal128(..), false)
                if udf.is::<Avg>() && function.groups_accumulator_supported() =>
            {
                Kind::DecimalAverage
            }
            _ => return None,
        };
        let arguments = Vec::from_iter((kind != Kind::CountRows).then_some(argument));
        Some(Self { kind, function: Arc::clone(function), arguments, filter })
    }

    /// Computes `function` from its `states` in `input`. `None` if memweir cannot.
    pub(super) fn merging(
        function: &Arc<AggregateFunctionExpr>,
        states: &[Expr],
        input: &Schema,
    ) -> Option<Self> {
        use DataType::{Decimal128, Float64, Int64, UInt64};
        let types = states.iter().map(|state| state.data_type(input).ok());
        let udf = function.fun().inner();
        let kind = match &types.collect::<Option<Vec<_>>>()?[..] {
            [values] if udf.is::<Min>() && has_extremes(values) => Kind::Min,
            [values] if udf.is::<Max>() && has_extremes(values) => Kind::Max,
            _ if function.is_distinct() => return None,
            [Int64] if udf.is::<Count>() => Kind::MergedCount,
            [Int64 | UInt64 | Float64 | Decimal128(..)] if udf.is::<Sum>() => Kind::Sum,
            [UInt64, Float64 | Decimal128(..)]
                if udf.is::<Avg>() && function.groups_accumulator_supported() =>
            {
                Kind::MergedAverage
            }
            _ => return None,
        };
        let arguments = states.iter().rev().cloned().collect();
        Some(Self { kind, function: Arc::clone(function), arguments, filter: None })
    }

    /// It is fed `values`, and not its argument.
    pub(super) fn reading(self, values: &Expr) -> Self {
        Self { arguments: vec![Arc::clone(values)], ..self }
    }

    /// The arguments of memweir's functions. They are NULL in rows that the `FILTER` clause drops.
    fn inputs(&self, schema: &Schema) -> Result<Vec<Term>> {
        let input = |argument| {
            let term = match &self.filter {
                Some(filter) => Term::guarded(argument, filter, schema)?,
                None => Term::of(argument, schema)?,
            };
            Ok(match self.kind {
                // DataFusion counts the two zeros apart.
                Kind::CountDistinct | Kind::Min | Kind::Max => term.for_order(),
                _ => term,
            })
        };
        self.arguments.iter().map(input).collect()
    }

    /// The functions of memweir's that compute this measure from `inputs`.
    fn functions(&self, inputs: Vec<&Field>) -> Vec<Aggregate> {
        let Some(input) = inputs.first() else { return vec![Aggregate::CountRows] };
        let column = input.name().clone();
        let count = match input.is_nullable() || input.data_type().is_null() {
            true => Aggregate::Count(column.clone()),
            false => Aggregate::CountRows,
        };
        match self.kind {
            Kind::CountRows | Kind::Count => vec![count],
            Kind::CountDistinct => vec![Aggregate::CountDistinct(column)],
            Kind::Min => vec![Aggregate::Min(column)],
            Kind::Max => vec![Aggregate::Max(column)],
            Kind::Sum | Kind::MergedCount | Kind::MergedAverage => {
                inputs.iter().map(|input| Aggregate::WideSum(input.name().clone())).collect()
            }
            Kind::FloatAverage => vec![Aggregate::Avg(column)],
            Kind::DecimalAverage => vec![Aggregate::WideSum(column), count],
        }
    }

    /// DataFusion's result, computed from the results of those functions in `columns`.
    fn output(&self, columns: &[usize], results: &Schema) -> Term {
        let term = Term::column(columns[0], results);
        let (function, wanted) =
            (Arc::clone(&self.function), self.function.field().data_type().clone());
        match self.kind {
            Kind::Min | Kind::Max => term.decoded(&wanted),
            Kind::Sum if !wanted.is_floating() => {
                term.converted(wanted, move |sums, _| narrow_sums(&function, &sums))
            }
            Kind::MergedCount => term.converted(wanted, move |sums, _| {
                let counts = narrow_sums(&function, &sums)?;
                Ok(zip(&is_null(&counts)?, &Int64Array::new_scalar(0), &counts)?)
            }),
            Kind::DecimalAverage | Kind::MergedAverage => {
                let counts = columns[1];
                term.converted(wanted, move |sums, batch| {
                    average(&function, &sums, batch.column(counts))
                })
            }
            _ => term,
        }
    }
}

/// DataFusion's sums of integers wrap, and it does not check a decimal's precision.
fn narrow_sums(function: &AggregateFunctionExpr, sums: &ArrayRef) -> Result<ArrayRef> {
    let sums = sums.as_primitive::<Decimal256Type>();
    let fits =
        |&sum: &i128| Decimal128Type::is_valid_decimal_precision(sum, DECIMAL128_MAX_PRECISION);
    let overflow = || exec_datafusion_err!("{} does not fit in 38 digits", function.name());
    Ok(match function.field().data_type() {
        DataType::Int64 => Arc::new(sums.unary::<_, Int64Type>(|sum| sum.as_i128() as i64)),
        DataType::UInt64 => Arc::new(sums.unary::<_, UInt64Type>(|sum| sum.as_i128() as u64)),
        decimal => Arc::new(
            sums.try_unary::<_, Decimal128Type, _>(|sum| {
                sum.to_i128().filter(fits).ok_or_else(overflow)
            })?
            .with_data_type(decimal.clone()),
        ),
    })
}

fn average(
    function: &AggregateFunctionExpr,
    sums: &ArrayRef,
    counts: &ArrayRef,
) -> Result<ArrayRef> {
    let counts = nullif(counts, &is_null(sums)?)?;
    let fields = function.state_fields()?;
    let states = [&counts, sums].into_iter().zip(&fields);
    let states = states.map(|(state, field)| cast_exactly(state, field.data_type()));
    let mut accumulator = function.create_groups_accumulator()?;
    let groups: Vec<usize> = (0..sums.len()).collect();
    accumulator.merge_batch(&states.collect::<Result<Vec<_>, _>>()?, &groups, groups.len())?;
    accumulator.evaluate(EmitTo::All)
}
