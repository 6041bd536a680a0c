//! The order and partitioning that a plan requires of a node, and how a replacement provides them.
//!
//! memweir's nodes guarantee no order, and no partitioning if they combine partitions. Where the
//! plan requires either, a sort or a repartition on top of the new node restores it.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::{AcrossPartitions, LexOrdering};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{EvaluationType, SchedulingType};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::InterleaveExec;
use datafusion::physical_plan::{
    Distribution, ExecutionPlanProperties, Partitioning, PlanProperties,
};

use super::partitions::{has_hash_keys, padded, partitions, routes_by_value};
use crate::Node;
use crate::exec::Placement;
use crate::version::without_joining;

/// Splitting a batch among more partitions than this gives parts so small that they need
/// coalescing.
const MOST_UNCOALESCED_PARTITIONS: usize = 8;

/// Which properties of a node the nodes above it, or the host, may rely on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requirements {
    pub(super) order: bool,
    pub(super) partitioning: bool,
    /// The host can see which partition each row is in, so that must not vary between executions.
    pub(super) stable_partitions: bool,
    /// A window above has drivers for each partition, so a sort or a window here should have too.
    pub(super) partition_wise: bool,
}

impl Requirements {
    pub(super) const NONE: Self =
        Self { order: false, partitioning: false, stable_partitions: false, partition_wise: false };
    pub(super) const PARTITIONS: Self =
        Self { partitioning: true, stable_partitions: true, ..Self::NONE };

    /// The requirements on the children of `node`, given these on `node` itself. They pass down
    /// unless the node is known to discard the property.
    pub(super) fn on_children(self, node: &Node) -> Vec<Self> {
        let is_exchange = node.is::<RepartitionExec>() || node.is::<CoalescePartitionsExec>();
        let (orderings, distributions) =
            (node.required_input_ordering(), node.input_distribution_requirements());
        let needs = orderings.iter().zip(distributions.per_child_distributions());
        let aggregation = node.downcast_ref::<AggregateExec>();
        // An aggregate with `ORDER BY` declares no requirement, and trusts the order that it was
        // planned with.
        let has_ordered_function = aggregation.is_some_and(|aggregation| {
            aggregation.aggr_expr().iter().any(|function| !function.order_bys().is_empty())
        });
        let of_child = |((child, maintains_order), (ordering, distribution)): (
            (&Node, bool),
            (&Option<_>, &Distribution),
        )| {
            let has_one_partition = partitions(child) == 1;
            let mixes_rows = node.is::<SortExec>()
                || !maintains_order && (aggregation.is_some() || is_exchange && !has_one_partition);
            let is_by_key = node.is::<InterleaveExec>()
                || !matches!(
                    distribution,
                    Distribution::UnspecifiedDistribution | Distribution::SinglePartition
                );
            // The host may have partitioned an input by keys that it does not declare, or by a hash of
            // its own, which the partitions of another input match. No repartition could restore that.
            let must_stay = is_by_key && (node.children().len() > 1 || !has_hash_keys(child));
            Self {
                order: ordering.is_some() || has_ordered_function || !mixes_rows && self.order,
                partitioning: !is_exchange && self.partitioning
                    || node.is::<InterleaveExec>()
                    || !matches!(distribution, Distribution::UnspecifiedDistribution),
                stable_partitions: must_stay || self.stable_partitions && !routes_by_value(node),
                partition_wise: false,
            }
        };
        node.children()
            .into_iter()
            .zip(node.maintains_input_order())
            .zip(needs)
            .map(of_child)
            .collect()
    }
}

/// The properties of a memweir node that replaces `old`, with its rows in `order` or in none.
pub(super) fn for_replacement(
    old: &Node,
    placement: Placement,
    order: Option<&LexOrdering>,
) -> Arc<PlanProperties> {
    let mut equivalences = old.equivalence_properties().clone();
    equivalences.clear_orderings();
    if partitions(old) > 1 && placement != Placement::PartitionWise {
        equivalences.clear_per_partition_constants();
    }
    equivalences.add_orderings(order.cloned());
    let partitioning = match (placement, order) {
        // An `InterleaveExec` wants the same hashing of all its inputs, even in one partition.
        _ if placement == Placement::PartitionWise || partitions(old) == 1 => {
            old.output_partitioning().clone()
        }
        (Placement::Combined, None) => Partitioning::UnknownPartitioning(partitions(old)),
        _ => Partitioning::UnknownPartitioning(1),
    };
    run_by_drivers(PlanProperties::new(
        equivalences,
        partitioning,
        old.pipeline_behavior(),
        old.boundedness(),
    ))
}

/// The properties of a memweir node that replaces each partition of `old` in the same order.
pub(super) fn in_same_order(old: &Node) -> Arc<PlanProperties> {
    run_by_drivers(PlanProperties::clone(old.properties()))
}

/// Drivers run ahead of the consumer, and yield by themselves.
fn run_by_drivers(properties: PlanProperties) -> Arc<PlanProperties> {
    let properties = properties.with_evaluation_type(EvaluationType::Eager);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// `new` with the partitioning of `old`, or `None` if it cannot meet `required`.
pub(super) fn enforce(
    old: &Node,
    new: Node,
    placement: Placement,
    required: Requirements,
) -> Result<Option<Node>> {
    let was = old.output_partitioning();
    // A repartition keeps the order if it has one input partition, as after a sort.
    let repartition = |new, partitioning| {
        let splits_batches = !matches!(partitioning, Partitioning::RoundRobinBatch(_));
        let exchange = RepartitionExec::try_new(new, partitioning)?;
        // Its input's batches are large enough already.
        let is_uncoalesced = !splits_batches
            || required.stable_partitions && partitions(old) <= MOST_UNCOALESCED_PARTITIONS;
        if is_uncoalesced { without_joining(exchange) } else { Ok(exchange) }.map(Arc::new)
    };
    let new: Node = match was {
        _ if partitions(old) == 1 || placement == Placement::PartitionWise => new,
        _ if (required.partitioning || required.stable_partitions) && has_hash_keys(old) => {
            repartition(new, was.clone())?
        }
        Partitioning::Range(_) if required.partitioning => return Ok(None),
        _ if placement == Placement::First => padded(new, old),
        _ if partitions(&new) == partitions(old) => new,
        _ => repartition(new, Partitioning::RoundRobinBatch(partitions(old)))?,
    };
    Ok((!required.order || keeps_order(old, &new)?).then_some(new))
}

/// Whether `new` has every order that `old` has.
pub(super) fn keeps_order(old: &Node, new: &Node) -> Result<bool> {
    let (was, is) = (old.equivalence_properties(), new.equivalence_properties());
    for ordering in was.oeq_class().iter() {
        if !is.ordering_satisfy(ordering.clone())? {
            return Ok(false);
        }
    }
    // A value that is constant in each partition satisfies any order by it.
    let mut constants = was.constants().into_iter();
    Ok(constants.all(|constant| {
        constant.across_partitions != AcrossPartitions::Heterogeneous
            || is.is_expr_constant(&constant.expr).is_some()
    }))
}
