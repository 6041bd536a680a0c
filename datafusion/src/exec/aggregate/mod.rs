//! Both stages of an `AggregateExec`, or one of them alone, on one of memweir's aggregations.
//!
//! If memweir has all of its functions, that is the hash aggregation. Otherwise it is the sort-based
//! one, and all functions run in DataFusion's own accumulators.

mod bridge;
mod calls;
mod grouping;
mod native;
mod states;
mod unpack;

use std::fmt;
use std::sync::Arc;

use calls::Call;
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, FieldRef, SchemaRef};
use datafusion::common::{Result, internal_err, not_impl_err};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::expressions::Column;
use datafusion::physical_plan::udaf::AggregateFunctionExpr;
use grouping::Grouping;
use memweir_operators::Flow;
use native::Measure;
pub(crate) use states::{has_bounded_state, has_bounded_states};

use super::relation::{ColumnMap, Relation, Term};
use super::{ChildColumn, Expr, Inputs, Operation, list};

#[derive(Debug)]
pub(crate) struct Aggregation {
    grouping: Grouping,
    functions: Vec<Arc<AggregateFunctionExpr>>,
    /// The expressions that the functions and their `FILTER` clauses read.
    inputs: Vec<Expr>,
    method: Method,
    stages: Stages,
}

#[derive(Debug)]
enum Stages {
    /// From rows to results.
    Both,
    /// From rows to states.
    First,
    /// From states to results. These input columns are lists, which are unpacked.
    Last { lists: Vec<usize> },
}

#[derive(Debug)]
enum Method {
    Hash(Vec<Measure>),
    Sort(Vec<Call>),
}

/// An aggregated flow, which starts with its keys, and the result of each function in terms of it.
struct Results {
    flow: Flow,
    terms: Vec<Term>,
}

impl Aggregation {
    /// `first` is the stage that reads the input rows, and `last` gives the results. `skipped_sort` is
    /// the order of a sort under `first` that will not run.
    pub(crate) fn of(
        first: &AggregateExec,
        last: &AggregateExec,
        skipped_sort: Option<&LexOrdering>,
    ) -> Result<Self> {
        let schema = first.input().schema();
        let filtered = || first.aggr_expr().iter().zip(first.filter_expr().iter().cloned());
        let measures = filtered().map(|(function, filter)| Measure::of(function, filter, &schema));
        let method = match measures.collect() {
            Some(measures) => Method::Hash(measures),
            None => {
                let is_staged = *first.mode() == AggregateMode::Partial;
                let call = |(function, filter)| {
                    Call::of(function, filter, &schema, is_staged, skipped_sort)
                };
                Method::Sort(filtered().map(call).collect::<Result<_>>()?)
            }
        };
        Ok(Self {
            grouping: Grouping::new(first.group_expr(), limit_of(last)),
            functions: first.aggr_expr().to_vec(),
            inputs: inputs_of(first),
            method,
            stages: Stages::Both,
        })
    }

    /// Gives the states of `first`, for a last stage that may be DataFusion's.
    pub(crate) fn first_stage(
        first: &AggregateExec,
        skipped_sort: Option<&LexOrdering>,
    ) -> Result<Self> {
        if !first.group_expr().is_single() {
            return not_impl_err!("the states of grouping sets");
        }
        let (schema, functions) = (first.input().schema(), first.aggr_expr());
        let call =
            |(function, filter)| Call::giving_states(function, filter, &schema, skipped_sort);
        let calls = functions.iter().zip(first.filter_expr().iter().cloned()).map(call);
        let lists_values = functions.iter().any(|function| calls::lists_values(function, &schema));
        Ok(Self {
            grouping: Grouping::new(first.group_expr(), None).in_parts(lists_values),
            functions: functions.to_vec(),
            inputs: inputs_of(first),
            method: Method::Sort(calls.collect::<Result<_>>()?),
            stages: Stages::First,
        })
    }

    /// Merges the states that `last` reads, from a first stage that may be DataFusion's.
    pub(crate) fn last_stage(last: &AggregateExec) -> Result<Self> {
        let (rows, input) = (last.input_schema(), last.input().schema());
        let (mut next, mut states, mut lists) = (last.group_expr().expr().len(), vec![], vec![]);
        for function in last.aggr_expr() {
            let own = next..next + function.state_fields()?.len();
            let Some(fields) = input.fields().get(own.clone()) else {
                return internal_err!("the input lacks the states of {}", function.name());
            };
            let is_list = calls::lists_values(function, &rows);
            lists.extend(is_list.then_some(next));
            let column = |(at, field): (_, &FieldRef)| Arc::new(Column::new(field.name(), at)) as _;
            states.push((
                function,
                Vec::<Expr>::from_iter(own.clone().zip(fields).map(column)),
                is_list,
            ));
            next = own.end;
        }
        let measures = states.iter().map(|(function, states, is_list)| match is_list {
            true => Measure::of(function, None, &rows).map(|it| it.reading(&states[0])),
            false => Measure::merging(function, states, &input),
        });
        let is_first = (!lists.is_empty()).then(|| Column::new("is first", input.fields().len()));
        let is_first = is_first.map(|column| Arc::new(column) as Expr);
        let calls = states.iter().map(|(function, states, is_list)| match is_list {
            true => Ok(Call::of(function, None, &rows, true, None)?.reading(&states[0])),
            false => Call::merging(function, states, is_first.clone(), &input, &rows),
        });
        let method = match measures.collect() {
            Some(measures) => Method::Hash(measures),
            None => Method::Sort(calls.collect::<Result<_>>()?),
        };
        Ok(Self {
            grouping: Grouping::new(last.group_expr(), limit_of(last)),
            functions: last.aggr_expr().to_vec(),
            inputs: states.into_iter().flat_map(|(_, states, _)| states).collect(),
            method,
            stages: Stages::Last { lists },
        })
    }
}

/// A limit with an order is a top-K, which the sort above applies.
fn limit_of(last: &AggregateExec) -> Option<usize> {
    last.limit_options().filter(|options| options.descending.is_none()).map(|options| options.limit)
}

fn inputs_of(first: &AggregateExec) -> Vec<Expr> {
    let arguments = first.aggr_expr().iter().flat_map(|function| bridge::arguments_of(function));
    first.filter_expr().iter().flatten().cloned().chain(arguments).collect()
}

impl fmt::Display for Aggregation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let functions = list(self.functions.iter().map(|function| function.name()));
        match self.stages {
            Stages::Both => {}
            Stages::First => f.write_str("mode=Partial, ")?,
            Stages::Last { .. } => f.write_str("mode=Final, ")?,
        }
        write!(f, "{}, aggr={functions}", self.grouping)
    }
}

impl Operation for Aggregation {
    fn name(&self) -> &'static str {
        "MemweirAggregateExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.grouping.keys().iter().chain(&self.inputs).cloned().collect()
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        Vec::from_iter(self.grouping.plain_key(column).and_then(|key| ChildColumn::of(0, key)))
    }

    fn aggregates(&self) -> bool {
        true
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let input = match (inputs.read(0, Vec::new())?, &self.stages) {
            (states, Stages::Last { lists }) if !lists.is_empty() => {
                unpack::unpack(states, self.grouping.keys().len(), lists)
            }
            (input, _) => input,
        };
        let Results { flow, mut terms } = match &self.method {
            Method::Hash(measures) => native::aggregate(input, &self.grouping, measures)?,
            Method::Sort(calls) => calls::aggregate(input, &self.grouping, calls)?,
        };
        if let Stages::First = self.stages {
            terms = terms.into_iter().flat_map(fields_of).collect();
        }
        let keys = self.grouping.outputs(flow.schema(), schema)?;
        let outputs = whole(flow).evaluate(keys.into_iter().chain(terms).collect());
        let outputs = self.grouping.with_empty_sets(outputs, &self.functions)?;
        Ok(Relation::new(outputs.flow, schema, outputs.columns))
    }
}

/// Each field of a struct that is never NULL.
fn fields_of(term: Term) -> Vec<Term> {
    let DataType::Struct(fields) = &term.data_type else { return Vec::new() };
    let field = |(at, field): (usize, &FieldRef)| {
        let column = move |all: ArrayRef, _: &_| Ok(Arc::clone(all.as_struct().column(at)));
        term.clone().converted(field.data_type().clone(), column).named_as(field)
    };
    fields.iter().enumerate().map(field).collect()
}

/// The relation of all the columns of `flow`.
fn whole(flow: Flow) -> Relation {
    let schema = Arc::clone(flow.schema());
    Relation::new(flow, &schema, ColumnMap::of_all(&schema).columns)
}
