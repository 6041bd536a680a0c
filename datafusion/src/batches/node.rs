//! The wrapper that shows one of DataFusion's nodes, and executes a substitute for it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::execution_plan::{
    CardinalityEffect, InvariantLevel, replace_children_if_necessary,
};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements,
    PhysicalExpr, PlanProperties, StatisticsArgs,
};

use crate::Node;

/// Gives the rows of a node, in batches of bounded bytes.
pub(super) trait Substitute: Send + Sync {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    fn metrics(&self) -> Option<MetricsSet>;
}

type Choose = fn(&Node) -> Option<Box<dyn Substitute>>;

/// A transparent wrapper: `EXPLAIN` and downcasts see only `node`. No rule can push anything into it.
pub(super) struct SizedExec {
    pub(super) node: Node,
    choose: Choose,
    /// Without one, `node` itself is executed.
    substitute: Option<Box<dyn Substitute>>,
}

impl SizedExec {
    pub(super) fn around(node: Node, choose: Choose) -> Node {
        Arc::new(Self { substitute: choose(&node), node, choose })
    }

    /// Downcasts to the wrapper, which DataFusion's own downcast looks through.
    pub(super) fn of(node: &Node) -> Option<&Self> {
        (&**node as &dyn Any).downcast_ref()
    }
}

impl fmt::Debug for SizedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}

impl DisplayAs for SizedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt_as(format, f)
    }
}

macro_rules! as_node {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $output {
            self.node.$name($($argument),*)
        }
    )*};
}

impl ExecutionPlan for SizedExec {
    as_node! {
        fn name(&self) -> &str;
        fn properties(&self) -> &Arc<PlanProperties>;
        fn children(&self) -> Vec<&Node>;
        fn check_invariants(&self, check: InvariantLevel) -> Result<()>;
        fn dynamic_expressions_produced(&self) -> Vec<Arc<dyn PhysicalExpr>>;
        fn input_distribution_requirements(&self) -> InputDistributionRequirements;
        fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>>;
        fn maintains_input_order(&self) -> Vec<bool>;
        fn benefits_from_input_partitioning(&self) -> Vec<bool>;
        fn fetch(&self) -> Option<usize>;
        fn cardinality_effect(&self) -> CardinalityEffect;
        fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats>;
        fn statistics_from_inputs(
            &self, inputs: &[Arc<Statistics>], args: &StatisticsArgs
        ) -> Result<Arc<Statistics>>;
        fn apply_expressions(
            &self, visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>
        ) -> Result<TreeNodeRecursion>;
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.node)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.substitute.as_ref().map_or_else(|| self.node.metrics(), |it| it.metrics())
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        let node = replace_children_if_necessary(Arc::clone(&self.node), children)?;
        Ok(Self::around(node, self.choose))
    }

    fn reset_state(self: Arc<Self>) -> Result<Node> {
        Ok(Self::around(Arc::clone(&self.node).reset_state()?, self.choose))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        match &self.substitute {
            Some(substitute) => substitute.execute(partition, context),
            None => self.node.execute(partition, context),
        }
    }
}
