//! Nodes with one input that only decide which of its partitions to execute, and when.

mod broadcast;
mod pad;
mod subqueries;

use std::fmt;
use std::sync::Arc;

pub(crate) use broadcast::Broadcast;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
pub(crate) use pad::Pad;
pub(crate) use subqueries::with_private_results;

use crate::Node;

/// What such a node does.
pub(crate) trait Glue: fmt::Debug + Send + Sync + Sized + 'static {
    const NAME: &str;

    /// The same, as it was before any execution.
    fn unused(&self) -> Self;

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    fn over(self, input: Node, properties: Arc<PlanProperties>) -> Node {
        Arc::new(GlueExec { glue: self, input, properties })
    }
}

#[derive(Debug)]
pub(crate) struct GlueExec<G> {
    glue: G,
    input: Node,
    properties: Arc<PlanProperties>,
}

impl<G: Glue> DisplayAs for GlueExec<G> {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(G::NAME),
        }
    }
}

impl<G: Glue> ExecutionPlan for GlueExec<G> {
    fn name(&self) -> &str {
        G::NAME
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
        let [input] = take_function_args(G::NAME, children)?;
        Ok(self.glue.unused().over(input, Arc::clone(&self.properties)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.glue.execute(&self.input, partition, context)
    }
}
