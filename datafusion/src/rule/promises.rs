//! What a node promises about its order and its partitions, and who relies on that.
//!
//! memweir's nodes promise neither. Where the plan relies on one, a sort or a repartition on top of
//! the new node makes it true again.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::{AcrossPartitions, LexOrdering};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{EvaluationType, SchedulingType};
use datafusion::physical_plan::expressions::UnKnownColumn;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::InterleaveExec;
use datafusion::physical_plan::{
    Distribution, ExecutionPlanProperties, Partitioning, PlanProperties,
};

use super::Node;

/// Which of a node's promises the nodes above it, or the host, may rely on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub(super) order: bool,
    pub(super) partitioning: bool,
}

impl Demand {
    pub(super) const NONE: Self = Self { order: false, partitioning: false };
    pub(super) const ORDER: Self = Self { order: true, partitioning: false };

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
            let has_one_partition = child.output_partitioning().partition_count() == 1;
            let mixes_rows = node.is::<SortExec>()
                || !maintains_order && (aggregation.is_some() || is_exchange && !has_one_partition);
            Self {
                order: ordering.is_some() || has_ordered_function || !mixes_rows && self.order,
                partitioning: !is_exchange && self.partitioning
                    || node.is::<InterleaveExec>()
                    || !matches!(distribution, Distribution::UnspecifiedDistribution),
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

/// The properties of one of memweir's nodes that gives the rows of `old`, in `order` or in none.
pub(super) fn properties(old: &Node, order: Option<&LexOrdering>) -> Arc<PlanProperties> {
    let old_partitions = old.output_partitioning().partition_count();
    let mut facts = old.equivalence_properties().clone();
    facts.clear_orderings();
    if old_partitions > 1 {
        facts.clear_per_partition_constants();
    }
    facts.add_orderings(order.cloned());
    let partitioning = Partitioning::UnknownPartitioning(order.map_or(old_partitions, |_| 1));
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
pub(super) fn keep(old: &Node, new: Node, demand: Demand) -> Result<Option<Node>> {
    let (was, is) = (old.output_partitioning(), new.output_partitioning());
    let partitions = was.partition_count();
    let repartition = match was {
        _ if partitions == 1 => None,
        Partitioning::Hash(keys, _) if demand.partitioning => {
            let mut is_known = true;
            for key in keys {
                is_known &= !key.exists(|part| Ok(part.is::<UnKnownColumn>()))?;
            }
            is_known.then(|| was.clone())
        }
        Partitioning::Range(_) if demand.partitioning => return Ok(None),
        _ => None,
    };
    let spread =
        (is.partition_count() != partitions).then_some(Partitioning::RoundRobinBatch(partitions));
    let new = match repartition.or(spread) {
        // With one input partition, as after a sort, it keeps the order.
        Some(partitioning) => Arc::new(RepartitionExec::try_new(new, partitioning)?),
        None => new,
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
