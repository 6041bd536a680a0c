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
    can_be_rehashed, needs_all_partitions, partitions, repeatable, with_hash_keys,
};
use super::promises::{self, Demand, Layout};
use crate::Node;
use crate::exec::{Aggregation, Filter, HashJoin, MemweirExec, Operation, Projection, Sort};
use crate::glue::{Broadcast, Glue};
use crate::session::Room;

/// DataFusion's operators get half of a query's memory, and take about twice the size of their rows.
const FITTING_SHARE: usize = 4;

/// A guess at a value whose size varies, with its view or offset.
const VARIABLE_VALUE_BYTES: usize = 48;

/// Whether the nodes under `node` must stay as they are.
pub(super) fn is_sealed(node: &Node) -> bool {
    // Each round of a recursion executes its plan anew, and would add to the query's operators.
    node.is::<RecursiveQueryExec>() || node.downcast_ref().is_some_and(HashJoin::is_prepared)
}

/// One of memweir's operations that gives the rows of a part of the plan.
struct Candidate<'a> {
    operation: Arc<dyn Operation>,
    inputs: Vec<&'a Node>,
    order: Order<'a>,
    fetch: Option<usize>,
    /// Each partition's rows follow from the same partition of each input, or all of one that has only one.
    is_partition_wise: bool,
}

/// The order that a candidate gives its rows in.
#[derive(Clone, Copy)]
enum Order<'a> {
    Any,
    By(&'a LexOrdering),
    /// The one that the old node makes of its inputs' orders, whether its columns show that or not.
    OfInputs,
}

/// What reads a node's rows, past any exchange, filter or projection.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    /// One of memweir's.
    Join,
    Other,
}

pub(super) struct Replacer {
    replaces_nodes: bool,
    /// How large the rows may be that are left to DataFusion. `None` leaves it none.
    fitting_bytes: Option<usize>,
    /// If so, the plan may rely on an order by columns that it has dropped.
    asks_for_order: bool,
    statistics: StatisticsContext,
}

impl Replacer {
    pub(super) fn new(room: Room, asks_for_order: bool) -> Self {
        let fitting_bytes = (!room.forces_spill).then_some(room.ceiling_bytes / FITTING_SHARE);
        Self {
            replaces_nodes: room.replaces_nodes,
            fitting_bytes,
            asks_for_order,
            statistics: StatisticsContext::new(),
        }
    }

    pub(super) fn rewrite(&self, node: &Node, demand: Demand) -> Result<Node> {
        self.rewrite_for(node, demand, Reader::Other)
    }

    fn rewrite_for(&self, node: &Node, demand: Demand, reader: Reader) -> Result<Node> {
        if is_sealed(node) {
            return Ok(Arc::clone(node));
        }
        // Which rows a limit keeps depends on their order.
        let cuts_rows = node.fetch().is_some() || node.is::<GlobalLimitExec>();
        let demand = Demand {
            order: demand.order || cuts_rows && self.asks_for_order,
            membership: demand.membership && partitions(node) > 1,
            ..demand
        };
        if let Some(candidate) = self.candidate(node, demand, reader) {
            if demand.membership
                && let Some(projection) = with_hash_keys(node)?
            {
                return self.rewrite(&projection, demand);
            }
            if let Some(replacement) = self.replace(node, candidate, demand)? {
                return Ok(replacement);
            }
        }
        let children = node.children().into_iter().zip(demand.on_children(node));
        let children = children.map(|(child, demand)| self.rewrite(child, demand));
        let kept =
            replace_children_if_necessary(Arc::clone(node), children.collect::<Result<_>>()?)?;
        if demand.membership { repeatable(kept) } else { Ok(kept) }
    }

    fn candidate<'a>(
        &self,
        node: &'a Node,
        demand: Demand,
        reader: Reader,
    ) -> Option<Candidate<'a>> {
        // memweir's operators give nothing before the end of their input.
        if node.boundedness().is_unbounded() || !self.replaces_nodes {
            return None;
        }
        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            // The partitions of several are merged by columns that can be seen.
            let is_whole = partitions(node) == 1 && node.maintains_input_order().contains(&true);
            let has_order = node.output_ordering().is_some() || is_whole && self.asks_for_order;
            let needs_order = demand.order && has_order;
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
                // Only through memweir's aggregation can a join's keys reach its input.
                false => {
                    first.group_expr().is_empty() || reader == Reader::Other && self.fits(node)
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

    /// `None` if it turns out that the candidate cannot stand in for `old`.
    fn replace(
        &self,
        old: &Node,
        candidate: Candidate<'_>,
        demand: Demand,
    ) -> Result<Option<Node>> {
        let layout = match demand.membership && !can_be_rehashed(old) {
            false => Layout::Pooled,
            true if candidate.is_partition_wise => Layout::PartitionWise,
            true => Layout::First,
        };
        // Tried on the inputs as they are, so that no part of the plan is rewritten twice.
        let unchanged = candidate.inputs.iter().copied().cloned().collect();
        if candidate.assemble(old, unchanged, layout, demand)?.is_none() {
            return Ok(None);
        }
        let reader = if old.is::<HashJoinExec>() { Reader::Join } else { Reader::Other };
        let inputs = candidate.inputs.iter().map(|input| match candidate.order {
            Order::OfInputs => self.rewrite_for(input, Demand::ORDER, reader),
            _ if layout != Layout::PartitionWise => self.input(input, Layout::Pooled, reader),
            _ if partitions(input) > 1 => self.input(input, layout, reader),
            _ => {
                let whole = self.rewrite_for(input, Demand::NONE, reader)?;
                let properties = Arc::clone(whole.properties());
                Ok(Broadcast::new(partitions(old)).over(whole, properties))
            }
        });
        candidate.assemble(old, inputs.collect::<Result<_>>()?, layout, demand)
    }

    /// Rewrites an input of one of memweir's nodes, which asks nothing of its order. A pooled one asks
    /// nothing of its partitions either.
    fn input(&self, node: &Node, layout: Layout, reader: Reader) -> Result<Node> {
        if let Some(below) = under_exchange(node).filter(|_| layout == Layout::Pooled) {
            let below = self.input(below, layout, reader)?;
            // It stays if it spreads one of DataFusion's nodes over more threads.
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
                _ if layout == Layout::Pooled => {
                    return self.rewrite_for(node, Demand::NONE, reader);
                }
                _ => return self.rewrite_for(node, Demand::PARTITIONS, reader),
            };
        let below = self.input(node.children()[0], layout, reader)?;
        if below.is::<MemweirExec>() {
            let fused = MemweirExec::new(
                operation,
                vec![Arc::clone(&below)],
                layout.mode(),
                promises::properties(node, layout, None),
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
    /// The new node over `inputs`, under whatever keeps the promises of `old`.
    fn assemble(
        &self,
        old: &Node,
        inputs: Vec<Node>,
        layout: Layout,
        demand: Demand,
    ) -> Result<Option<Node>> {
        let properties = match self.order {
            Order::Any => promises::properties(old, layout, None),
            Order::By(order) => promises::properties(old, layout, Some(order)),
            Order::OfInputs => promises::same_properties(old),
        };
        let mut new =
            MemweirExec::new(Arc::clone(&self.operation), inputs, layout.mode(), properties);
        if let (Order::Any, true, Some(order)) = (self.order, demand.order, old.output_ordering()) {
            let (sort, sorted) =
                (Sort(order.clone()), promises::properties(old, layout, Some(order)));
            new = MemweirExec::new(Arc::new(sort), vec![Arc::new(new)], layout.mode(), sorted);
        }
        let new = new.limited(self.fetch.is_some());
        if !new.can_run() {
            return Ok(None);
        }
        let kept = promises::keep(old, Arc::new(new), layout, demand)?;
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

/// The stage that takes the rows of the aggregation that ends in `last`, if both hold all their groups.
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
