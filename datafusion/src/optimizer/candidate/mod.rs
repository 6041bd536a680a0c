//! Which of memweir's operations could replace a part of the plan.
//!
//! No choice here depends on statistics: a node whose state grows with its input is always replaced.

mod aggregate;
mod join;
mod sort;
mod window;

use std::sync::Arc;

use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
pub(super) use join::{must_stay, substitute};
pub(super) use window::{as_ranking_filter, has_growing_window, in_window_order};

use super::properties::Requirements;
use crate::Node;
use crate::exec::Operation;

pub(super) struct Candidate<'a> {
    pub(super) operation: Arc<dyn Operation>,
    pub(super) inputs: Vec<&'a Node>,
    pub(super) order: Order<'a>,
    pub(super) fetch: Option<usize>,
    /// Each output partition depends only on the same partition of each input, or on all of an
    /// input that has only one.
    pub(super) is_partition_wise: bool,
}

/// The order that a candidate gives its rows in.
#[derive(Clone, Copy)]
pub(super) enum Order<'a> {
    Any,
    By(&'a LexOrdering),
    /// The order that the old node derives from its inputs, even if its output lacks the sort
    /// columns. Several partitions each keep their own.
    OfInputs,
}

impl<'a> Candidate<'a> {
    /// With `asks_for_order`, the plan may rely on an order by columns that it has projected away.
    pub(super) fn of(node: &'a Node, required: Requirements, asks_for_order: bool) -> Option<Self> {
        // memweir's operators may give nothing before the end of their input.
        if node.boundedness().is_unbounded() {
            return None;
        }
        join::candidate(node, required, asks_for_order)
            .or_else(|| aggregate::candidate(node))
            .or_else(|| window::candidate(node))
            .or_else(|| sort::candidate(node))
    }
}

/// The input of `node`, if that only moves rows between partitions.
pub(super) fn under_exchange(node: &Node) -> Option<&Node> {
    let moves_rows =
        node.downcast_ref::<RepartitionExec>().is_some_and(|node| !node.preserve_order())
            || node.is::<CoalescePartitionsExec>() && node.fetch().is_none();
    moves_rows.then(|| node.children()[0])
}
