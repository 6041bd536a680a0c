//! The node on top of a plan, which runs its partitions in memweir queries.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
    StatisticsArgs, StatisticsContext,
};

use super::Executions;
use crate::Node;
use crate::query::Query;
use crate::session::Session;

#[derive(Debug)]
pub(crate) struct QueryExec {
    pub(crate) input: Node,
    session: Arc<Session>,
    executions: Executions,
    /// `children` is empty, so optimizer rules do not see `input`.
    is_opaque: bool,
}

impl QueryExec {
    pub(crate) fn new(input: Node, session: Arc<Session>) -> Self {
        Self { input, session, executions: Executions::default(), is_opaque: false }
    }

    /// An opaque copy, for use inside another plan. DataFusion's rules would otherwise move the
    /// exchanges that its nodes rely on.
    pub(crate) fn opaque(&self) -> Self {
        Self { is_opaque: true, ..self.copy_over(Arc::clone(&self.input)) }
    }

    fn copy_over(&self, input: Node) -> Self {
        let (session, executions) = (Arc::clone(&self.session), self.executions.for_plan_copy());
        Self { input, session, executions, is_opaque: self.is_opaque }
    }
}

impl DisplayAs for QueryExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(self.name()),
        }
    }
}

impl ExecutionPlan for QueryExec {
    fn name(&self) -> &str {
        "MemweirQueryExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Node> {
        Vec::from_iter((!self.is_opaque).then_some(&self.input))
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true; self.children().len()]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.children().len()]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        if self.is_opaque {
            return Ok(self);
        }
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(self.copy_over(input)))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.children().iter().map(|_| ChildStats::At(partition)).collect()
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        match inputs.first() {
            Some(input) => Ok(Arc::clone(input)),
            None => StatisticsContext::new().compute(&*self.input, args),
        }
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // A plan that an operator runs is part of that operator's query, and must not queue behind it.
        if Query::of(&context).is_some() {
            return self.input.execute(partition, context);
        }
        let stream = self.executions.open(&self.input, partition, &self.session, context)?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream)))
    }
}
