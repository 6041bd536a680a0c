//! Notes whether a query asks for any order, before DataFusion's rules can hide that.
//!
//! Those may move a sort below a join, or drop it where a scan is in order, and then drop the columns
//! that it went by. The plan then relies on an order that none of its nodes shows. And an order
//! that a plan has only by chance is not worth a sort.

use std::cell::Cell;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::Node;
use crate::root::QueryExec;

pub(crate) const FIRST_RULE_NAME: &str = "memweir_note_sorts";

thread_local! {
    /// The rules of one plan run back to back on one thread, and have no other way to share a fact.
    static ASKS_FOR_ORDER: Cell<bool> = const { Cell::new(true) };
}

/// True unless [`NoteSorts`] has just seen a plan that asks for no order.
pub(super) fn asks_for_order() -> bool {
    ASKS_FOR_ORDER.replace(true)
}

/// The first rule. It changes nothing.
#[derive(Debug)]
pub(crate) struct NoteSorts;

impl PhysicalOptimizerRule for NoteSorts {
    fn optimize(&self, plan: Node, _: &ConfigOptions) -> Result<Node> {
        ASKS_FOR_ORDER.set(plan.exists(|node| {
            // A table provider may give a plan whose sorts are hidden already.
            Ok(node.is::<SortExec>()
                || node.is::<QueryExec>()
                || node.required_input_ordering().iter().any(Option::is_some))
        })?);
        Ok(plan)
    }

    fn name(&self) -> &str {
        FIRST_RULE_NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}
