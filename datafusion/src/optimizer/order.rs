//! Records whether a plan asks for any order, before DataFusion's rules can hide that.
//!
//! Those rules may move a sort below a join, or remove it where a scan is sorted, and then project
//! its columns away. The plan then relies on an order that none of its nodes shows. An order that a
//! plan has only by chance is not worth a sort, so the last rule must tell the two cases apart.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, config_err};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use memweir::Lock;

use crate::execution::QueryExec;
use crate::{Node, union};

/// Whether the plan asks for an order, or `None` before [`FirstRule`] has run. The planner puts a new
/// one in the options of each plan, which all rules receive.
#[derive(Clone, Debug, Default)]
pub(super) struct OrderRequest(Arc<Lock<Option<bool>>>);

impl OrderRequest {
    /// True unless the plan is known to ask for no order, since keeping one is always correct.
    pub(super) fn is_in(options: &ConfigOptions) -> bool {
        options.extensions.get::<Self>().and_then(|request| *request.0.lock()).unwrap_or(true)
    }

    /// A table provider may optimize other plans with the same options, so `true` is never undone.
    fn record(&self, asks_for_order: bool) {
        *self.0.lock().get_or_insert(false) |= asks_for_order;
    }
}

impl ConfigExtension for OrderRequest {
    const PREFIX: &'static str = "memweir_order_request";
}

impl ExtensionOptions for OrderRequest {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        config_err!("{} has no option {key}", Self::PREFIX)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}

fn asks_for_order(node: &Node) -> bool {
    // These stay in the plan, so the last rule still sees the order that they require.
    let keeps_requirement = node.is::<AggregateExec>()
        || node.is::<WindowAggExec>()
        || node.is::<BoundedWindowAggExec>()
        || node.is::<SortMergeJoinExec>();
    // A `QueryExec` comes from a table provider, and its sorts may be hidden already.
    node.is::<SortExec>()
        || node.is::<QueryExec>()
        || !keeps_requirement && node.required_input_ordering().iter().any(Option::is_some)
}

/// Records the [`OrderRequest`], hides nested plans that are already optimized from later rules, and
/// replaces wide unions.
#[derive(Debug)]
pub(super) struct FirstRule;

impl FirstRule {
    pub(super) const NAME: &str = "memweir_note_sorts";
}

impl PhysicalOptimizerRule for FirstRule {
    fn optimize(&self, plan: Node, options: &ConfigOptions) -> Result<Node> {
        if let Some(request) = options.extensions.get::<OrderRequest>() {
            request.record(plan.exists(|node| Ok(asks_for_order(node)))?);
        }
        let hidden = plan.transform_down(|node| match node.downcast_ref::<QueryExec>() {
            Some(query) => Ok(Transformed::yes(Arc::new(query.opaque()) as Node)),
            None => Ok(Transformed::no(node)),
        });
        union::replace_wide(hidden?.data, options.execution.target_partitions)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}
