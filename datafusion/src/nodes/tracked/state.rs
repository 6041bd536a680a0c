//! Which of DataFusion's nodes have state that grows with their input, and no way to spill it.

use datafusion::arrow::datatypes::FieldRef;
use datafusion::logical_expr::WindowFrameUnits;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, PiecewiseMergeJoinExec, SymmetricHashJoinExec,
};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::sorts::partial_sort::PartialSortExec;
use datafusion::physical_plan::sorts::partitioned_topk::PartitionedTopKExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use crate::Node;
use crate::version::is_asof_join;

pub(super) fn cannot_spill(node: &Node) -> bool {
    if let Some(aggregation) = node.downcast_ref::<AggregateExec>() {
        // Groups can be spilled, but each one's state must fit.
        return aggregation.aggr_expr().iter().any(|function| keeps_values(function));
    }
    if let Some(window) = node.downcast_ref::<BoundedWindowAggExec>() {
        // Only a frame that counts rows bounds how many are kept.
        let counts_rows = window
            .window_expr()
            .iter()
            .all(|function| function.get_window_frame().units == WindowFrameUnits::Rows);
        return !counts_rows || window.input_order_mode != InputOrderMode::Sorted;
    }
    node.is::<SortExec>() && node.fetch().is_some()
        || node.is::<PartialSortExec>()
        || node.is::<PartitionedTopKExec>()
        || node.is::<WindowAggExec>()
        || node.is::<HashJoinExec>()
        || node.is::<CrossJoinExec>()
        || is_asof_join(node)
        || node.is::<PiecewiseMergeJoinExec>()
        || node.is::<SymmetricHashJoinExec>()
        || node.is::<RecursiveQueryExec>()
}

/// A function that keeps its input has a list among its states. So does a sketch, which is bounded.
fn keeps_values(function: &AggregateFunctionExpr) -> bool {
    let is_list = |state: &FieldRef| {
        state.data_type().is_nested() && state.data_type() != function.field().data_type()
    };
    match function.fun().name() {
        "array_agg" | "string_agg" => true,
        name if name.starts_with("approx_") => false,
        _ => function.state_fields().is_ok_and(|states| states.iter().any(is_list)),
    }
}
