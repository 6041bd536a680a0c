//! A top-K's dynamic filter, which tells the scans below it which rows come too late.

use std::any::Any;
use std::slice;
use std::sync::Arc;

use datafusion::arrow::array::ArrayRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::expressions::{
    BinaryExpr, Column, DynamicFilterPhysicalExpr, is_not_null, is_null, lit,
};
use datafusion::physical_plan::sorts::sort::SortExec;
use memweir::untracked;
use memweir_operators::batches::live_bytes;

use super::Expr;
use super::bounds::may_bound;
use crate::query::IsExclusive;

/// Scans plan their pruning anew for each cutoff, and later keys rarely tell row groups apart.
const MOST_KEYS: usize = 8;

/// The filter's values belong to no query, so it ends before a longer one.
const MOST_VALUE_BYTES: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct CutoffFilter {
    filter: Arc<DynamicFilterPhysicalExpr>,
    /// The leading keys that a scan can compare.
    keys: Vec<PhysicalSortExpr>,
}

impl CutoffFilter {
    /// `None` if `sort` has no dynamic filter, or not even its first key can be compared.
    pub(super) fn of(sort: &SortExec) -> Option<Self> {
        let filter = sort.dynamic_expressions_produced().pop()?;
        // The filter renumbers the columns of a computed key wrongly if another key is a part of it.
        let can_compare = |key: &&PhysicalSortExpr| {
            key.expr.is::<Column>() && may_bound(&filter, &key.expr, sort.input())
        };
        let keys: Vec<_> =
            sort.expr().iter().take(MOST_KEYS).take_while(can_compare).cloned().collect();
        let filter = (filter as Arc<dyn Any + Send + Sync>).downcast().ok()?;
        (!keys.is_empty()).then_some(Self { filter, keys })
    }

    pub(super) fn expression(&self) -> Expr {
        Arc::clone(&self.filter) as Expr
    }

    /// `cutoff` has one value for each key of the order.
    pub(super) fn publish(&self, cutoff: &[ArrayRef], is_exclusive: &IsExclusive) -> Result<()> {
        match *is_exclusive.lock() {
            // The filter belongs to the plan, which outlives the query.
            true => untracked(|| self.filter.update(self.may_precede(cutoff)?)),
            false => Ok(()),
        }
    }

    /// True for each row that may come before `cutoff`.
    fn may_precede(&self, cutoff: &[ArrayRef]) -> Result<Expr> {
        let is_short = |value: &&ArrayRef| live_bytes(slice::from_ref(value)) <= MOST_VALUE_BYTES;
        let values: Vec<_> = cutoff[..self.keys.len()].iter().take_while(is_short).collect();
        // A row that ties on these values may come first by a key that is left out.
        let mut by_later_keys = lit(values.len() < cutoff.len());
        for (key, value) in self.keys.iter().zip(values).rev() {
            let value = ScalarValue::try_from_array(value, 0)?;
            let tie = binary(ties(key, &value)?, Operator::And, by_later_keys);
            by_later_keys = binary(precedes(key, &value)?, Operator::Or, tie);
        }
        Ok(by_later_keys)
    }
}

fn binary(left: Expr, operator: Operator, right: Expr) -> Expr {
    Arc::new(BinaryExpr::new(left, operator, right))
}

fn ties(key: &PhysicalSortExpr, value: &ScalarValue) -> Result<Expr> {
    match value.is_null() {
        true => is_null(Arc::clone(&key.expr)),
        false => Ok(binary(Arc::clone(&key.expr), Operator::Eq, lit(value.clone()))),
    }
}

fn precedes(key: &PhysicalSortExpr, value: &ScalarValue) -> Result<Expr> {
    let column = || Arc::clone(&key.expr);
    let operator = if key.options.descending { Operator::Gt } else { Operator::Lt };
    let compared = || binary(column(), operator, lit(value.clone()));
    match (value.is_null(), key.options.nulls_first) {
        (true, true) => Ok(lit(false)),
        (true, false) => is_not_null(column()),
        (false, true) => Ok(binary(is_null(column())?, Operator::Or, compared())),
        (false, false) => Ok(compared()),
    }
}
