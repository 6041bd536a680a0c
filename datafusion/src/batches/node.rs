//! The wrapper that shows one of DataFusion's nodes, and executes a substitute for it.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{self as plan, DisplayAs, DisplayFormatType, ExecutionPlan};

use crate::Node;
use crate::nodes::forward_to_node;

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

impl ExecutionPlan for SizedExec {
    forward_to_node!();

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
