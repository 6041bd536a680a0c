//! Both stages of an `AggregateExec` on one of memweir's aggregations.
//!
//! If memweir has all of its functions, that is the hash aggregation. Otherwise it is the sort-based
//! one, and all functions run in DataFusion's own accumulators.

mod bridge;
mod calls;
mod grouping;
mod native;
mod states;

use std::fmt;
use std::sync::Arc;

use calls::Call;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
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
        // A limit with an order is a top-K, which the sort above applies.
        let limit = last.limit_options().filter(|options| options.descending.is_none());
        let inputs = filtered().flat_map(|(function, filter)| {
            filter.into_iter().chain(bridge::arguments_of(function))
        });
        Ok(Self {
            grouping: Grouping::new(first.group_expr(), limit.map(|options| options.limit)),
            functions: first.aggr_expr().to_vec(),
            inputs: inputs.collect(),
            method,
        })
    }
}

impl fmt::Display for Aggregation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let functions = list(self.functions.iter().map(|function| function.name()));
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
        let input = inputs.read(0, Vec::new())?;
        let Results { flow, terms } = match &self.method {
            Method::Hash(measures) => native::aggregate(input, &self.grouping, measures)?,
            Method::Sort(calls) => calls::aggregate(input, &self.grouping, calls)?,
        };
        let keys = self.grouping.outputs(flow.schema(), schema)?;
        let outputs = whole(flow).evaluate(keys.into_iter().chain(terms).collect());
        let outputs = self.grouping.with_empty_sets(outputs, &self.functions)?;
        Ok(Relation::new(outputs.flow, schema, outputs.columns))
    }
}

/// The relation of all the columns of `flow`.
fn whole(flow: Flow) -> Relation {
    let schema = Arc::clone(flow.schema());
    Relation::new(flow, &schema, ColumnMap::of_all(&schema).columns)
}
