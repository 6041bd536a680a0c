//! memweir's two physical optimizer rules, and the planner that feeds them.
//!
//! The first rule runs before DataFusion's, and records whether the plan asks for an order. The
//! last one replaces nodes by memweir's, wraps the others in trackers, and puts a `QueryExec` on
//! top.

mod candidate;
mod needs;
mod notes;
mod partitions;
mod planner;
mod properties;
mod replace;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
pub use needs::PlanNeeds;
use notes::{FirstRule, PlanNotes};
use planner::ObservingPlanner;
use properties::Requirements;
use replace::Replacer;

use crate::Node;
use crate::exec::{self, MemweirExec};
use crate::execution::QueryExec;
use crate::nodes::TrackedExec;
use crate::query::{NodeId, Sizing};
use crate::session::Session;
use crate::{batches, scan, sink};

/// Puts the two rules around those of `state`, in place of any earlier pair, and wraps `planner`.
pub(crate) fn add_to(
    mut state: SessionStateBuilder,
    planner: Arc<dyn QueryPlanner + Send + Sync>,
    session: Arc<Session>,
) -> SessionStateBuilder {
    let rules = &mut state.physical_optimizers().get_or_insert_default().rules;
    rules.retain(|rule| ![FirstRule::NAME, LastRule::NAME].contains(&rule.name()));
    rules.iter_mut().for_each(batches::restrain_pushdown);
    rules.insert(0, Arc::new(FirstRule));
    rules.push(Arc::new(LastRule(Arc::clone(&session))));
    state.with_query_planner(Arc::new(ObservingPlanner { session, planner }))
}

#[derive(Debug)]
struct LastRule(Arc<Session>);

impl LastRule {
    const NAME: &str = "memweir";
}

impl PhysicalOptimizerRule for LastRule {
    fn optimize(&self, plan: Node, options: &ConfigOptions) -> Result<Node> {
        rewrite(&plan, options, PlanNotes::needs(options), &self.0)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// `plan`, which DataFusion's rules are done with, as a plan of the session's queries.
pub(crate) fn rewrite(
    plan: &Node,
    options: &ConfigOptions,
    needs: PlanNeeds,
    session: &Arc<Session>,
) -> Result<Node> {
    let required = match needs.partitions {
        true => Requirements { order: needs.order, ..Requirements::PARTITIONS },
        false => Requirements::NONE,
    };
    let limits = session.limits();
    let bounded = |replaces_nodes| {
        let replacer = Replacer {
            replaces_nodes,
            asks_for_order: needs.order,
            target_partitions: options.execution.target_partitions,
            ceiling_bytes: limits.ceiling_bytes,
        };
        let plan = replacer.rewrite(plan, required)?;
        let mut plan = scan::bound(unwrap_all(plan)?, options, limits.ceiling_bytes)?;
        if !needs.sinks {
            plan = sink::bound(plan, replaces_nodes)?;
        }
        batches::bound(plan, limits.ceiling_bytes)
    };
    let mut plan = bounded(limits.replaces_nodes)?;
    // A pool that was sized for DataFusion's operators may be too small for memweir's buffers.
    if limits.has_pool_limit {
        let sizing = Sizing::choose(&plan, options, limits.ceiling_bytes, exec::minimum_bytes)?;
        if sizing.minimum_bytes() > limits.ceiling_bytes {
            plan = bounded(false)?;
        }
    }
    // Line 1 of `EXPLAIN` is the `QueryExec`.
    Ok(Arc::new(QueryExec::new(track(&plan, &mut 1)?, Arc::clone(session))))
}

/// Hides the plans in `plan` that have been rewritten already, so that nothing moves their nodes.
pub(crate) fn hide_rewritten(plan: Node) -> Result<Node> {
    let hidden = plan.transform_down(|node| match node.downcast_ref::<QueryExec>() {
        Some(query) => Ok(Transformed::yes(Arc::new(query.opaque()) as Node)),
        None => Ok(Transformed::no(node)),
    });
    Ok(hidden?.data)
}

/// Removes the `QueryExec`s and trackers of nested plans, which a table provider has optimized
/// already.
fn unwrap_all(plan: Node) -> Result<Node> {
    let unwrapped = plan.transform_up(|node| {
        Ok(match (node.downcast_ref::<QueryExec>(), TrackedExec::of(&node)) {
            (Some(query), _) => Transformed::yes(unwrap_all(Arc::clone(&query.input))?),
            (_, Some(tracked)) => Transformed::yes(Arc::clone(&tracked.node)),
            _ => Transformed::no(node),
        })
    });
    Ok(unwrapped?.data)
}

/// Labels each node by its line in `EXPLAIN`, and wraps DataFusion's nodes in trackers.
fn track(node: &Node, last_line: &mut usize) -> Result<Node> {
    *last_line += 1;
    let id = NodeId::new(format!("{} #{last_line}", node.name()));
    let children = node.children().into_iter().map(|child| track(child, last_line));
    let children = children.collect::<Result<_>>()?;
    if let Some(ours) = node.downcast_ref::<MemweirExec>() {
        return Ok(Arc::new(ours.rebuilt(children, id)));
    }
    let node = match candidate::must_stay(node) {
        true => Arc::clone(node),
        false => replace_children_if_necessary(Arc::clone(node), children)?,
    };
    Ok(Arc::new(TrackedExec::new(node, id)))
}
