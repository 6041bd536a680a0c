//! The joins that memweir runs.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;

use super::{Candidate, Order};
use crate::Node;
use crate::exec::join::HashJoin;
use crate::optimizer::partitions::{needs_all_partitions, partitions};
use crate::optimizer::properties::Requirements;

/// Whether the nodes under `node` must stay as they are.
pub(crate) fn must_stay(node: &Node) -> bool {
    // Each round of a recursion executes its plan anew, and would add to the query's operators.
    node.is::<RecursiveQueryExec>() || node.downcast_ref().is_some_and(HashJoin::is_prepared)
}

pub(super) fn candidate(
    node: &Node,
    required: Requirements,
    asks_for_order: bool,
) -> Option<Candidate<'_>> {
    let join = node.downcast_ref::<HashJoinExec>()?;
    // Several partitions are merged by visible columns, so only a single one can have a hidden order.
    let is_whole = partitions(node) == 1 && node.maintains_input_order().contains(&true);
    let has_order = node.output_ordering().is_some() || asks_for_order;
    let keeps_order = required.order && has_order && is_whole;
    Some(Candidate {
        operation: Arc::new(HashJoin::of(join, keeps_order)?),
        inputs: node.children(),
        order: if keeps_order { Order::OfInputs } else { Order::Any },
        fetch: node.fetch(),
        is_partition_wise: !needs_all_partitions(node),
    })
}
