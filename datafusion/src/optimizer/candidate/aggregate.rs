//! The aggregations that memweir runs: all whose state grows with their input.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::{Candidate, Order};
use crate::Node;
use crate::exec::aggregate::{Aggregation, has_bounded_states};
use crate::version::has_sorted_groups;

/// A top-K of this many groups of fixed width takes about 1 MiB.
const MOST_TOP_GROUPS: usize = 10_000;

pub(super) fn candidate(node: &Node) -> Option<Candidate<'_>> {
    let last = node.downcast_ref::<AggregateExec>()?;
    // Where no first stage is found, the other stage is elsewhere, as on another machine.
    let (first, has_exchange) = first_stage(last).unwrap_or((last, false));
    // memweir's aggregation needs no sorted input, and sorts for the functions that do.
    let sort = whole_sort(first.input());
    let order = sort.map(SortExec::expr);
    let aggregation = match (first.mode(), last.mode()) {
        // DataFusion's gives its groups early when memory is short, which beats spilling them.
        (_, AggregateMode::Partial) if has_bounded_states(first) => return None,
        (_, AggregateMode::Partial) => Aggregation::first_stage(first, order),
        (_, AggregateMode::PartialReduce) => return None,
        _ if is_bounded(first, last) => return None,
        (AggregateMode::Final | AggregateMode::FinalPartitioned, _) => {
            Aggregation::last_stage(last)
        }
        _ => Aggregation::of(first, last, order),
    };
    let aggregation = aggregation.ok()?;
    Some(Candidate {
        operation: Arc::new(aggregation),
        inputs: vec![sort.map_or(first.input(), SortExec::input)],
        order: Order::Any,
        fetch: None,
        is_partition_wise: !has_exchange,
    })
}

fn whole_sort(node: &Node) -> Option<&SortExec> {
    node.downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_none())
}

/// The first stage of the aggregation that ends in `last`, and whether rows change partitions
/// between the two.
fn first_stage(last: &AggregateExec) -> Option<(&AggregateExec, bool)> {
    match last.mode() {
        AggregateMode::Single | AggregateMode::SinglePartitioned => return Some((last, false)),
        AggregateMode::Final | AggregateMode::FinalPartitioned => {}
        _ => return None,
    }
    let (mut below, mut has_exchange) = (last.input(), false);
    while below.fetch().is_none() {
        if below.is::<RepartitionExec>()
            || below.is::<CoalescePartitionsExec>()
            || below.is::<SortPreservingMergeExec>()
        {
            has_exchange = true;
        } else if !below.is::<SortExec>() {
            break;
        }
        below = below.children()[0];
    }
    let first = below.downcast_ref::<AggregateExec>()?;
    // The optimizer adapts a function with `ORDER BY` to its input in the first stage alone.
    let mut functions = first.aggr_expr().iter().zip(last.aggr_expr());
    let is_pair = *first.mode() == AggregateMode::Partial
        && first.group_expr().as_final() == *last.group_expr()
        && first.aggr_expr().len() == last.aggr_expr().len()
        && functions.all(|(first, last)| first == last || !first.order_bys().is_empty());
    is_pair.then_some((first, has_exchange))
}

/// Whether both stages hold a bounded number of groups, each of a bounded size.
fn is_bounded(first: &AggregateExec, last: &AggregateExec) -> bool {
    let has_few_groups = |stage: &AggregateExec| match stage.limit_options() {
        Some(top) if top.descending.is_some() => {
            top.limit <= MOST_TOP_GROUPS
                && stage.schema().fields().iter().all(|field| field.data_type().is_primitive())
        }
        // Sorted input leaves it the groups of one batch.
        _ => stage.group_expr().is_true_no_grouping() || has_sorted_groups(stage),
    };
    has_few_groups(first) && has_few_groups(last) && has_bounded_states(first)
}
