//! Copies a plan for a new execution.
//!
//! Most state is in a plan's nodes, and a copy has its own. Dynamic filters, the values of scalar
//! subqueries and the rows of materialized CTEs are shared by all copies, and reset in place.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;

use crate::Node;
use crate::exec::MemweirExec;
use crate::exec::recursion::Recursion;
use crate::nodes::clear_results;
use crate::version::{is_materialized_cte, reset_filter};

/// A copy that has not run. Shared state is reset unless another execution may be using it.
pub(super) fn fresh(plan: &Node, overlaps_others: bool) -> Result<Node> {
    let copy = Arc::clone(plan).transform_up(|node| {
        if overlaps_others {
            refuse_overlap(&node)?;
        } else {
            clear_results(&node);
            for filter in node.dynamic_expressions_produced() {
                filter.downcast_ref::<DynamicFilterPhysicalExpr>().map_or(Ok(()), reset_filter)?;
            }
        }
        let is_in_use = overlaps_others && is_materialized_cte(&node);
        if is_in_use { Ok(node) } else { node.reset_state() }.map(Transformed::yes)
    });
    Ok(copy?.data)
}

/// Refuses nodes whose shared state cannot serve two executions. A top-K's threshold, for example,
/// would drop rows that the other execution has yet to see.
fn refuse_overlap(node: &Node) -> Result<()> {
    let is_join = node.is::<HashJoinExec>() || node.is::<MemweirExec>();
    if node.is::<RecursiveQueryExec>()
        || node.is::<Recursion>()
        || !is_join && !node.dynamic_expressions_produced().is_empty()
    {
        return exec_err!(
            "this plan is running already, and two executions of one {} would lose rows; \
             drop the first stream, or plan the query again",
            node.name()
        );
    }
    Ok(())
}
