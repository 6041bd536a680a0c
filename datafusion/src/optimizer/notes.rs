//! Records what the last rule must know of a plan, before DataFusion's planner and rules hide it.
//!
//! Those rules may move a sort below a join, or remove it where a scan is sorted, and then project
//! its columns away. The plan then relies on an order that none of its nodes shows. An order that a
//! plan has only by chance is not worth a sort, so the last rule must tell the two cases apart.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, config_err};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::SortMergeJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use memweir::Lock;

use super::{PlanNeeds, hide_rewritten};
use crate::execution::QueryExec;
use crate::{Node, union};

/// The planner puts new ones in the options of each plan, which all rules receive.
#[derive(Clone, Debug)]
pub(super) struct PlanNotes {
    /// `None` before [`FirstRule`] has run.
    asks_for_order: Arc<Lock<Option<bool>>>,
    writes_plain_files: bool,
}

impl PlanNotes {
    pub(super) fn of(plan: &LogicalPlan) -> Result<Self> {
        let is_plain = |target| source_as_provider(target).is_ok_and(|it| it.is::<ListingTable>());
        let (mut has_plain, mut has_other) = (false, false);
        plan.apply(|node| {
            match node {
                LogicalPlan::Copy(_) => has_plain = true,
                LogicalPlan::Dml(dml) if is_plain(&dml.target) => has_plain = true,
                LogicalPlan::Dml(_) | LogicalPlan::Extension(_) => has_other = true,
                _ => {}
            }
            Ok(if has_plain { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })?;
        Ok(Self { asks_for_order: Arc::default(), writes_plain_files: has_plain && !has_other })
    }

    /// A plan without notes needs everything. A host that makes a sink may keep it, and commit the
    /// files that it lists, so only a sink that DataFusion itself made can be replaced.
    pub(super) fn needs(options: &ConfigOptions) -> PlanNeeds {
        let Some(notes) = options.extensions.get::<Self>() else { return PlanNeeds::default() };
        let order = notes.asks_for_order.lock().unwrap_or(true);
        PlanNeeds { order, partitions: true, sinks: !notes.writes_plain_files }
    }

    /// A table provider may optimize other plans with the same options, so `true` is never undone.
    fn record_order(&self, asks_for_order: bool) {
        *self.asks_for_order.lock().get_or_insert(false) |= asks_for_order;
    }
}

impl ConfigExtension for PlanNotes {
    const PREFIX: &'static str = "memweir_plan_notes";
}

impl ExtensionOptions for PlanNotes {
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

/// Notes whether the plan asks for an order, hides nested plans that are already optimized from later rules, and
/// replaces wide unions.
#[derive(Debug)]
pub(super) struct FirstRule;

impl FirstRule {
    pub(super) const NAME: &str = "memweir_note_sorts";
}

impl PhysicalOptimizerRule for FirstRule {
    fn optimize(&self, plan: Node, options: &ConfigOptions) -> Result<Node> {
        if let Some(notes) = options.extensions.get::<PlanNotes>() {
            notes.record_order(plan.exists(|node| Ok(asks_for_order(node)))?);
        }
        union::replace_wide(hide_rewritten(plan)?, options.execution.target_partitions)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}
