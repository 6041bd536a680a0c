//! Sizes the batches of DataFusion's streaming nodes by bytes.
//!
//! DataFusion counts a batch in rows, which bounds nothing if rows are long or an expression
//! multiplies them. Such a node stays in the plan, inside a [`SizedExec`] that executes a substitute
//! with the same rows, order and partitions. Nodes on narrow rows of fixed width are left alone.

mod aggregate;
mod evaluate;
mod exchange;
mod merge;
mod node;
mod output;
mod pushdown;
mod unnest;
mod window;

use std::sync::Arc;

use aggregate::Aggregation;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::buffer::BufferExec;
use evaluate::Evaluation;
use exchange::Exchange;
use merge::Merge;
use node::{SizedExec, Substitute};
pub(crate) use output::Scope;
pub(crate) use pushdown::restrain_pushdown;
use unnest::Unnest;
use window::Window;

use crate::Node;

/// The `BufferExec`s of a plan share 1/N of the ceiling. They cannot spill.
const BUFFER_SHARE: usize = 16;

pub(crate) fn bound(plan: Node, ceiling_bytes: usize) -> Result<Node> {
    let mut buffers = 0;
    plan.apply(|node| {
        if node.is::<BufferExec>() {
            buffers += node.output_partitioning().partition_count();
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let buffer_bytes = (ceiling_bytes / BUFFER_SHARE / buffers.max(1)).max(1);
    let bounded = plan.transform_up(|node| {
        Ok(match node.downcast_ref::<BufferExec>() {
            Some(buffer) if buffer.capacity() > buffer_bytes => {
                let input = Arc::clone(buffer.input());
                Transformed::yes(Arc::new(BufferExec::new(input, buffer_bytes)) as Node)
            }
            _ if SizedExec::of(&node).is_none() && resizes(&node) => {
                Transformed::yes(SizedExec::around(node, substitute))
            }
            _ => Transformed::no(node),
        })
    });
    Ok(bounded?.data)
}

/// Whether the batches of `node` will depend on memory and on measurements.
pub(crate) fn resizes(node: &Node) -> bool {
    substitute(node).is_some()
}

fn substitute(node: &Node) -> Option<Box<dyn Substitute>> {
    fn boxed(substitute: impl Substitute + 'static) -> Box<dyn Substitute> {
        Box::new(substitute)
    }
    (Evaluation::of(node).map(boxed))
        .or_else(|| Aggregation::of(node).map(boxed))
        .or_else(|| Unnest::of(node).map(boxed))
        .or_else(|| Exchange::of(node).map(boxed))
        .or_else(|| Merge::of(node).map(boxed))
        .or_else(|| Window::of(node).map(boxed))
}
