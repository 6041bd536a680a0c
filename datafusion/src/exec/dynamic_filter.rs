//! Publishes a join's build keys as DataFusion's dynamic filter, so that the scans under its probe
//! side skip row groups and pages.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::min_max::{MaxAccumulator, MinAccumulator};
use datafusion::logical_expr::{Accumulator, Operator};
use datafusion::physical_expr::utils::conjunction;
use datafusion::physical_plan::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, lit};
use memweir::{Lock, untracked};
use memweir_operators::Flow;

use super::Expr;
use crate::Node;
use crate::error::to_arrow;
use crate::query::IsExclusive;

/// The keys of a build side of up to this many rows are listed. By default, DataFusion does not
/// prune by a longer list.
const MOST_LISTED_ROWS: usize = 20;

/// Whether one of the node's own expressions has a dynamic filter.
pub(crate) fn reads_dynamic_filter(node: &Node) -> Result<bool> {
    let mut has_filter = false;
    node.apply_expressions(&mut |expr| {
        has_filter |= expr.exists(|part| Ok(part.is::<DynamicFilterPhysicalExpr>()))?;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(has_filter)
}

pub(super) struct DynamicFilterBuilder {
    filter: Arc<DynamicFilterPhysicalExpr>,
    keys: Vec<Key>,
}

/// One key: how the probe side computes it, and its column in the build side's flow.
pub(super) struct Key {
    pub(super) probe: Expr,
    pub(super) column: usize,
}

/// The values of one build key so far.
#[derive(Default)]
struct KeySummary {
    /// The minimum and the maximum. `None` until a value is not NULL.
    bounds: Option<[ScalarValue; 2]>,
    rows: usize,
    listed: Vec<ScalarValue>,
}

impl KeySummary {
    fn of(values: &ArrayRef) -> Result<Self> {
        let mut least = MinAccumulator::try_new(values.data_type())?;
        let mut greatest = MaxAccumulator::try_new(values.data_type())?;
        least.update_batch(std::slice::from_ref(values))?;
        greatest.update_batch(std::slice::from_ref(values))?;
        let bounds = Some([least.evaluate()?, greatest.evaluate()?]);
        let listed_rows = if values.len() <= MOST_LISTED_ROWS { values.len() } else { 0 };
        let listed = (0..listed_rows).map(|row| ScalarValue::try_from_array(values, row));
        Ok(Self {
            bounds: bounds.filter(|[least, _]| !least.is_null()),
            rows: values.len(),
            listed: listed.collect::<Result<_>>()?,
        })
    }

    fn merge(&mut self, other: Self) {
        self.rows += other.rows;
        if self.rows <= MOST_LISTED_ROWS {
            self.listed.extend(other.listed.into_iter().filter(|value| !value.is_null()));
        }
        self.bounds = match (self.bounds.take(), other.bounds) {
            (Some([least, greatest]), Some([other_least, other_greatest])) => Some([
                if other_least < least { other_least } else { least },
                if other_greatest > greatest { other_greatest } else { greatest },
            ]),
            (one, other) => one.or(other),
        };
    }

    /// True for every value of `probe` that the build side has.
    fn condition(&self, probe: &Expr) -> Expr {
        let Some([least, greatest]) = self.bounds.clone() else { return lit(false) };
        let compare = |operator, bound| {
            Arc::new(BinaryExpr::new(Arc::clone(probe), operator, lit(bound))) as Expr
        };
        let mut parts = vec![compare(Operator::GtEq, least), compare(Operator::LtEq, greatest)];
        if self.rows <= MOST_LISTED_ROWS {
            let listed = self.listed.iter().map(|value| compare(Operator::Eq, value.clone()));
            let either = |one, other| Arc::new(BinaryExpr::new(one, Operator::Or, other)) as Expr;
            parts.extend(listed.reduce(either));
        }
        conjunction(parts)
    }
}

impl DynamicFilterBuilder {
    pub(super) fn new(filter: Arc<DynamicFilterPhysicalExpr>, keys: Vec<Key>) -> Self {
        Self { filter, keys }
    }

    /// Publishes the filter after the last batch of `build`.
    pub(super) fn watch(self, build: Flow, is_exclusive: IsExclusive) -> Flow {
        let summaries: Lock<Vec<_>> =
            Lock::new(self.keys.iter().map(|_| KeySummary::default()).collect());
        build.inspect("key bounds", move |batch| {
            let outcome = match batch {
                Some(batch) => self.observe(batch, &summaries),
                None => match *is_exclusive.lock() {
                    // The filter belongs to the plan, which outlives the query.
                    true => untracked(|| self.publish(&summaries.lock())),
                    false => Ok(()),
                },
            };
            outcome.map_err(to_arrow)
        })
    }

    fn observe(&self, batch: &RecordBatch, summaries: &Lock<Vec<KeySummary>>) -> Result<()> {
        for (at, key) in self.keys.iter().enumerate() {
            let more = KeySummary::of(batch.column(key.column))?;
            summaries.lock()[at].merge(more);
        }
        Ok(())
    }

    fn publish(&self, summaries: &[KeySummary]) -> Result<()> {
        let conditions =
            self.keys.iter().zip(summaries).map(|(key, summary)| summary.condition(&key.probe));
        self.filter.update(conjunction(conditions))?;
        self.filter.mark_complete();
        Ok(())
    }
}
