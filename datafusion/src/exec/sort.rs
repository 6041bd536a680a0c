//! `SortExec` on memweir's external sort and its top-N. It gives one partition.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, is_null, lit};
use memweir::untracked;
use memweir_operators::SortKey;

use super::keys::decode;
use super::relation::{Relation, Term};
use super::{ChildColumn, Expr, Inputs, Operation};
use crate::error::{to_arrow, to_datafusion};

#[derive(Debug)]
pub(crate) struct Sort {
    order: LexOrdering,
    /// Only so many rows are given.
    fetch: Option<usize>,
    /// Tells the scans below which rows come too late.
    dynamic_filter: Option<Expr>,
}

impl Sort {
    pub(crate) fn by(order: &LexOrdering) -> Self {
        Self::first(order, None, None)
    }

    pub(crate) fn first(
        order: &LexOrdering,
        fetch: Option<usize>,
        dynamic_filter: Option<Expr>,
    ) -> Self {
        Self { order: order.clone(), fetch, dynamic_filter }
    }

    /// The dynamic filter, if cutoffs hold for all partitions and are values of the first key's own type.
    fn filter_to_publish(
        &self,
        inputs: &Inputs<'_>,
        schema: &SchemaRef,
    ) -> Option<Arc<DynamicFilterPhysicalExpr>> {
        let key = self.order.first().expr.data_type(schema).ok()?;
        let filter: Arc<dyn Any + Send + Sync> = self.dynamic_filter.clone()?;
        let is_plain = !key.is_nested() && memweir_operators::expanded_type(&key) == key;
        filter.downcast().ok().filter(|_| is_plain && inputs.reads_all_partitions(0))
    }
}

/// True for each row whose `key` is not after `cutoff`.
fn not_after(key: &PhysicalSortExpr, cutoff: &ArrayRef) -> Result<Expr> {
    let (value, cutoff) = (Arc::clone(&key.expr), ScalarValue::try_from_array(cutoff, 0)?);
    if cutoff.is_null() {
        return if key.options.nulls_first { is_null(value) } else { Ok(lit(true)) };
    }
    let operator = if key.options.descending { Operator::GtEq } else { Operator::LtEq };
    let compared = Arc::new(BinaryExpr::new(Arc::clone(&value), operator, lit(cutoff)));
    match key.options.nulls_first {
        true => Ok(Arc::new(BinaryExpr::new(is_null(value)?, Operator::Or, compared))),
        false => Ok(compared),
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fetch.iter().try_for_each(|rows| write!(f, "TopK(fetch={rows}), "))?;
        write!(f, "expr=[{}]", self.order)
    }
}

impl Operation for Sort {
    fn name(&self) -> &'static str {
        "MemweirSortExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.order.iter().map(|key| Arc::clone(&key.expr)).collect()
    }

    fn dynamic_filter(&self) -> Option<Expr> {
        self.dynamic_filter.clone()
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        Vec::from_iter(self.fetch.is_none().then_some(ChildColumn { child: 0, column }))
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let (input, width) = (inputs.read(0, Vec::new())?, schema.fields().len());
        let payload = (0..width).map(|column| Ok(Term::column(column, input.schema())));
        let keys =
            self.order.iter().map(|key| Ok(Term::of(&key.expr, input.schema())?.for_order()));
        let terms = payload.chain(keys).collect::<Result<_>>()?;
        let sorted = input.evaluate(terms).narrowed()?;

        let order =
            self.order.iter().zip(sorted.names().split_off(width)).map(|(key, column)| SortKey {
                column,
                descending: key.options.descending,
                nulls_first: key.options.nulls_first,
            });
        let order: Vec<_> = order.collect();
        let flow = match self.fetch {
            None => sorted.flow.sort(&order),
            Some(rows) => {
                let (key, is_exclusive) = (self.order.first().clone(), inputs.is_exclusive());
                let key_type = key.expr.data_type(schema)?;
                let filter = self.filter_to_publish(inputs, schema);
                sorted.flow.top_n_with_cutoffs(&order, rows, move |cutoff| {
                    match (&filter, &*is_exclusive.lock()) {
                        // The filter belongs to the plan, which outlives the query.
                        (Some(filter), true) => untracked(|| {
                            filter.update(not_after(&key, &decode(cutoff, &key_type))?)
                        })
                        .map_err(to_arrow),
                        _ => Ok(()),
                    }
                })
            }
        };
        Ok(Relation::new(flow.map_err(to_datafusion)?, schema, sorted.columns[..width].to_vec()))
    }
}
