//! Filters and projections that lie between memweir's nodes, and so run in their drivers.

pub(crate) mod expansion;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use memweir_operators::batches::KnownBytes;

use super::relation::{ColumnMap, Evaluated, Relation, Term, computed};
use super::{ChildColumn, Expr, Inputs, Operation, list};
use crate::error::to_arrow;

/// `expr` as a predicate on a flow's batches.
pub(super) fn predicate(
    expr: &Expr,
    map: ColumnMap,
) -> impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + use<> {
    let (map, expr) = (map.for_reading([expr]), Arc::clone(expr));
    let test = move |batch: &RecordBatch| {
        let passes = |piece: &RecordBatch| expr.evaluate(piece)?.into_array(piece.num_rows());
        as_boolean_array(&computed(&map.apply(batch)?, &DataType::Boolean, passes)?).cloned()
    };
    move |batch| test(batch).map_err(to_arrow)
}

/// What `exprs` are known to take for each row of a flow's batches.
pub(super) fn known_bytes(exprs: &[Expr], map: ColumnMap) -> Option<KnownBytes> {
    let known = expansion::known_bytes(exprs, &map.schema)?;
    let map = map.for_reading(exprs);
    Some(Arc::new(move |batch| {
        let pieces: Option<Vec<_>> = map.apply(batch).ok()?.iter().map(&*known).collect();
        Some(pieces?.concat())
    }))
}

impl Relation {
    /// Cuts batches by the sizes that the arguments of `exprs` ask for, if they ask for any.
    pub(super) fn cut_for(self, exprs: &[Expr]) -> Self {
        let (mut flow, map) = self.into_parts();
        if let Some(known) = known_bytes(exprs, map.clone()) {
            flow = flow.cut_by(known);
        }
        Self::new(flow, &map.schema, map.columns)
    }
}

#[derive(Debug)]
pub(crate) struct Filter {
    predicate: Expr,
    projection: Option<Vec<usize>>,
}

impl From<&FilterExec> for Filter {
    fn from(node: &FilterExec) -> Self {
        let projection = node.projection().as_deref().map(<[usize]>::to_vec);
        Self { predicate: Arc::clone(node.predicate()), projection }
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.predicate)?;
        self.projection.iter().try_for_each(|columns| write!(f, ", projection={}", list(columns)))
    }
}

impl Operation for Filter {
    fn name(&self) -> &'static str {
        "MemweirFilterExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        vec![Arc::clone(&self.predicate)]
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        vec![ChildColumn {
            child: 0,
            column: self.projection.as_ref().map_or(column, |kept| kept[column]),
        }]
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let (flow, map) = inputs.read(0, Vec::new())?.into_parts();
        let columns = match &self.projection {
            Some(kept) => kept.iter().map(|&column| map.columns[column]).collect(),
            None => map.columns.clone(),
        };
        Ok(Relation::new(flow.filter(predicate(&self.predicate, map)), schema, columns))
    }
}

#[derive(Debug)]
pub(crate) struct Projection(Vec<Expr>);

impl From<&ProjectionExec> for Projection {
    fn from(node: &ProjectionExec) -> Self {
        Self(node.expr().iter().map(|column| Arc::clone(&column.expr)).collect())
    }
}

impl fmt::Display for Projection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expr={}", list(&self.0))
    }
}

impl Operation for Projection {
    fn name(&self) -> &'static str {
        "MemweirProjectionExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        self.0.clone()
    }

    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn> {
        Vec::from_iter(ChildColumn::of(0, &self.0[column]))
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        let input = inputs.read(0, Vec::new())?;
        let terms = self
            .0
            .iter()
            .zip(schema.fields())
            .map(|(expr, field)| Ok(Term::of(expr, input.schema())?.named_as(field)));
        let terms = terms.collect::<Result<_>>()?;
        let Evaluated { flow, columns } = input.evaluate(terms);
        Ok(Relation::new(flow, schema, columns))
    }
}
