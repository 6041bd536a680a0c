//! The nodes that one execution of a plan runs.
//!
//! Most state is in a plan's nodes, and a copy has its own. Dynamic filters, the values of scalar
//! subqueries and the rows of materialized CTEs are shared by all copies, and reset in place.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::materialized_cte::MaterializedCteExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;

use crate::Node;
use crate::exec::MemweirExec;

/// A copy that has not run, with the shared state reset as far as other executions allow.
pub(super) fn unused(plan: &Node, is_beside_others: bool) -> Result<Node> {
    let copy = Arc::clone(plan).transform_up(|node| {
        if is_beside_others {
            refuse_overlap(&node)?;
        } else if let Some(subqueries) = node.downcast_ref::<ScalarSubqueryExec>() {
            subqueries.results().clear();
        }
        let is_in_use = is_beside_others && node.is::<MaterializedCteExec>();
        if is_in_use { Ok(node) } else { node.reset_state() }.map(Transformed::yes)
    });
    Ok(copy?.data)
}

/// A top-K's threshold, for one, would drop rows that another execution has yet to see.
fn refuse_overlap(node: &Node) -> Result<()> {
    let is_join = node.is::<HashJoinExec>() || node.is::<MemweirExec>();
    if node.is::<RecursiveQueryExec>()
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
