//! The union that runs its branches a few at a time.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{EvaluationType, SchedulingType};
use datafusion::physical_plan::filter_pushdown::{FilterDescription, FilterPushdownPhase};
use datafusion::physical_plan::stream::{RecordBatchReceiverStream, RecordBatchStreamAdapter};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PhysicalExpr, PlanProperties, StatisticsArgs,
};
use futures::{StreamExt, stream};

use crate::Node;

#[derive(Debug)]
pub(crate) struct BoundedUnionExec {
    /// DataFusion's node, which unifies the branches' schemas and statistics. It is never executed.
    union: Node,
    target_partitions: usize,
    properties: Arc<PlanProperties>,
}

impl BoundedUnionExec {
    pub(crate) fn new(union: Node, target_partitions: usize) -> Self {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(union.schema()),
            Partitioning::UnknownPartitioning(1),
            union.pipeline_behavior(),
            union.boundedness(),
        );
        let properties = properties.with_evaluation_type(EvaluationType::Eager);
        let properties = Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative));
        Self { union, target_partitions, properties }
    }

    /// As many branches as have `target_partitions` between them, and at least one.
    pub(crate) fn branches_at_once(&self) -> usize {
        fn most_partitions(node: &Node) -> usize {
            if node.is::<BoundedUnionExec>() {
                return usize::MAX;
            }
            let below = node.children().into_iter().map(most_partitions);
            below.fold(node.output_partitioning().partition_count(), usize::max)
        }
        let widest = self.children().into_iter().map(most_partitions).fold(1, usize::max);
        (self.target_partitions / widest).max(1)
    }
}

/// Runs all partitions of `branch` together, so its exchanges never buffer for one that comes later.
fn run(branch: &Node, context: &Arc<TaskContext>) -> SendableRecordBatchStream {
    let mut output = RecordBatchReceiverStream::builder(branch.schema(), 1);
    for partition in 0..branch.output_partitioning().partition_count() {
        let (branch, context, sender) = (Arc::clone(branch), Arc::clone(context), output.tx());
        output.spawn(async move {
            let mut batches = branch.execute(partition, context)?;
            while let Some(batch) = batches.next().await.transpose()?
                && sender.send(Ok(batch)).await.is_ok()
            {}
            Ok(())
        });
    }
    output.build()
}

impl DisplayAs for BoundedUnionExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "at_once={}", self.branches_at_once()),
            _ => write!(f, "{}: at_once={}", self.name(), self.branches_at_once()),
        }
    }
}

impl ExecutionPlan for BoundedUnionExec {
    fn name(&self) -> &str {
        "MemweirUnionExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        self.union.children()
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        self.union.benefits_from_input_partitioning()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        Ok(Arc::new(Self::new(UnionExec::try_new(children)?, self.target_partitions)))
    }

    fn child_stats_requests(&self, _: Option<usize>) -> Vec<ChildStats> {
        self.union.child_stats_requests(None)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.union.statistics_from_inputs(inputs, &StatisticsArgs::new())
    }

    fn gather_filters_for_pushdown(
        &self,
        phase: FilterPushdownPhase,
        filters: Vec<Arc<dyn PhysicalExpr>>,
        options: &ConfigOptions,
    ) -> Result<FilterDescription> {
        self.union.gather_filters_for_pushdown(phase, filters, options)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition > 0 {
            return internal_err!("there is no partition {partition} among 1");
        }
        let (branches, at_once) = (self.children(), self.branches_at_once());
        let lanes = (0..at_once).map(|lane| {
            let own = branches.iter().skip(lane).step_by(at_once).copied().cloned();
            let context = Arc::clone(&context);
            stream::iter(Vec::from_iter(own)).flat_map(move |branch| run(&branch, &context))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::select_all(lanes))))
    }
}
