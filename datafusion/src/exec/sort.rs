//! `SortExec` on memweir's external sort. It gives one partition.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use memweir_operators::SortKey;

use super::relation::{Relation, Term};
use super::{ChildColumn, Expr, Inputs, Operation};
use crate::error::to_datafusion;

#[derive(Debug)]
pub(crate) struct Sort(LexOrdering);

impl Sort {
    pub(crate) fn by(order: &LexOrdering) -> Self {
        Self(order.clone())
    }
}

impl fmt::Display for Sort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expr=[{}]", self.0)
    }
}

impl Operation for Sort {
    fn name(&self) -> &'static str {
        "MemweirSortExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.0.iter().map(|key| Arc::clone(&key.expr)).collect()
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        vec![ChildColumn { child: 0, column }]
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let (input, width) = (inputs.read(0, Vec::new())?, schema.fields().len());
        let payload = (0..width).map(|column| Ok(Term::column(column, input.schema())));
        let keys = self.0.iter().map(|key| Term::of(&key.expr, input.schema())?.for_order());
        let terms = payload.chain(keys).collect::<Result<_>>()?;
        let sorted = input.evaluate(terms).narrowed()?;

        let order =
            self.0.iter().zip(sorted.names().split_off(width)).map(|(key, column)| SortKey {
                column,
                descending: key.options.descending,
                nulls_first: key.options.nulls_first,
            });
        let flow = sorted.flow.sort(&order.collect::<Vec<_>>()).map_err(to_datafusion)?;
        Relation::new(flow, schema, sorted.columns[..width].to_vec())
    }
}
