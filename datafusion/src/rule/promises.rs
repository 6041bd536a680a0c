//! What a node promises about its order and its partitions, and who relies on that.
//!
//! memweir's nodes promise no order, and when pooled no partitioning. Where the plan relies on one, a
//! sort or a repartition on top of the new node makes it true again.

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
use crate::exec::Mode;

/// A batch that is dealt among more partitions than this leaves too few rows in each part.
const MOST_UNJOINED_PARTITIONS: usize = 8;

/// Which of a node's promises the nodes above it, or the host, may rely on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub(super) order: bool,
    pub(super) partitioning: bool,
    /// The host can see which partition each row is in.
    pub(super) membership: bool,
}

impl Demand {
    pub(super) const NONE: Self = Self { order: false, partitioning: false, membership: false };
    pub(super) const ORDER: Self = Self { order: true, ..Self::NONE };
    pub(super) const PARTITIONS: Self = Self { order: false, partitioning: true, membership: true };

    /// The demands on the children of `node`, when this is the one on it. A node that is not known
    /// to start afresh may have made its own promises out of theirs.
    pub(super) fn on_children(self, node: &Node) -> Vec<Self> {
        let is_exchange = node.is::<RepartitionExec>() || node.is::<CoalescePartitionsExec>();
        let (orderings, distributions) =
            (node.required_input_ordering(), node.input_distribution_requirements());
        let needs = orderings.iter().zip(distributions.per_child_distributions());
        let aggregation = node.downcast_ref::<AggregateExec>();
        // Such a function declares no need, and trusts an order that it found when it was planned.
        let has_ordered_function = aggregation.is_some_and(|aggregation| {
            aggregation.aggr_expr().iter().any(|function| !function.order_bys().is_empty())
        });
        let demand = |((child, maintains_order), (ordering, distribution)): (
            (&Node, bool),
            (&Option<_>, &Distribution),
        )| {
            let has_one_partition = partitions(child) == 1;
            let mixes_rows = node.is::<SortExec>()
                || !maintains_order && (aggregation.is_some() || is_exchange && !has_one_partition);
            Self {
                order: ordering.is_some() || has_ordered_function || !mixes_rows && self.order,
                partitioning: !is_exchange && self.partitioning
                    || node.is::<InterleaveExec>()
                    || !matches!(distribution, Distribution::UnspecifiedDistribution),
                membership: self.membership && !routes_by_value(node),
            }
        };
        node.children()
            .into_iter()
            .zip(node.maintains_input_order())
            .zip(needs)
            .map(demand)
            .collect()
    }
}

/// Which partitions one of memweir's nodes gives its rows in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Any.
    Pooled,
    /// Those that the old node did.
    PartitionWise,
    /// The first. It is for rows that the old node gave in whichever partition ended last.
    First,
}

impl Layout {
    pub(super) fn mode(self) -> Mode {
        if self == Self::PartitionWise { Mode::PartitionWise } else { Mode::Pooled }
    }
}

/// The properties of one of memweir's nodes that gives the rows of `old`, in `order` or in none.
pub(super) fn properties(
    old: &Node,
    layout: Layout,
    order: Option<&LexOrdering>,
) -> Arc<PlanProperties> {
    let mut facts = old.equivalence_properties().clone();
    facts.clear_orderings();
    if partitions(old) > 1 && layout != Layout::PartitionWise {
        facts.clear_per_partition_constants();
    }
    facts.add_orderings(order.cloned());
    let partitioning = match (layout, order) {
        (Layout::PartitionWise, _) => old.output_partitioning().clone(),
        (Layout::Pooled, None) => Partitioning::UnknownPartitioning(partitions(old)),
        _ => Partitioning::UnknownPartitioning(1),
    };
    driven(PlanProperties::new(facts, partitioning, old.pipeline_behavior(), old.boundedness()))
}

/// The properties of one of memweir's nodes that gives the one partition of `old` in the same order.
pub(super) fn same_properties(old: &Node) -> Arc<PlanProperties> {
    driven(PlanProperties::clone(old.properties()))
}

/// Its drivers run ahead of its consumer, and yield by themselves.
fn driven(properties: PlanProperties) -> Arc<PlanProperties> {
    let properties = properties.with_evaluation_type(EvaluationType::Eager);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// `new`, partitioned as `old` was, or `None` if it cannot keep what is demanded.
pub(super) fn keep(old: &Node, new: Node, layout: Layout, demand: Demand) -> Result<Option<Node>> {
    let was = old.output_partitioning();
    // With one input partition, as after a sort, it keeps the order.
    let repartition = |new, partitioning| {
        let exchange = RepartitionExec::try_new(new, partitioning)?;
        // It would join batches by their rows, however long those are. At this size it joins none.
        let is_unjoined = demand.membership && partitions(old) <= MOST_UNJOINED_PARTITIONS;
        if is_unjoined { exchange.with_batch_size(1) } else { Ok(exchange) }.map(Arc::new)
    };
    let new: Node = match was {
        _ if partitions(old) == 1 || layout == Layout::PartitionWise => new,
        _ if (demand.partitioning || demand.membership) && has_hash_keys(old) => {
            repartition(new, was.clone())?
        }
        Partitioning::Range(_) if demand.partitioning => return Ok(None),
        _ if layout == Layout::First => padded(new, old),
        _ if partitions(&new) == partitions(old) => new,
        _ => repartition(new, Partitioning::RoundRobinBatch(partitions(old)))?,
    };
    Ok((!demand.order || keeps_order(old, &new)?).then_some(new))
}

fn keeps_order(old: &Node, new: &Node) -> Result<bool> {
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
