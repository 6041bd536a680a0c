//! Lets executions that overlap evaluate a plan's scalar subqueries.
//!
//! The plan's expressions read them from slots that all of its copies share, and that
//! `ScalarSubqueryExec` can fill only once. So each execution evaluates into slots of its own, and
//! the first to get a value fills the shared one.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_plan::scalar_subquery::{ScalarSubqueryExec, ScalarSubqueryLink};

use super::pass_through::PassThrough;
use crate::Node;

/// Empties the shared slots of `node`, if it has any, so that it evaluates its subqueries again.
pub(crate) fn clear_results(node: &Node) {
    if let Some(subqueries) = node.downcast_ref::<ScalarSubqueryExec>() {
        subqueries.results().clear();
    }
}

/// A copy of `node` that evaluates into its own slots.
pub(super) fn with_private_results(node: &ScalarSubqueryExec) -> Node {
    let links = node.subqueries().iter().enumerate().map(|(own, link)| ScalarSubqueryLink {
        plan: Arc::clone(&link.plan),
        index: SubqueryIndex::new(own),
    });
    let own = ScalarSubqueryResults::new(node.subqueries().len());
    let publish = Publish {
        own: own.clone(),
        shared: node.results().clone(),
        shared_slots: node.subqueries().iter().map(|link| link.index).collect(),
    };
    let input = publish.over(Arc::clone(node.input()), Arc::clone(node.input().properties()));
    Arc::new(ScalarSubqueryExec::new(input, links.collect(), own))
}

/// Copies the values to the shared slots. `ScalarSubqueryExec` executes it after the subqueries.
#[derive(Clone, Debug)]
struct Publish {
    own: ScalarSubqueryResults,
    shared: ScalarSubqueryResults,
    shared_slots: Vec<SubqueryIndex>,
}

impl PassThrough for Publish {
    const NAME: &str = "MemweirPublishExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        for (own, &slot) in self.shared_slots.iter().enumerate() {
            if let Some(value) = self.own.get(SubqueryIndex::new(own)) {
                // `set` fails only if another execution filled the slot first.
                let _ = self.shared.set(slot, value);
            }
        }
        input.execute(partition, context)
    }
}
