//! Bounds how many branches of a union run at once.
//!
//! DataFusion gives each partition of each branch a partition of the union, and runs them all
//! together. A merge above may need that, so they cannot just take turns. A wide union is instead
//! replaced before DataFusion's rules run, by a node with one partition and no order. Those rules
//! then add whatever exchange or sort the plan needs.

mod exec;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::union::UnionExec;
pub(crate) use exec::BoundedUnionExec;

use crate::Node;

/// A union of so few branches stays DataFusion's, with its partitions and its order.
const MOST_BRANCHES: usize = 3;

/// Replaces each wide union of a plan that has not been optimized.
pub(crate) fn replace_wide(plan: Node, target_partitions: usize) -> Result<Node> {
    Ok(rewrite(plan, target_partitions)?.0)
}

/// Also returns how many branches `node` has, with those of the unions inside them.
fn rewrite(node: Node, target_partitions: usize) -> Result<(Node, usize)> {
    let children = node.children().into_iter();
    let children = children.map(|child| rewrite(Arc::clone(child), target_partitions));
    let (children, branches): (Vec<_>, Vec<_>) = children.collect::<Result<_>>()?;
    let node = replace_children_if_necessary(node, children)?;
    // A branch that never ends would keep the rest from their turn.
    if !node.is::<UnionExec>() || node.boundedness().is_unbounded() {
        return Ok((node, branches.into_iter().max().unwrap_or(1)));
    }
    Ok(match branches.into_iter().sum() {
        few @ ..=MOST_BRANCHES => (node, few),
        many => (Arc::new(BoundedUnionExec::new(node, target_partitions)), many),
    })
}
