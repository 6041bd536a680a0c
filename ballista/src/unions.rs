//! Keeps a task from repeating the branches of a `UNION ALL` that belong to other tasks.
//!
//! The scheduler cuts each branch down to the task's partitions by cutting its leaves. A *whole* branch,
//! such as an aggregation without keys, collects its leaves into one partition. Ballista 55 sends that
//! to every task, each of which would give its rows.

use std::sync::Arc;

use ballista_core::execution_plans::{RangeShuffleReaderExec, ShuffleReaderExec};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    Distribution, ExecutionPlanProperties, replace_children_if_necessary,
};

use crate::Node;

/// The partitions of its stage that a task was given.
#[derive(Clone, Copy)]
pub(crate) struct Slice<'a> {
    pub(crate) count: usize,
    /// Empty above a hash shuffle, where the scheduler does not send them.
    pub(crate) numbers: &'a [usize],
}

#[derive(Clone, Copy, PartialEq)]
enum Branch {
    /// It has only the task's partitions.
    Cut,
    /// It is a row of constants, and is cut to nothing if its one partition is another task's.
    Constant,
    /// It has one partition, which may be another task's.
    Whole,
    /// It has all of its partitions, of which at least one is the task's, and no rows to read.
    Empty(usize),
}

impl Branch {
    fn of(node: &Node) -> Self {
        match node.output_partitioning().partition_count() {
            count if leads_to(node, |it| it.is::<EmptyExec>()) => Self::Empty(count),
            _ if leads_to(node, is_constant_row) => Self::Constant,
            _ if is_whole(node) => Self::Whole,
            _ => Self::Cut,
        }
    }
}

/// `plan` without the whole branches that are not in `slice`, and without empty ones.
pub(crate) fn with_own_branches(plan: &Node, slice: Slice<'_>) -> Result<Node> {
    let mut branches = Vec::new();
    retain_branches(plan, &mut |branch| {
        branches.push(Branch::of(branch));
        true
    })?;
    let foreign = plan.output_partitioning().partition_count().saturating_sub(slice.count);
    let mut kept = own_branches(&branches, foreign, slice.numbers)?.into_iter();
    retain_branches(plan, &mut |branch| kept.next() == Some(true) && !branch.is::<EmptyExec>())
}

/// Whether a union in `plan` may have a constant leaf. The scheduler sends a scan of nothing in its place
/// to all tasks but one.
pub(crate) fn has_constant_branch(plan: &Node) -> bool {
    let has = |is_wanted: fn(&Node) -> bool| plan.exists(|it| Ok(is_wanted(it))).unwrap_or(true);
    has(|node| node.is::<UnionExec>())
        && has(|node| {
            node.is::<PlaceholderRowExec>() || node.is::<EmptyExec>() || is_in_memory(node)
        })
}

/// Which `branches` stay, given that `foreign` of their partitions are other tasks'.
fn own_branches(branches: &[Branch], mut foreign: usize, numbers: &[usize]) -> Result<Vec<bool>> {
    let (mut kept, mut first) = (Vec::new(), 0);
    for branch in branches.iter().filter(|_| !numbers.is_empty()) {
        let count = match *branch {
            // It hides the numbers of the branches after it.
            Branch::Cut => break,
            Branch::Constant => {
                kept.push(true);
                first += 1;
                continue;
            }
            Branch::Whole => 1,
            Branch::Empty(count) => count,
        };
        let own = (first..first + count).filter(|number| numbers.contains(number)).count();
        kept.push(own > 0);
        (first, foreign) = (first + count, foreign.saturating_sub(count - own));
    }

    let rest = &branches[kept.len()..];
    let unsure = |branch: &Branch| match branch {
        Branch::Empty(count) => count.saturating_sub(1),
        _ => 0,
    };
    let least_foreign = foreign.saturating_sub(rest.iter().map(unsure).sum());
    if foreign > 0 && least_foreign < rest.iter().filter(|&&it| it == Branch::Whole).count() {
        return not_impl_err!(
            "Ballista has split the one-partition branches of a UNION ALL among tasks, and does not \
             say which is whose; put a LIMIT on the union, which makes it one task"
        );
    }
    kept.extend(rest.iter().map(|&branch| branch != Branch::Whole || foreign == 0));
    Ok(kept)
}

/// Asks `keeps` about each branch whose partitions are those of `node`, in their order.
fn retain_branches(node: &Node, keeps: &mut dyn FnMut(&Node) -> bool) -> Result<Node> {
    let mut children: Vec<_> = node.children().into_iter().cloned().collect();
    if node.is::<UnionExec>() {
        for branch in &mut children {
            if leads_to(branch, |it| it.is::<UnionExec>()) {
                *branch = retain_branches(branch, keeps)?;
            } else if !keeps(branch) {
                *branch = MemorySourceConfig::try_new_exec(&[], branch.schema(), None)?;
            }
        }
    } else if let [only] = cut_children(node)[..] {
        children[only] = retain_branches(&children[only], keeps)?;
    }
    replace_children_if_necessary(Arc::clone(node), children)
}

/// Whether the partitions of `node` are those of one that `is_wanted`.
fn leads_to(node: &Node, is_wanted: fn(&Node) -> bool) -> bool {
    is_wanted(node)
        || matches!(cut_children(node)[..], [only] if leads_to(node.children()[only], is_wanted))
}

/// The scheduler leaves no projection over an `EmptyExec`, whose stand-in would look the same.
fn is_constant_row(node: &Node) -> bool {
    node.downcast_ref::<ProjectionExec>().is_some_and(|projection| {
        let input = projection.input();
        let is_stand_in = is_in_memory(input) && input.output_partitioning().partition_count() == 0;
        input.is::<PlaceholderRowExec>() || is_stand_in
    })
}

fn is_in_memory(node: &Node) -> bool {
    let scan = node.downcast_ref::<DataSourceExec>();
    scan.is_some_and(|scan| scan.data_source().is::<MemorySourceConfig>())
}

/// Whether each task gets all of `node`, as one partition.
pub(crate) fn is_whole(node: &Node) -> bool {
    if let Some(reader) = node.downcast_ref::<ShuffleReaderExec>() {
        return reader.broadcast;
    }
    let is_cut = node.is::<RangeShuffleReaderExec>()
        || node.is::<DataSourceExec>()
        || node.is::<PlaceholderRowExec>()
        || node.is::<EmptyExec>();
    !is_cut
        && node.output_partitioning().partition_count() == 1
        && cut_children(node).into_iter().all(|child| is_whole(node.children()[child]))
}

/// The children of which `node` reads only the partitions that it gives.
pub(crate) fn cut_children(node: &Node) -> Vec<usize> {
    if node.is::<CoalescePartitionsExec>()
        || node.is::<SortPreservingMergeExec>()
        || node.is::<RepartitionExec>()
    {
        return Vec::new();
    }
    let required = node.input_distribution_requirements();
    let required = required.per_child_distributions().enumerate();
    required
        .filter(|(_, it)| !matches!(it, Distribution::SinglePartition))
        .map(|(at, _)| at)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::Branch::{Constant, Cut, Empty, Whole};
    use super::own_branches;

    #[test]
    fn leading_whole_branches_are_found_by_number() {
        let kept = own_branches(&[Whole, Whole, Cut, Whole], 1, &[1, 7]).unwrap();
        assert_eq!(kept, [false, true, true, true]);
        assert_eq!(own_branches(&[Constant, Whole, Whole], 1, &[2]).unwrap(), [true, false, true]);
        assert_eq!(own_branches(&[Empty(4), Whole], 3, &[0, 1]).unwrap(), [true, false]);
        assert_eq!(own_branches(&[Empty(4), Whole], 3, &[3, 4]).unwrap(), [true, true]);
    }

    #[test]
    fn other_whole_branches_are_all_kept_or_all_dropped_or_refused() {
        let branches = [Cut, Whole, Whole];
        assert_eq!(own_branches(&branches, 0, &[]).unwrap(), [true, true, true]);
        assert_eq!(own_branches(&branches, 2, &[]).unwrap(), [true, false, false]);
        assert!(own_branches(&branches, 1, &[]).unwrap_err().to_string().contains("UNION ALL"));
        assert!(own_branches(&[Whole, Empty(2), Whole], 2, &[]).is_err());
    }
}
