//! The joins and recursions that memweir runs.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::{HashJoinExec, PiecewiseMergeJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::work_table::WorkTableExec;

use super::{Candidate, Order};
use crate::Node;
use crate::exec::join::Join;
use crate::exec::recursion::Recursion;
use crate::nodes::AsOfJoin;
use crate::optimizer::partitions::{needs_all_partitions, partitions};
use crate::optimizer::properties::Requirements;
use crate::version::is_asof_join;

/// Whether the nodes under `node` must stay as they are.
pub(crate) fn must_stay(node: &Node) -> bool {
    // DataFusion's recursion cannot find its work table under a tracker.
    node.is::<RecursiveQueryExec>()
        || node.downcast_ref::<HashJoinExec>().is_some_and(Join::is_prepared)
}

/// A node with the same inputs, requirements and properties as `node`, whose state is bounded.
pub(crate) fn substitute(node: &Node) -> Result<Option<Node>> {
    match node.downcast_ref() {
        Some(recursion) => Ok(Recursion::of(recursion)?.map(|ours| Arc::new(ours) as Node)),
        None => is_asof_join(node).then(|| AsOfJoin::in_place_of(node)).transpose(),
    }
}

pub(super) fn candidate(
    node: &Node,
    required: Requirements,
    asks_for_order: bool,
) -> Option<Candidate<'_>> {
    let join = Join::of(node)?;
    // Several partitions are merged by visible columns, so only a single one can have a hidden order.
    let is_whole = partitions(node) == 1 && node.maintains_input_order().contains(&true);
    let has_order = node.output_ordering().is_some() || asks_for_order;
    let keeps_order = required.order && has_order && is_whole;
    let is_merge = node.is::<SortMergeJoinExec>() || node.is::<PiecewiseMergeJoinExec>();
    let mut join = join.keeping_order(keeps_order);
    // All rounds of a recursion together have each row in the work table once, but would each build
    // the whole of the other input.
    if node.children().into_iter().map(reads_work_table).eq([false, true]) {
        join = join.building_on_right();
    }
    let inputs = node.children().into_iter();
    Some(Candidate {
        operation: Arc::new(join),
        inputs: inputs.map(|it| if is_merge && !keeps_order { unsorted(it) } else { it }).collect(),
        order: if keeps_order { Order::OfInputs } else { Order::Any },
        fetch: node.fetch(),
        is_partition_wise: !needs_all_partitions(node),
    })
}

/// Whether `node` reads the work table of a recursion that is above it.
fn reads_work_table(node: &Node) -> bool {
    node.is::<WorkTableExec>()
        || !node.is::<RecursiveQueryExec>() && node.children().into_iter().any(reads_work_table)
}

/// `node` without a sort that only a merge join needs.
fn unsorted(node: &Node) -> &Node {
    let only_orders =
        |sort: &&SortExec| sort.fetch().is_none() && partitions(sort.input()) == partitions(node);
    node.downcast_ref().filter(only_orders).map_or(node, SortExec::input)
}
