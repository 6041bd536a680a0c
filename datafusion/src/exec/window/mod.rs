//! DataFusion's windows on memweir's. The input is in window order, which the output keeps.

mod accumulator;
mod call;
mod distinct;
mod evaluator;
mod frame;

use std::fmt;
use std::sync::Arc;

use call::Call;
pub(crate) use call::has_growing_state;
use datafusion::arrow::datatypes::{Field, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_plan::WindowExpr;
use memweir_operators::window::WindowCall;

use super::relation::{Relation, Term, flow_name};
use super::{ChildColumn, Expr, Inputs, Operation, list};
use crate::error::to_datafusion;

#[derive(Debug)]
pub(crate) struct Window {
    functions: Vec<Arc<dyn WindowExpr>>,
}

impl Window {
    pub(crate) fn of(functions: &[Arc<dyn WindowExpr>]) -> Self {
        Self { functions: functions.to_vec() }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let functions = self.functions.iter();
        let shown = functions.map(|it| format!("{}, frame: {}", it.name(), it.get_window_frame()));
        write!(f, "wdw={}", list(shown))
    }
}

impl Operation for Window {
    fn name(&self) -> &'static str {
        "MemweirWindowExec"
    }

    fn expressions(&self) -> Vec<Expr> {
        let all = self.functions.iter().map(|function| function.all_expressions());
        all.flat_map(|it| [it.args, it.partition_by_exprs, it.order_by_exprs].concat()).collect()
    }

    fn pushdown_columns(&self, _: usize) -> Vec<ChildColumn> {
        Vec::new()
    }

    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation> {
        // Each batch that has to wait takes a block of its own.
        let mut relation = inputs.read(0, Vec::new())?.coalesce();
        // DataFusion takes the partitions of all functions from the first, but not their peers.
        let partition_by = self.functions.first().map_or(&[][..], |first| first.partition_by());
        for functions in self.functions.chunk_by(|one, next| one.order_by() == next.order_by()) {
            let width = relation.schema().fields().len() + functions.len();
            let output = Arc::new(schema.project(&Vec::from_iter(0..width))?);
            let mut plain = Vec::new();
            for function in functions {
                let (input, function) = distinct::without_set(relation, partition_by, function)?;
                relation = input;
                plain.push(function);
            }
            relation = append(relation, partition_by, &plain, &output)?;
        }
        Ok(relation)
    }
}

/// Appends the results of `functions`, which have one `ORDER BY`. `schema` is the output's, and
/// may lack the input's last columns.
fn append(
    input: Relation,
    partition_by: &[Expr],
    functions: &[Arc<dyn WindowExpr>],
    schema: &SchemaRef,
) -> Result<Relation> {
    let (input_schema, order_by) = (Arc::clone(input.schema()), functions[0].order_by());
    let width = schema.fields().len() - functions.len();
    let calls = functions.iter().map(|function| Call::of(function, &input_schema));
    let calls = calls.collect::<Result<Vec<_>>>()?;

    let payload = (0..width).map(|column| Ok(Term::column(column, &input_schema)));
    let keys = partition_by.iter().chain(order_by.iter().map(|key| &key.expr));
    let keys = keys.map(|key| Ok(Term::of(key, &input_schema)?.for_order()));
    let arguments = calls.iter().flat_map(Call::terms).map(Ok);
    let terms = payload.chain(keys).chain(arguments).collect::<Result<_>>()?;
    let evaluated = input.evaluate(terms).narrowed()?;

    let names = &mut evaluated.names().into_iter().skip(width);
    let partition_by: Vec<_> = names.take(partition_by.len()).collect();
    let order_by: Vec<_> = names.take(order_by.len()).collect();
    let first_result = evaluated.flow.schema().fields().len();
    let results = first_result..first_result + calls.len();
    let calls = calls.into_iter().zip(&schema.fields()[width..]).zip(results.clone());
    let calls = calls.map(|((call, field), at)| {
        let (name, data_type) = (flow_name(field.name(), at), field.data_type().clone());
        let field = Arc::new(Field::new(name, data_type, field.is_nullable()));
        Ok(WindowCall { field, function: call.bind(names)? })
    });
    let calls = calls.collect::<Result<_>>()?;
    let flow = evaluated.flow.window_in_order(&partition_by, &order_by, calls);
    let columns = evaluated.columns[..width].iter().copied().chain(results).collect();
    Ok(Relation::new(flow.map_err(to_datafusion)?, schema, columns))
}
