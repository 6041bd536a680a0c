//! Notes whether a query asks for any order, before DataFusion's rules can hide that.
//!
//! Those may move a sort below a join, or drop it where a scan is in order, and then drop the columns
//! that it went by. The plan then relies on an order that none of its nodes shows. And an order
//! that a plan has only by chance is not worth a sort.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use crate::Node;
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

/// The first rule. It also hides the plans that have been through the last one from those between.
#[derive(Debug)]
pub(crate) struct NoteSorts;

impl PhysicalOptimizerRule for NoteSorts {
    fn optimize(&self, plan: Node, _: &ConfigOptions) -> Result<Node> {
        ASKS_FOR_ORDER.set(plan.exists(|node| {
            // These stay in the plan, and go on saying what order they need of their own input.
            let keeps_its_need = node.is::<AggregateExec>()
                || node.is::<WindowAggExec>()
                || node.is::<BoundedWindowAggExec>()
                || node.is::<SortMergeJoinExec>();
            // A table provider may give a plan whose sorts are hidden already.
            Ok(node.is::<SortExec>()
                || node.is::<QueryExec>()
                || !keeps_its_need && node.required_input_ordering().iter().any(Option::is_some))
        })?);
        let hidden = plan.transform_down(|node| match node.downcast_ref::<QueryExec>() {
            Some(query) => Ok(Transformed::yes(Arc::new(query.opaque()) as Node)),
            None => Ok(Transformed::no(node)),
        });
        Ok(hidden?.data)
    }

    fn name(&self) -> &str {
        FIRST_RULE_NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}
