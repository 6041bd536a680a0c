//! The keys of an aggregation, and its grouping sets.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt64Array, new_null_array,
};
use datafusion::arrow::compute::kernels::numeric::div;
use datafusion::arrow::compute::{concat, filter, take};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_plan::aggregates::{PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::udaf::AggregateFunctionExpr;
use memweir_operators::{Aggregate, Flow, OperatorError};

use crate::error::to_arrow;
use crate::exec::relation::{Evaluated, Term};
use crate::exec::{Expr, list};

/// A state that lists this many values stays small beside a batch.
const PART_ROWS: u64 = 1 << 14;

#[derive(Debug)]
pub(super) struct Grouping {
    group_by: PhysicalGroupBy,
    keys: Vec<Expr>,
    /// Any so many groups will do.
    pub(super) limit: Option<usize>,
    /// A further key, which is not output, divides each group into parts of bounded size.
    has_parts: bool,
}

impl Grouping {
    pub(super) fn new(group_by: &PhysicalGroupBy, limit: Option<usize>) -> Self {
        Self { group_by: group_by.clone(), keys: group_by.input_exprs(), limit, has_parts: false }
    }

    pub(super) fn in_parts(self, has_parts: bool) -> Self {
        Self { has_parts, ..self }
    }

    fn term_count(&self) -> usize {
        self.keys.len() + usize::from(self.has_parts)
    }

    pub(super) fn keys(&self) -> &[Expr] {
        &self.keys
    }

    /// How many columns identify a group: the keys, and the grouping set if there are any.
    pub(super) fn width(&self) -> usize {
        self.group_by.num_group_exprs() + usize::from(self.has_parts)
    }

    /// The plan's keys decide which accumulator DataFusion uses, and so the format of its states.
    pub(super) fn has_visible_keys(&self) -> bool {
        self.group_by.num_group_exprs() > 0
    }

    /// The key in output `column`, if all rows with one value of it make only groups with that value.
    pub(super) fn plain_key(&self, column: usize) -> Option<&Expr> {
        self.keys.get(column).filter(|_| self.group_by.is_single() && self.limit.is_none())
    }

    pub(super) fn terms(&self, input: &Schema) -> Result<Vec<Term>> {
        let part = Term::row_numbers().converted(DataType::UInt64, |rows, _| {
            Ok(div(&rows, &UInt64Array::new_scalar(PART_ROWS))?)
        });
        let keys = self.keys.iter().map(|key| Ok(Term::of(key, input)?.for_equality()));
        keys.chain(self.has_parts.then_some(Ok(part))).collect()
    }

    /// For each grouping set, if there are any, whether it has each key.
    fn sets(&self) -> Option<Vec<Vec<bool>>> {
        let has_keys = |nulls: &Vec<bool>| nulls.iter().map(|is_null| !is_null).collect();
        (!self.group_by.is_single()).then(|| self.group_by.groups().iter().map(has_keys).collect())
    }

    /// Groups `input`, which starts with the [`terms`](Self::terms), with memweir's own functions.
    pub(super) fn aggregate(
        &self,
        input: Evaluated,
        functions: &[Aggregate],
    ) -> Result<Flow, OperatorError> {
        let (names, flow) = (input.names(), input.flow);
        let keys: Vec<&str> = names[..self.term_count()].iter().map(String::as_str).collect();
        match (self.sets(), self.limit) {
            (Some(sets), _) => flow.aggregate_grouping_sets(&keys, sets, functions),
            (None, Some(limit)) if functions.is_empty() => flow.distinct_at_least(&keys, limit),
            (None, _) => flow.aggregate(&keys, functions),
        }
    }

    /// Gives `aggregate` the flow and the columns to group by. `input` starts with the
    /// [`terms`](Self::terms).
    pub(super) fn apply(
        &self,
        input: Evaluated,
        aggregate: impl FnOnce(Flow, &[&str]) -> Result<Flow, OperatorError>,
    ) -> Result<Flow, OperatorError> {
        let (names, flow) = (input.names(), input.flow);
        let keys: Vec<&str> = names[..self.term_count()].iter().map(String::as_str).collect();
        let Some(sets) = self.sets() else { return aggregate(flow, &keys) };
        let width = flow.schema().fields().len();
        let flow = flow.expand_grouping_sets(&keys, sets)?;
        let added = flow.schema().fields()[width..].to_vec();
        aggregate(flow, &added.iter().map(|field| field.name().as_str()).collect::<Vec<_>>())
    }

    /// The first columns of `output`, in terms of the aggregated flow.
    pub(super) fn outputs(&self, aggregated: &Schema, output: &Schema) -> Result<Vec<Term>> {
        let key = |at| Term::column(at, aggregated).decoded(output.field(at).data_type());
        let mut terms: Vec<Term> = (0..self.keys.len()).map(key).collect();
        if !self.group_by.is_single() {
            let (ids, sets) = (self.grouping_ids()?, Term::column(self.keys.len(), aggregated));
            let id_type = ids.data_type().clone();
            terms.push(sets.converted(id_type, move |sets, _| Ok(take(&ids, &sets, None)?)));
        }
        Ok(terms)
    }

    /// DataFusion's id of each grouping set, from which it computes `grouping()`.
    fn grouping_ids(&self) -> Result<ArrayRef> {
        let (nulls, sets) = (self.group_by.null_expr().to_vec(), self.group_by.groups().to_vec());
        let constant = PhysicalGroupBy::new(nulls.clone(), nulls, sets, true);
        let options = RecordBatchOptions::new().with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Schema::empty().into(), Vec::new(), &options)?;
        let sets = evaluate_group_by(&constant, &row)?;
        let ids = sets.iter().filter_map(|keys| keys.last()).map(AsRef::as_ref);
        Ok(concat(&ids.collect::<Vec<_>>())?)
    }

    /// A grouping set with no keys has its one group even if there are no rows. `outputs` are the
    /// node's columns.
    pub(super) fn with_empty_sets(
        &self,
        outputs: Evaluated,
        functions: &[Arc<AggregateFunctionExpr>],
    ) -> Result<Evaluated> {
        let is_empty = self.group_by.groups().iter().map(|nulls| Some(!nulls.contains(&false)));
        let is_empty: BooleanArray = is_empty.collect();
        if self.group_by.is_single() || is_empty.true_count() == 0 {
            return Ok(outputs);
        }
        let Evaluated { flow, columns } = outputs;
        let (ids, functions) = (filter(&self.grouping_ids()?, &is_empty)?, functions.to_vec());
        let (fields, places) =
            (flow.schema().fields().clone(), columns[self.keys.len()..].to_vec());
        let rows = move || {
            let nulls = fields.iter().map(|field| new_null_array(field.data_type(), ids.len()));
            let mut columns: Vec<_> = nulls.collect();
            columns[places[0]] = Arc::clone(&ids);
            for (function, &place) in functions.iter().zip(&places[1..]) {
                let result = function.create_accumulator()?.evaluate()?;
                columns[place] = result.to_array_of_size(ids.len())?;
            }
            Ok(columns)
        };
        Ok(Evaluated { flow: flow.or_if_empty(move || rows().map_err(to_arrow)), columns })
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gby={}", list(&self.keys))?;
        if !self.group_by.is_single() {
            write!(f, ", grouping_sets={}", self.group_by.groups().len())?;
        }
        self.limit.iter().try_for_each(|limit| write!(f, ", lim=[{limit}]"))
    }
}
