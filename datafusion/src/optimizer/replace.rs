//! Puts memweir's nodes in the place of DataFusion's, and keeps what the plan requires of those.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};

use super::candidate::{
    Candidate, Order, as_ranking_filter, has_growing_window, in_window_order, must_stay,
    substitute, under_exchange,
};
use super::partitions::{can_be_rehashed, partitions, with_hash_keys, with_stable_partitions};
use super::properties::{self, Requirements};
use crate::Node;
use crate::exec::sort::Sort;
use crate::exec::stateless::{Filter, Projection};
use crate::exec::{MemweirExec, Operation, Placement};
use crate::nodes::{Broadcast, PassThrough};
use crate::union::BoundedUnionExec;
use crate::version::without_joining;

/// With less for each partition, the operators of several branches at once would get tiny buffers.
const AMPLE_PARTITION_BYTES: usize = 128 << 20;

pub(super) struct Replacer {
    pub(super) replaces_nodes: bool,
    /// If true, the plan may rely on an order by columns that it has projected away.
    pub(super) asks_for_order: bool,
    pub(super) target_partitions: usize,
    pub(super) ceiling_bytes: usize,
}

impl Replacer {
    pub(super) fn rewrite(&self, node: &Node, required: Requirements) -> Result<Node> {
        // A host that runs a part of a union leaves the other branches no partitions.
        if partitions(node) == 0 {
            return Ok(Arc::clone(node));
        }
        if self.replaces_nodes
            && let Some(ours) = substitute(node)?
        {
            return self.rewrite(&ours, required);
        }
        if must_stay(node) {
            return Ok(Arc::clone(node));
        }
        // Which rows a limit keeps depends on their order.
        let has_limit = node.fetch().is_some() || node.is::<GlobalLimitExec>();
        let required = Requirements {
            order: required.order || has_limit && self.asks_for_order,
            stable_partitions: required.stable_partitions && partitions(node) > 1,
            ..required
        };
        if self.replaces_nodes
            && let Some(replacement) = self.reorder_window(node, required)?
        {
            return Ok(replacement);
        }
        if self.replaces_nodes
            && let Some(candidate) = Candidate::of(node, required, self.asks_for_order)
        {
            if required.stable_partitions
                && let Some(projection) = with_hash_keys(node)?
            {
                return self.rewrite(&projection, required);
            }
            if let Some(replacement) = self.replace(node, candidate, required)? {
                return Ok(replacement);
            }
        }
        let children = node.children().into_iter().zip(required.on_children(node));
        let children = children.map(|(child, required)| self.rewrite(child, required));
        let kept =
            replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)?;
        if required.stable_partitions { with_stable_partitions(kept) } else { Ok(kept) }
    }

    /// Rewrites a window, or a merge of its partitions, by way of an equivalent plan of DataFusion's
    /// nodes that suits memweir's window better. `None` if there is no such plan.
    fn reorder_window(&self, old: &Node, required: Requirements) -> Result<Option<Node>> {
        if let Some(filter) = as_ranking_filter(old)? {
            return self.rewrite(&filter, required).map(Some);
        }
        // Hash partitions run side by side, unless their rows would have to be merged again, or each
        // would hold a large state.
        let may_combine = !required.partition_wise
            && match can_be_rehashed(old) {
                true => required.order || has_growing_window(old)?,
                false => !required.stable_partitions,
            };
        let Some(plan) = in_window_order(old, may_combine, required.order)? else {
            return Ok(None);
        };
        if partitions(&plan) == partitions(old) {
            return self.rewrite(&plan, required).map(Some);
        }
        let enforce = |new| properties::enforce(old, new, Placement::Combined, required);
        // Try the plan as it is first, so that no part of it is rewritten twice.
        if enforce(Arc::clone(&plan))?.is_none() {
            return Ok(None);
        }
        enforce(self.rewrite(&plan, Requirements { order: required.order, ..Requirements::NONE })?)
    }

    /// `None` if the candidate cannot replace `old`.
    fn replace(
        &self,
        old: &Node,
        candidate: Candidate<'_>,
        required: Requirements,
    ) -> Result<Option<Node>> {
        // The first rows of each partition are not the first rows of all.
        let is_by_partition = match candidate.order {
            Order::Any => false,
            Order::By(_) => old.fetch().is_some() || required.partition_wise,
            Order::OfInputs => true,
        };
        let placement = match required.stable_partitions && !can_be_rehashed(old) {
            _ if is_by_partition && partitions(old) > 1 => Placement::PartitionWise,
            false => Placement::Combined,
            true if candidate.is_partition_wise => Placement::PartitionWise,
            true => Placement::First,
        };
        // Try the original inputs first, so that no part of the plan is rewritten twice.
        let unchanged = candidate.inputs.iter().copied().cloned().collect();
        if candidate.assemble(old, unchanged, placement, required)?.is_none() {
            return Ok(None);
        }
        let needs_order =
            required.order || old.required_input_ordering().iter().any(Option::is_some);
        let inputs = candidate.inputs.iter().map(|input| match candidate.order {
            Order::OfInputs => self.stream(input, placement, needs_order),
            _ if placement != Placement::PartitionWise => self.input(input, Placement::Combined),
            _ if partitions(input) > 1 => self.input(input, placement),
            _ => {
                let whole = self.rewrite(input, Requirements::NONE)?;
                let properties = Arc::clone(whole.properties());
                Ok(Broadcast::new(partitions(old)).over(whole, properties))
            }
        });
        candidate.assemble(old, inputs.collect::<Result<_>>()?, placement, required)
    }

    /// Rewrites an input of a memweir node. No order is required of it, and with `Combined` no
    /// partitioning either.
    fn input(&self, node: &Node, placement: Placement) -> Result<Node> {
        if let Some(below) = under_exchange(node).filter(|_| placement == Placement::Combined) {
            let below = self.input(below, placement)?;
            // The exchange stays if it spreads the output of one of DataFusion's nodes over more
            // threads.
            let spreads = partitions(&below) < partitions(node) && !below.is::<MemweirExec>();
            return if spreads {
                replace_children_if_necessary(Arc::clone(node), vec![below])
            } else {
                Ok(below)
            };
        }
        match (stateless(node), placement) {
            (Some(operation), _) => {
                fuse(node, operation, self.input(node.children()[0], placement)?, placement)
            }
            (None, Placement::Combined)
                if node.is::<UnionExec>() || node.is::<InterleaveExec>() =>
            {
                self.union(node)
            }
            (None, Placement::Combined) => self.rewrite(node, Requirements::NONE),
            (None, _) => self.rewrite(node, Requirements::PARTITIONS),
        }
    }

    /// Rewrites a union whose order and partitions nobody sees. If memory is short, its branches take
    /// turns.
    fn union(&self, old: &Node) -> Result<Node> {
        let branches = old.children().into_iter().map(|it| self.input(it, Placement::Combined));
        let branches = branches.collect::<Result<Vec<_>>>()?;
        let has_buffers =
            |branch: &&Node| branch.exists(|node| Ok(node.is::<MemweirExec>())).unwrap_or(true);
        let takes_turns = self.ceiling_bytes / self.target_partitions.max(1)
            < AMPLE_PARTITION_BYTES
            && branches.iter().filter(has_buffers).count() > 1;
        let union = UnionExec::try_new(branches)?;
        if !takes_turns {
            return Ok(union);
        }
        let union = Arc::new(BoundedUnionExec::new(union, self.target_partitions));
        Ok(match self.target_partitions {
            0 | 1 => union,
            partitions => {
                let spread =
                    RepartitionExec::try_new(union, Partitioning::RoundRobinBatch(partitions));
                Arc::new(without_joining(spread?)?)
            }
        })
    }

    /// Rewrites an input of a memweir node that reads each of its partitions as one stream.
    fn stream(&self, node: &Node, placement: Placement, order: bool) -> Result<Node> {
        match (stateless(node), placement) {
            (Some(operation), _) => {
                fuse(node, operation, self.stream(node.children()[0], placement, order)?, placement)
            }
            (None, Placement::Combined) => {
                self.rewrite(node, Requirements { order, ..Requirements::NONE })
            }
            (None, _) => {
                let required =
                    Requirements { order, partition_wise: true, ..Requirements::PARTITIONS };
                self.rewrite(node, required)
            }
        }
    }
}

/// The operation of `node`, if it is a filter or a projection that can run in a fragment.
fn stateless(node: &Node) -> Option<Arc<dyn Operation>> {
    match (node.downcast_ref::<FilterExec>(), node.downcast_ref::<ProjectionExec>()) {
        (Some(filter), _) if filter.fetch().is_none() => Some(Arc::new(Filter::from(filter))),
        (_, Some(projection)) => Some(Arc::new(Projection::from(projection))),
        _ => None,
    }
}

/// `node` over `below`. It joins the fragment, if `below` is the top of one.
fn fuse(
    node: &Node,
    operation: Arc<dyn Operation>,
    below: Node,
    placement: Placement,
) -> Result<Node> {
    if below.is::<MemweirExec>() {
        let properties = properties::for_replacement(node, placement, None);
        let fused = MemweirExec::new(operation, vec![Arc::clone(&below)], placement, properties);
        if fused.can_run() {
            return Ok(Arc::new(fused));
        }
    }
    replace_children_if_necessary(Arc::clone(node), vec![below])
}

impl Candidate<'_> {
    /// The new node over `inputs`, under any sort, repartition or limit that it needs to replace
    /// `old`.
    fn assemble(
        &self,
        old: &Node,
        inputs: Vec<Node>,
        placement: Placement,
        required: Requirements,
    ) -> Result<Option<Node>> {
        let properties = match self.order {
            Order::Any => properties::for_replacement(old, placement, None),
            Order::By(order) => properties::for_replacement(old, placement, Some(order)),
            Order::OfInputs => properties::in_same_order(old),
        };
        let mut new = MemweirExec::new(Arc::clone(&self.operation), inputs, placement, properties);
        if let (Order::Any, true, Some(order)) = (self.order, required.order, old.output_ordering())
        {
            let (sort, sorted) =
                (Sort::by(order), properties::for_replacement(old, placement, Some(order)));
            new = MemweirExec::new(Arc::new(sort), vec![Arc::new(new)], placement, sorted);
        }
        let new = new.limited(self.fetch.is_some());
        if !new.can_run() {
            return Ok(None);
        }
        let kept = properties::enforce(old, Arc::new(new), placement, required)?;
        Ok(kept.map(|new| match self.fetch {
            Some(rows) => Arc::new(LocalLimitExec::new(new, rows)),
            None => new,
        }))
    }
}
