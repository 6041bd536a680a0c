//! The physical optimizer rule: it replaces nodes, gives each a tracker, and puts the query on top.

mod partitions;
mod promises;
mod replace;
mod sorts;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use promises::Demand;
use replace::Replacer;
pub(crate) use sorts::{FIRST_RULE_NAME, NoteSorts};

use crate::Node;
use crate::exec::MemweirExec;
use crate::root::QueryExec;
use crate::session::{Room, Session};
use crate::sizing::Sizing;
use crate::tracked::{NodeName, TrackedExec};

pub(crate) const RULE_NAME: &str = "memweir";

#[derive(Debug)]
pub(crate) struct MemweirRule(pub(crate) Arc<Session>);

impl PhysicalOptimizerRule for MemweirRule {
    fn optimize(&self, plan: Node, options: &ConfigOptions) -> Result<Node> {
        let asks_for_order = sorts::asks_for_order();
        let demand = Demand { order: asks_for_order, partitioning: true, membership: true };
        let rewrite =
            |room| unwrap_all(Replacer::new(room, asks_for_order).rewrite(&plan, demand)?);
        let room = self.0.room();
        let mut plan = rewrite(room)?;
        // A pool that was sized for DataFusion's operators may not hold the buffers of many of memweir's.
        if room.has_pool_limit
            && Sizing::choose(&plan, options, room.ceiling_bytes)?.minimum_bytes()
                > room.ceiling_bytes
        {
            plan = rewrite(Room { replaces_nodes: false, ..room })?;
        }
        // The first line of the plan is the query's.
        Ok(Arc::new(QueryExec::new(track(&plan, &mut 1)?, Arc::clone(&self.0))))
    }

    fn name(&self) -> &str {
        RULE_NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A table provider may give a plan that has been through this rule already.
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

/// Names each node by its line, and puts those that are DataFusion's in trackers.
fn track(node: &Node, last_line: &mut usize) -> Result<Node> {
    *last_line += 1;
    let name = NodeName::new(node.name(), *last_line);
    let children = node.children().into_iter().map(|child| track(child, last_line));
    let children = children.collect::<Result<_>>()?;
    if let Some(ours) = node.downcast_ref::<MemweirExec>() {
        return Ok(Arc::new(ours.rebuilt(children, name)));
    }
    let node = match replace::is_sealed(node) {
        true => Arc::clone(node),
        false => replace_children_if_necessary(Arc::clone(node), children)?,
    };
    Ok(Arc::new(TrackedExec::new(node, name)))
}
