//! Nodes that pass the batches of one input on unchanged, and only decide which of its partitions
//! to execute, and when.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};

use crate::Node;

/// The part of such a node that differs from the others.
pub(crate) trait PassThrough: fmt::Debug + Send + Sync + Sized + 'static {
    const NAME: &str;

    /// A copy without the state of any execution.
    fn fresh(&self) -> Self;

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    /// The node that does this over `input`.
    fn over(self, input: Node, properties: Arc<PlanProperties>) -> Node {
        Arc::new(PassThroughExec { behaviour: self, input, properties })
    }
}

#[derive(Debug)]
struct PassThroughExec<P> {
    behaviour: P,
    input: Node,
    properties: Arc<PlanProperties>,
}

impl<P: PassThrough> DisplayAs for PassThroughExec<P> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(P::NAME),
        }
    }
}

impl<P: PassThrough> ExecutionPlan for PassThroughExec<P> {
    fn name(&self) -> &str {
        P::NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Node> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        let [input] = take_function_args(P::NAME, children)?;
        Ok(self.behaviour.fresh().over(input, Arc::clone(&self.properties)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.behaviour.execute(&self.input, partition, context)
    }
}
