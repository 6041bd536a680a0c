//! Puts bounded readers in the place of a stage's shuffle readers, and finds what it needs of order.

use std::sync::Arc;

use ballista_core::execution_plans::{RangeShuffleReaderExec, ShuffleReaderExec};
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::{LexOrdering, LexRequirement, OrderingRequirements};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, replace_children_if_necessary};

use crate::Node;
use crate::shuffle::{Reader, writer_of};
use crate::streams::leaf;

/// `is_order_seen` says whether anything above `node` could rely on the order of its rows.
pub(crate) fn with_readers(node: &Node, reader: &Reader, is_order_seen: bool) -> Result<Node> {
    let read = |files: &[Vec<PartitionLocation>], order: Option<&LexOrdering>| {
        let (files, reader) = (files.to_vec(), reader.clone());
        let partitioning = node.output_partitioning().clone();
        leaf(node.schema(), partitioning, order.cloned(), move |partition, context| {
            let own = files.get(partition).cloned().unwrap_or_default();
            reader.clone().read(own, files.len(), context)
        })
    };
    if let Some(plain) = node.downcast_ref::<ShuffleReaderExec>() {
        return read(&plain.partition, None);
    }
    if let Some(merge) = node.downcast_ref::<RangeShuffleReaderExec>() {
        let (files, order) = (&merge.partition, merge.merge_ordering());
        let is_sorted = |files: &Vec<PartitionLocation>| match &files[..] {
            [] => true,
            [only] => !only.is_sort_shuffle,
            _ => false,
        };
        if files.iter().all(is_sorted) {
            return read(files, Some(order));
        }
        if !is_order_seen {
            return read(files, None);
        }
        // A merge would hold a batch of every file, and trust a hash shuffle to keep its order.
        let sort =
            SortExec::new(order.clone(), read(files, None)?).with_preserve_partitioning(true);
        return Ok(Arc::new(sort.with_fetch(node.fetch())));
    }
    // Where an `ORDER BY` needs no sort, the adaptive planner can put this in the place of its merge.
    if let Some(any) = node.downcast_ref::<CoalescePartitionsExec>()
        && let (Some(rows), Some(order)) = (node.fetch(), any.input().output_ordering())
    {
        let merge = SortPreservingMergeExec::new(order.clone(), Arc::clone(any.input()));
        return with_readers(&(Arc::new(merge.with_fetch(Some(rows))) as Node), reader, true);
    }
    // Such a limit only saves work for the one in a later stage, which comes after a sort. With coalesced
    // partitions it may be the only one.
    if node.fetch().is_some() && !reader.is_coalescing && may_have_lost_order(node) {
        let unlimited = node.with_fetch(None).unwrap_or_else(|| Arc::clone(node.children()[0]));
        return with_readers(&unlimited, reader, is_order_seen);
    }
    let children = node.children().into_iter().zip(orders_seen(node, is_order_seen));
    let children =
        children.zip(node.required_input_ordering()).map(|((child, is_seen), required)| {
            let bounded = with_readers(child, reader, is_seen)?;
            match required {
                Some(OrderingRequirements::Hard(orders)) if is_seen && !meets(child, &orders)? => {
                    let sort = SortExec::new(orders[0].clone().into(), bounded);
                    let fetch = node.fetch().filter(|_| node.is::<SortPreservingMergeExec>());
                    Ok(Arc::new(sort.with_preserve_partitioning(true).with_fetch(fetch)) as Node)
                }
                _ => Ok(bounded),
            }
        });
    replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)
}

/// A plain reader declares no order, and the stages before it may not have known to keep one.
fn meets(node: &Node, orders: &[LexRequirement]) -> Result<bool> {
    for order in orders {
        if node.equivalence_properties().ordering_satisfy_requirement(order.clone())? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `node` passes on the order of a hash shuffle from a single task. DataFusion plans as if that
/// kept the order of its input.
fn may_have_lost_order(node: &Node) -> bool {
    if let Some(plain) = node.downcast_ref::<ShuffleReaderExec>() {
        let files = || plain.partition.iter().flatten();
        let first = files().next().map(writer_of);
        return first.is_some()
            && !plain.broadcast
            && files().all(|file| file.is_sort_shuffle && Some(writer_of(file)) == first);
    }
    let children = node.children().into_iter().zip(node.maintains_input_order());
    !node.is::<GlobalLimitExec>()
        && node.output_ordering().is_none()
        && children.into_iter().any(|(child, maintains)| maintains && may_have_lost_order(child))
}

/// For each child of `node`, whether the order of its rows matters.
fn orders_seen(node: &Node, is_own_seen: bool) -> Vec<bool> {
    let passes_on = is_own_seen || node.fetch().is_some() || node.is::<GlobalLimitExec>();
    // An aggregation requires any order of its keys that it finds, and does without it as well.
    if let Some(aggregation) = node.downcast_ref::<AggregateExec>() {
        let is_ordered = aggregation.aggr_expr().iter().any(|it| !it.order_bys().is_empty());
        return vec![is_ordered || passes_on && node.output_ordering().is_some()];
    }
    let children = node.required_input_ordering().into_iter().zip(node.maintains_input_order());
    children.map(|(required, maintains)| required.is_some() || maintains && passes_on).collect()
}

/// Whether any rows in `plan` are sorted. If none are, no `ORDER BY` can be at stake.
pub(crate) fn has_order(plan: &Node) -> Result<bool> {
    plan.exists(|node| {
        // A scan shows no order by columns that it does not read.
        let scan = node.downcast_ref::<DataSourceExec>();
        let files = scan.and_then(|scan| scan.data_source().downcast_ref::<FileScanConfig>());
        Ok(node.output_ordering().is_some()
            || files.is_some_and(|it| !it.output_ordering.is_empty()))
    })
}
