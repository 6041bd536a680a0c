//! The physical optimizer rule: it replaces nodes, gives each a tracker, and puts the query on top.

mod promises;
mod replace;
mod sorts;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use promises::Demand;
use replace::Replacer;
pub(crate) use sorts::{FIRST_RULE_NAME, NoteSorts};

use crate::SessionMemory;
use crate::exec::MemweirExec;
use crate::root::QueryExec;
use crate::tracked::{NodeName, TrackedExec};

type Node = Arc<dyn ExecutionPlan>;

pub(crate) const RULE_NAME: &str = "memweir";

#[derive(Debug)]
pub(crate) struct MemweirRule(pub(crate) Arc<SessionMemory>);

impl PhysicalOptimizerRule for MemweirRule {
    fn optimize(&self, plan: Node, _: &ConfigOptions) -> Result<Node> {
        let asks_for_order = sorts::asks_for_order();
        let mut plan = unwrap_all(plan)?;
        if self.0.may_spill() {
            let demand = Demand { order: asks_for_order, partitioning: true };
            plan = Replacer::new(&self.0, asks_for_order).rewrite(&plan, demand)?;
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
        let query = node.downcast_ref::<QueryExec>().map(|query| &query.input);
        Ok(match TrackedExec::of(&node).map(|tracked| &tracked.node).or(query) {
            Some(inner) => Transformed::yes(Arc::clone(inner)),
            None => Transformed::no(node),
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
    Ok(Arc::new(TrackedExec { node, name }))
}
