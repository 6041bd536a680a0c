//! The aggregations that memweir runs.

use std::sync::Arc;

use datafusion::physical_plan::aggregates::order::GroupClusteringMode;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};

use super::{Candidate, Order, under_exchange};
use crate::Node;
use crate::exec::aggregate::Aggregation;

pub(super) fn candidate(node: &Node) -> Option<Candidate<'_>> {
    let last = node.downcast_ref::<AggregateExec>()?;
    let first = first_stage(last)?;
    let aggregation = Aggregation::of(first)?;
    let grows = aggregation.counts_distinct() || !first.group_expr().is_empty();
    grows.then(|| Candidate {
        operation: Arc::new(aggregation),
        inputs: vec![first.input()],
        order: Order::Any,
        fetch: None,
        is_partition_wise: under_exchange(last.input()).is_none() || std::ptr::eq(first, last),
    })
}

/// The first stage of the aggregation that ends in `last`, if both stages hold all their groups.
fn first_stage(last: &AggregateExec) -> Option<&AggregateExec> {
    let first = match last.mode() {
        AggregateMode::Single | AggregateMode::SinglePartitioned => last,
        AggregateMode::Final | AggregateMode::FinalPartitioned => {
            let below =
                std::iter::successors(Some(last.input()), |node| under_exchange(node)).last()?;
            below.downcast_ref::<AggregateExec>().filter(|first| {
                *first.mode() == AggregateMode::Partial
                    && first.aggr_expr() == last.aggr_expr()
                    && first.group_expr().as_final() == *last.group_expr()
            })?
        }
        _ => return None,
    };
    let holds_all = |stage: &AggregateExec| {
        stage.limit_options().is_none()
            && *stage.group_clustering_mode() == GroupClusteringMode::None
    };
    (holds_all(first) && holds_all(last)).then_some(first)
}
