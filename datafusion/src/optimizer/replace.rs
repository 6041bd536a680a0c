//! Chooses the nodes that memweir's operators run.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::aggregates::order::GroupClusteringMode;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, StatisticsArgs, StatisticsContext,
};

use super::partitions::{
    can_be_rehashed, needs_all_partitions, partitions, with_hash_keys, with_stable_partitions,
};
use super::properties::{self, Requirements};
use crate::Node;
use crate::exec::{
    Aggregation, Filter, HashJoin, MemweirExec, Operation, Placement, Projection, Sort,
};
use crate::nodes::{Broadcast, PassThrough};
use crate::session::PlanningLimits;

/// DataFusion's operators get half of a query's memory, and take about twice the size of their rows.
const FITTING_SHARE: usize = 4;

/// A guess at a value whose size varies, with its view or offset.
const VARIABLE_VALUE_BYTES: usize = 48;

/// Whether the nodes under `node` must stay as they are.
pub(super) fn must_stay(node: &Node) -> bool {
    // Each round of a recursion executes its plan anew, and would add to the query's operators.
    node.is::<RecursiveQueryExec>() || node.downcast_ref().is_some_and(HashJoin::is_prepared)
}

/// An operation of memweir's that could replace a part of the plan.
struct Candidate<'a> {
    operation: Arc<dyn Operation>,
    inputs: Vec<&'a Node>,
    order: Order<'a>,
    fetch: Option<usize>,
    /// Each output partition depends only on the same partition of each input, or on all of an
    /// input that has only one.
    is_partition_wise: bool,
}

/// The order that a candidate gives its rows in.
#[derive(Clone, Copy)]
enum Order<'a> {
    Any,
    By(&'a LexOrdering),
    /// The order that the old node derives from its inputs, even if its output lacks the sort
    /// columns.
    OfInputs,
}

/// The node that reads a node's rows, ignoring exchanges, filters and projections.
#[derive(Clone, Copy, PartialEq)]
enum Parent {
    /// A join of memweir's.
    Join,
    Other,
}

pub(super) struct Replacer {
    replaces_nodes: bool,
    /// A node stays DataFusion's if its rows are estimated to fit in this. With `None`, nothing
    /// fits.
    fitting_bytes: Option<usize>,
    /// If true, the plan may rely on an order by columns that it has projected away.
    asks_for_order: bool,
    statistics: StatisticsContext,
}

impl Replacer {
    pub(super) fn new(limits: PlanningLimits, asks_for_order: bool) -> Self {
        let fitting_bytes = (!limits.forces_spill).then_some(limits.ceiling_bytes / FITTING_SHARE);
        Self {
            replaces_nodes: limits.replaces_nodes,
            fitting_bytes,
            asks_for_order,
            statistics: StatisticsContext::new(),
        }
    }

    pub(super) fn rewrite(&self, node: &Node, required: Requirements) -> Result<Node> {
        self.rewrite_for(node, required, Parent::Other)
    }

    fn rewrite_for(&self, node: &Node, required: Requirements, parent: Parent) -> Result<Node> {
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
        if let Some(candidate) = self.candidate(node, required, parent) {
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

    fn candidate<'a>(
        &self,
        node: &'a Node,
        required: Requirements,
        parent: Parent,
    ) -> Option<Candidate<'a>> {
        // memweir's operators give nothing before the end of their input.
        if node.boundedness().is_unbounded() || !self.replaces_nodes {
            return None;
        }
        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            // Several partitions are merged by visible columns, so only a single one can have a
            // hidden order.
            let is_whole = partitions(node) == 1 && node.maintains_input_order().contains(&true);
            let has_order = node.output_ordering().is_some() || is_whole && self.asks_for_order;
            let needs_order = required.order && has_order;
            // DataFusion's join keeps its probe side's order, which would cost memweir's a sort.
            if needs_order && self.fits(join.left()) {
                return None;
            }
            let keeps_order = needs_order && is_whole;
            return Some(Candidate {
                operation: Arc::new(HashJoin::of(join, keeps_order)?),
                inputs: node.children(),
                order: if keeps_order { Order::OfInputs } else { Order::Any },
                fetch: node.fetch(),
                is_partition_wise: !needs_all_partitions(node),
            });
        }
        if let Some(last) = node.downcast_ref::<AggregateExec>() {
            let first = first_stage(last)?;
            let aggregation = Aggregation::of(first)?;
            let holds_little = match aggregation.counts_distinct() {
                true => self.fits(first.input()),
                // A join's runtime filter can pass only through memweir's aggregation.
                false => {
                    first.group_expr().is_empty() || parent == Parent::Other && self.fits(node)
                }
            };
            let (operation, inputs) = (Arc::new(aggregation), vec![first.input()]);
            return (!holds_little).then_some(Candidate {
                operation,
                inputs,
                order: Order::Any,
                fetch: None,
                is_partition_wise: under_exchange(last.input()).is_none()
                    || std::ptr::eq(first, last),
            });
        }
        let sort = whole_sort(node)?;
        let holds_little = match sort.fetch() {
            Some(rows) if self.rows_fit(node, rows) => true,
            _ => self.fits(sort.input()),
        };
        (!holds_little).then(|| Candidate {
            operation: Arc::new(Sort(sort.expr().clone())),
            inputs: vec![sort.input()],
            order: Order::By(sort.expr()),
            fetch: node.fetch(),
            is_partition_wise: true,
        })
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
        let parent = if old.is::<HashJoinExec>() { Parent::Join } else { Parent::Other };
        let inputs = candidate.inputs.iter().map(|input| match candidate.order {
            Order::OfInputs => self.rewrite_for(input, Requirements::ORDER, parent),
            _ if placement != Placement::PartitionWise => {
                self.input(input, Placement::Combined, parent)
            }
            _ if partitions(input) > 1 => self.input(input, placement, parent),
            _ => {
                let whole = self.rewrite_for(input, Requirements::NONE, parent)?;
                let properties = Arc::clone(whole.properties());
                Ok(Broadcast::new(partitions(old)).over(whole, properties))
            }
        });
        candidate.assemble(old, inputs.collect::<Result<_>>()?, placement, required)
    }

    /// Rewrites an input of a memweir node. No order is required of it, and with `Combined` no
    /// partitioning either.
    fn input(&self, node: &Node, placement: Placement, parent: Parent) -> Result<Node> {
        if let Some(below) = under_exchange(node).filter(|_| placement == Placement::Combined) {
            let below = self.input(below, placement, parent)?;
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
                    return self.rewrite_for(node, Requirements::NONE, parent);
                }
                _ => return self.rewrite_for(node, Requirements::PARTITIONS, parent),
            };
        let below = self.input(node.children()[0], placement, parent)?;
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

    /// Whether DataFusion's own operator can be expected to hold all rows of `node`.
    fn fits(&self, node: &Node) -> bool {
        let statistics = self.statistics.compute_arc(node, &StatisticsArgs::new());
        let rows = statistics.ok().and_then(|statistics| statistics.num_rows.get_value().copied());
        rows.is_some_and(|rows| self.rows_fit(node, rows))
    }

    fn rows_fit(&self, node: &Node, rows: usize) -> bool {
        let value_bytes =
            |data_type: &DataType| data_type.primitive_width().unwrap_or(VARIABLE_VALUE_BYTES);
        let row_bytes: usize =
            node.schema().fields().iter().map(|field| value_bytes(field.data_type())).sum();
        self.fitting_bytes.is_some_and(|bytes| rows.saturating_mul(row_bytes) <= bytes)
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
                (Sort(order.clone()), properties::for_replacement(old, placement, Some(order)));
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

/// The input of `node`, if that only moves rows between partitions.
fn under_exchange(node: &Node) -> Option<&Node> {
    let moves_rows =
        node.downcast_ref::<RepartitionExec>().is_some_and(|node| !node.preserve_order())
            || node.is::<CoalescePartitionsExec>() && node.fetch().is_none();
    moves_rows.then(|| node.children()[0])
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

/// The sort that `node` is, or whose partitions it merges.
fn whole_sort(node: &Node) -> Option<&SortExec> {
    match node.downcast_ref::<SortPreservingMergeExec>() {
        Some(merge) => merge.input().downcast_ref::<SortExec>().filter(|sort| {
            let keeps_enough = |rows| merge.fetch().is_some_and(|wanted| wanted <= rows);
            sort.expr() == merge.expr() && sort.fetch().is_none_or(keeps_enough)
        }),
        // The first rows of each partition are not the first rows of all.
        None => node
            .downcast_ref::<SortExec>()
            .filter(|sort| sort.fetch().is_none() || partitions(node) == 1),
    }
}
