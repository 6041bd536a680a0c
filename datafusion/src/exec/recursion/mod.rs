//! `RecursiveQueryExec` with a work table and a set of seen rows that spill.
//!
//! Each round executes a fresh copy of the recursive term, in which the work table's scan reads the
//! rows of the round before. A round starts only when its rows are asked for, so a limit ends an
//! endless recursion.

mod keys;
mod rounds;
mod seen;

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::work_table::WorkTableExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, Distribution, ExecutionPlan, InputDistributionRequirements,
    PlanProperties,
};
use futures::TryStreamExt;
use rounds::Rounds;
use seen::SeenRows;

use super::Expr;
use crate::Node;
use crate::query::{NodeId, Query};

const NAME: &str = "MemweirRecursiveQueryExec";

#[derive(Clone, Debug)]
pub(crate) struct Recursion {
    name: String,
    static_term: Node,
    recursive_term: Node,
    /// The columns of the result that the recursive term reads from the work table.
    read_columns: Vec<usize>,
    /// The tracker of the rows seen so far, if this is `UNION` and not `UNION ALL`.
    seen: Option<NodeId>,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl Recursion {
    /// `None` if its rows cannot be encoded, or the work table's columns cannot be identified.
    pub(crate) fn of(node: &RecursiveQueryExec) -> Result<Option<Self>> {
        let (name, schema) = (node.name(), node.schema());
        let mut read_columns = Some(Vec::new());
        node.recursive_term().apply(|part| {
            if is_work_table(part, name) {
                read_columns = positions(&part.schema(), &schema);
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        let is_supported = !node.is_distinct() || SeenRows::converter(&schema).is_ok();
        Ok(read_columns.filter(|_| is_supported).map(|read_columns| Self {
            name: name.to_owned(),
            static_term: Arc::clone(node.static_term()),
            recursive_term: Arc::clone(node.recursive_term()),
            read_columns,
            seen: node.is_distinct().then(|| NodeId::new(format!("{NAME} {name}: seen rows"))),
            properties: Arc::clone(node.properties()),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }
}

fn is_work_table(node: &Node, name: &str) -> bool {
    node.downcast_ref::<WorkTableExec>().is_some_and(|table| table.name() == name)
}

/// Where each field of `part` is in `whole`. A work table does not show its projection.
fn positions(part: &Schema, whole: &Schema) -> Option<Vec<usize>> {
    let is_whole = part.fields().len() == whole.fields().len();
    let positions = part.fields().iter().enumerate().map(|(own, field)| {
        let is_same = |&at: &usize| {
            let other = whole.field(at);
            other.name() == field.name() && other.data_type() == field.data_type()
        };
        match (0..whole.fields().len()).filter(is_same).collect::<Vec<_>>()[..] {
            [only] => Some(only),
            _ => Some(own).filter(|own| is_whole && is_same(own)),
        }
    });
    positions.collect()
}

impl DisplayAs for Recursion {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => write!(f, "{NAME}: name={}, is_distinct={}", self.name, self.seen.is_some()),
        }
    }
}

impl ExecutionPlan for Recursion {
    fn name(&self) -> &str {
        NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        vec![&self.static_term, &self.recursive_term]
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        InputDistributionRequirements::new(vec![Distribution::SinglePartition; 2])
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; 2]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        let [static_term, recursive_term] = take_function_args(NAME, children)?;
        let metrics = ExecutionPlanMetricsSet::new();
        Ok(Arc::new(Self { static_term, recursive_term, metrics, ..Self::clone(&self) }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition != 0 {
            return internal_err!("{NAME} has no partition {partition}");
        }
        let Some(query) = Query::of(&context) else {
            return exec_err!("{NAME} runs only under a MemweirQueryExec");
        };
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let rounds = Rounds::new(self.clone(), query, context)?;
        let batches = futures::stream::try_unfold(rounds, Rounds::next_batch)
            .inspect_ok(move |batch| metrics.record_output(batch.num_rows()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
