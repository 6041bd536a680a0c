//! The sorts that memweir runs.

use std::sync::Arc;

use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use super::{Candidate, Order};
use crate::Node;
use crate::exec::sort::Sort;

pub(super) fn candidate(node: &Node) -> Option<Candidate<'_>> {
    let sort = whole_sort(node)?;
    Some(Candidate {
        operation: Arc::new(Sort::of(sort, node.fetch())),
        inputs: vec![sort.input()],
        order: Order::By(sort.expr()),
        fetch: None,
        is_partition_wise: true,
    })
}

/// The sort that `node` is, or whose partitions it merges.
fn whole_sort(node: &Node) -> Option<&SortExec> {
    match node.downcast_ref::<SortPreservingMergeExec>() {
        Some(merge) => merge.input().downcast_ref::<SortExec>().filter(|sort| {
            let keeps_enough = |rows| merge.fetch().is_some_and(|wanted| wanted <= rows);
            sort.expr() == merge.expr() && sort.fetch().is_none_or(keeps_enough)
        }),
        None => node.downcast_ref(),
    }
}
