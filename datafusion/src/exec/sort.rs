//! `SortExec` on memweir's external sort and its top-N. It gives one partition.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::sorts::sort::SortExec;
use memweir_operators::SortKey;

use super::cutoff::CutoffFilter;
use super::relation::{Relation, Term};
use super::{ChildColumn, Expr, Inputs, Operation};
use crate::error::{to_arrow, to_datafusion};

#[derive(Debug)]
pub(crate) struct Sort {
    order: LexOrdering,
    /// Only so many rows are given.
    fetch: Option<usize>,
    cutoff_filter: Option<Arc<CutoffFilter>>,
}

impl Sort {
    pub(crate) fn by(order: &LexOrdering) -> Self {
        Self { order: order.clone(), fetch: None, cutoff_filter: None }
    }

    pub(crate) fn of(sort: &SortExec, fetch: Option<usize>) -> Self {
        Self {
            order: sort.expr().clone(),
            fetch,
            cutoff_filter: CutoffFilter::of(sort).map(Arc::new),
        }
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
        self.cutoff_filter.as_ref().map(|filter| filter.expression())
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
                // One partition's cutoff says nothing about the others, which share the filter.
                let filter = self.cutoff_filter.clone().filter(|_| inputs.reads_all_partitions(0));
                let is_exclusive = inputs.is_exclusive();
                sorted.flow.top_n_with_cutoffs(&order, rows, move |cutoff| match &filter {
                    Some(filter) => filter.publish(cutoff, &is_exclusive).map_err(to_arrow),
                    None => Ok(()),
                })
            }
        };
        Ok(Relation::new(flow.map_err(to_datafusion)?, schema, sorted.columns[..width].to_vec()))
    }
}
