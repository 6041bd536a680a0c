//! Puts memweir's nodes in the place of DataFusion's, and keeps what the plan requires of those.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

use super::candidate::{Candidate, Order, must_stay, substitute, under_exchange};
use super::partitions::{can_be_rehashed, partitions, with_hash_keys, with_stable_partitions};
use super::properties::{self, Requirements};
use crate::Node;
use crate::exec::sort::Sort;
use crate::exec::stateless::{Filter, Projection};
use crate::exec::{MemweirExec, Operation, Placement};
use crate::nodes::{Broadcast, PassThrough};

pub(super) struct Replacer {
    pub(super) replaces_nodes: bool,
    /// If true, the plan may rely on an order by columns that it has projected away.
    pub(super) asks_for_order: bool,
}

impl Replacer {
    pub(super) fn rewrite(&self, node: &Node, required: Requirements) -> Result<Node> {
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

    /// `None` if the candidate cannot replace `old`.
    fn replace(
        &self,
        old: &Node,
        candidate: Candidate<'_>,
        required: Requirements,
    ) -> Result<Option<Node>> {
        let placement = match required.stable_partitions && !can_be_rehashed(old) {
            false => Placement::Combined,
            true if candidate.is_partition_wise => Placement::PartitionWise,
            true => Placement::First,
        };
        // Try the original inputs first, so that no part of the plan is rewritten twice.
        let unchanged = candidate.inputs.iter().copied().cloned().collect();
        if candidate.assemble(old, unchanged, placement, required)?.is_none() {
            return Ok(None);
        }
        let inputs = candidate.inputs.iter().map(|input| match candidate.order {
            Order::OfInputs => self.rewrite(input, Requirements::ORDER),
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
        let operation: Arc<dyn Operation> =
            match (node.downcast_ref::<FilterExec>(), node.downcast_ref::<ProjectionExec>()) {
                (Some(filter), _) if filter.fetch().is_none() => Arc::new(Filter::from(filter)),
                (_, Some(projection)) => Arc::new(Projection::from(projection)),
                _ if placement == Placement::Combined => {
                    return self.rewrite(node, Requirements::NONE);
                }
                _ => return self.rewrite(node, Requirements::PARTITIONS),
            };
        let below = self.input(node.children()[0], placement)?;
        if below.is::<MemweirExec>() {
            let fused = MemweirExec::new(
                operation,
                vec![Arc::clone(&below)],
                placement,
                properties::for_replacement(node, placement, None),
            );
            if fused.can_run() {
                return Ok(Arc::new(fused));
            }
        }
        replace_children_if_necessary(Arc::clone(node), vec![below])
    }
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
