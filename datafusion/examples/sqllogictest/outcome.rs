//! What one statement gave, and when two sessions gave the same.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type, SchemaRef};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr, Volatility};
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;

/// The deadline only turns a hang into a difference.
const DEADLINE: Duration = Duration::from_secs(300);
const TIMEOUT: &str = "it did not end";

/// From these words on, DataFusion's errors differ from run to run: it suggests any of the nearest
/// names, and numbers memory consumers and a node's expressions through the whole process. The last
/// start memweir's advice.
const VARYING_ENDS: [&str; 4] =
    ["\nDid you mean", " with top memory consumers", ", operator: ", "; the session's"];

const SHOWN_ROWS: usize = 6;

pub enum Outcome {
    Rows(Rows),
    Error(String),
}

pub struct Rows {
    schema: SchemaRef,
    rows: Vec<String>,
    /// What must come in the same order, if the query asks for one: the sort keys where the plan shows
    /// them all, since ties may come in any order, and else the rows.
    sequence: Vec<String>,
    /// It calls a function such as `random` or `now`.
    is_volatile: bool,
    has_unordered_limit: bool,
    is_explain: bool,
    has_memweir_operators: bool,
}

impl Outcome {
    pub async fn of(context: &SessionContext, sql: &str) -> Self {
        let (context, sql) = (context.clone(), sql.to_owned());
        let rows = tokio::spawn(async move { Rows::of(&context, &sql).await });
        match tokio::time::timeout(DEADLINE, rows).await {
            Ok(Ok(Ok(rows))) => Self::Rows(rows),
            Ok(Ok(Err(error))) => {
                let message = error.find_root().strip_backtrace();
                let mut varying = VARYING_ENDS.iter().filter_map(|words| message.find(words));
                Self::Error(message[..varying.next().unwrap_or(message.len())].to_owned())
            }
            Ok(Err(_)) => Self::Error("it panicked".to_owned()),
            Err(_) => Self::Error(TIMEOUT.to_owned()),
        }
    }

    /// Whether the plan shows that more than one result is correct.
    pub fn is_nondeterministic(&self) -> bool {
        matches!(self, Self::Rows(rows) if rows.is_volatile || rows.has_unordered_limit)
    }

    /// Whether the statement was cut off by the deadline, so that nothing can be compared.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Error(message) if message == TIMEOUT)
    }

    pub fn has_memweir_operators(&self) -> bool {
        matches!(self, Self::Rows(rows) if rows.has_memweir_operators)
    }

    /// Whether both fail, or both have the same columns and as many rows.
    pub fn has_dimensions_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rows(one), Self::Rows(other)) => {
                one.schema == other.schema
                    && (one.is_volatile || one.rows.len() == other.rows.len())
            }
            (one, other) => matches!((one, other), (Self::Error(_), Self::Error(_))),
        }
    }

    pub fn difference_from(&self, expected: &Self) -> Option<String> {
        let differ = |what: &str, found: &dyn std::fmt::Debug, expected: &dyn std::fmt::Debug| {
            Some(format!("{what} with memweir: {found:?}\n{what} without: {expected:?}"))
        };
        match (self, expected) {
            (Self::Error(found), Self::Error(expected)) if found == expected => None,
            (Self::Error(found), Self::Error(expected)) => differ("error", found, expected),
            (Self::Error(found), Self::Rows(_)) => differ("error", found, &"none"),
            (Self::Rows(_), Self::Error(expected)) => differ("error", &"none", expected),
            (Self::Rows(found), Self::Rows(expected)) => {
                let mut lists = [
                    ("rows", &found.rows, &expected.rows),
                    ("order", &found.sequence, &expected.sequence),
                ]
                .into_iter();
                if found.schema != expected.schema {
                    return differ("columns", &found.schema, &expected.schema);
                }
                let (what, one, other) =
                    lists.find(|(_, one, other)| one != other && !found.is_explain)?;
                let same = one.iter().zip(other).take_while(|(one, other)| one == other).count();
                let rest = |rows: &[String]| {
                    (rows.len(), Vec::from_iter(rows[same..].iter().take(SHOWN_ROWS).cloned()))
                };
                differ(what, &rest(one), &rest(other))
            }
        }
    }
}

impl Rows {
    async fn of(context: &SessionContext, sql: &str) -> Result<Self> {
        let frame = context.sql(sql).await?;
        let logical = frame.logical_plan();
        let (sort_keys, is_volatile) = (sort_keys(logical), is_volatile(logical)?);
        let has_unordered_limit = logical.exists(|node| {
            Ok(matches!(node, LogicalPlan::Limit(_)) && self::sort_keys(node).is_none())
        })?;
        let is_explain = matches!(logical, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_));
        let sort_columns = sort_columns(logical);
        let plan = frame.create_physical_plan().await?;
        let shown_order = plan.output_ordering().filter(|order| Some(order.len()) >= sort_keys);

        let (mut rows, mut sequence) = (Vec::new(), Vec::new());
        let mut batches = execute_stream(Arc::clone(&plan), context.task_ctx())?;
        while let Some(batch) = batches.try_next().await? {
            rows.extend(texts(batch.columns(), &batch)?);
            if let Some(columns) = &sort_columns {
                sequence.extend(texts(batch.project(columns)?.columns(), &batch)?);
                continue;
            }
            let keys = shown_order.into_iter().flatten().take(sort_keys.unwrap_or(0));
            let keys = keys.map(|key| key.expr.evaluate(&batch)?.into_array(batch.num_rows()));
            sequence.extend(texts(&keys.collect::<Result<Vec<_>>>()?, &batch)?);
        }
        if sort_keys.is_some() && shown_order.is_none() && sort_columns.is_none() {
            sequence.clone_from(&rows);
        }
        rows.sort_unstable();
        let is_ours = |name: &str| name.starts_with("Memweir") && name != "MemweirQueryExec";
        let has_memweir_operators = plan.exists(|node| Ok(is_ours(node.name())))?;
        Ok(Self {
            schema: plan.schema(),
            rows,
            sequence,
            is_volatile,
            has_unordered_limit,
            is_explain,
            has_memweir_operators,
        })
    }
}

/// How many keys the query's own `ORDER BY` has.
fn sort_keys(plan: &LogicalPlan) -> Option<usize> {
    match plan {
        LogicalPlan::Sort(sort) => Some(sort.expr.len()),
        LogicalPlan::Projection(_) | LogicalPlan::Limit(_) => sort_keys(plan.inputs()[0]),
        _ => None,
    }
}

/// Where the result has those keys, if it has them all. A plan may show another order that is equivalent.
fn sort_columns(plan: &LogicalPlan) -> Option<Vec<usize>> {
    let position = |key: &SortExpr| plan.schema().maybe_index_of_column(key.expr.try_as_col()?);
    match plan {
        LogicalPlan::Sort(sort) => sort.expr.iter().map(position).collect(),
        LogicalPlan::Limit(limit) => sort_columns(&limit.input),
        _ => None,
    }
}

fn is_volatile(plan: &LogicalPlan) -> Result<bool> {
    let varies = |expr: &Expr| {
        Ok(
            matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility == Volatility::Volatile || call.name() == "now" || call.name() == "current_time"),
        )
    };
    let mut found = false;
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            found |= expr.exists(varies)?;
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(found)
}

/// A line for each row. Floats keep 12 digits, since their sums depend on the order of their terms.
fn texts(columns: &[Arc<dyn Array>], batch: &RecordBatch) -> Result<Vec<String>> {
    let mut rows = vec![String::new(); batch.num_rows()];
    for column in columns {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("NULL"))?;
        let floats = column
            .data_type()
            .is_floating()
            .then(|| cast(column, &DataType::Float64))
            .transpose()?;
        for (at, row) in rows.iter_mut().enumerate() {
            *row += &match floats.as_ref().filter(|floats| floats.is_valid(at)) {
                Some(floats) => format!("{:.11e}|", floats.as_primitive::<Float64Type>().value(at)),
                None => format!("{}|", formatter.value(at)),
            };
        }
    }
    Ok(rows)
}
