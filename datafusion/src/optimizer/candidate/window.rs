//! The windows that memweir runs.
//!
//! memweir's window reads one stream that is in window order, and keeps that order. DataFusion gives
//! each of its partitions such a stream, by a hash exchange and a sort, and those run side by side.
//! Where their order is wanted too, one sort of all rows needs no exchange and no merge, so the plan is
//! first changed to that form, in DataFusion's own nodes. DataFusion then derives the orders, and
//! windows that shared a sort still share one.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Operator, WindowFrame, WindowFunctionDefinition};
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::expressions::{BinaryExpr, Column, lit};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::limit::LocalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::partitioned_topk::PartitionedTopKExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, WindowAggExec, create_window_expr, get_window_mode,
};
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode, WindowExpr};

use super::{Candidate, Order, under_exchange};
use crate::Node;
use crate::exec::window::{Window, has_growing_state};
use crate::optimizer::partitions::partitions;
use crate::optimizer::properties::keeps_order;
use crate::version::ranking_of;

pub(super) fn candidate(node: &Node) -> Option<Candidate<'_>> {
    let functions = functions_of(node).filter(|_| is_sorted(node))?;
    Some(Candidate {
        operation: Arc::new(Window::of(functions)),
        inputs: node.children(),
        order: Order::OfInputs,
        fetch: None,
        is_partition_wise: true,
    })
}

/// The functions of `node`, if it is a window that ends, and whose states nobody observes.
fn functions_of(node: &Node) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded = node.downcast_ref::<BoundedWindowAggExec>();
    let bounded = bounded.filter(|window| window.state_observer().is_none());
    let functions = bounded.map(BoundedWindowAggExec::window_expr);
    let functions = functions.or(node.downcast_ref().map(WindowAggExec::window_expr));
    functions.filter(|functions| !functions.is_empty() && !node.boundedness().is_unbounded())
}

/// Whether `node` is a window, and it or one below it has a state that grows and cannot be spilled.
pub(crate) fn has_growing_window(node: &Node) -> Result<bool> {
    let grows = |node: &Node| {
        Ok(functions_of(node).into_iter().flatten().any(|function| has_growing_state(&**function)))
    };
    Ok(functions_of(node).is_some() && node.exists(grows)?)
}

/// False for a window whose input has the rows of its partitions mixed.
fn is_sorted(window: &Node) -> bool {
    let bounded = window.downcast_ref::<BoundedWindowAggExec>();
    bounded.is_none_or(|window| window.input_order_mode == InputOrderMode::Sorted)
}

/// Whether `node` maps or drops rows one by one, and so can run after a merge as well as before.
fn is_row_wise(node: &Node) -> bool {
    node.is::<ProjectionExec>() || node.is::<FilterExec>() && node.fetch().is_none()
}

/// If `node` is a window or a merge above one: the same rows from a window on sorted input, which
/// has one partition if `may_combine`. `None` if `node` is that already, or if an order that it
/// `must_keep` would be lost.
pub(crate) fn in_window_order(
    node: &Node,
    may_combine: bool,
    must_keep: bool,
) -> Result<Option<Node>> {
    let is_window = functions_of(node).is_some();
    let plan = if is_window && may_combine && partitions(node) > 1 {
        merged(node)?
    } else if is_window && !is_sorted(node) {
        window_over(node, Arc::clone(node.children()[0]))?
    } else if node.is::<SortPreservingMergeExec>() && is_above_window(node.children()[0]) {
        merged(node.children()[0])?
    } else {
        return Ok(None);
    };
    let must_keep = must_keep || !is_window;
    let plan = match node.output_ordering() {
        Some(order) if must_keep && !keeps_order(node, &plan)? => sorted(order.clone(), plan),
        // The plan may rely on an order by columns that it has projected away.
        None if must_keep && !is_sorted(node) => return Ok(None),
        _ => plan,
    };
    Ok(Some(match node.fetch() {
        Some(rows) => Arc::new(LocalLimitExec::new(plan, rows)),
        None => plan,
    }))
}

fn is_above_window(node: &Node) -> bool {
    functions_of(node).is_some() || is_row_wise(node) && is_above_window(node.children()[0])
}

/// The rows of `node` in one partition. The merge goes as far down as it can, into a sort if any.
fn merged(node: &Node) -> Result<Node> {
    let keeps_order = node.is::<RepartitionExec>() && node.maintains_input_order() == [true];
    let sort = node.downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_none());
    if partitions(node) == 1 {
        Ok(Arc::clone(node))
    } else if let Some(sort) = sort {
        let exchanges = std::iter::successors(Some(sort.input()), |node| under_exchange(node));
        let rows = Arc::clone(exchanges.last().unwrap_or(sort.input()));
        Ok(sorted(sort.expr().clone(), Arc::new(CoalescePartitionsExec::new(rows))))
    } else if let Some(filter) = as_ranking_filter(node)? {
        merged(&filter)
    } else if functions_of(node).is_some() {
        window_over(node, merged(node.children()[0])?)
    } else if is_row_wise(node) {
        replace_children_if_necessary(Arc::clone(node), vec![merged(node.children()[0])?])
    } else if keeps_order {
        merged(node.children()[0])
    } else if let Some(order) = node.output_ordering() {
        Ok(Arc::new(SortPreservingMergeExec::new(order.clone(), Arc::clone(node))))
    } else {
        Ok(Arc::new(CoalescePartitionsExec::new(Arc::clone(node))))
    }
}

fn sorted(order: LexOrdering, input: Node) -> Node {
    Arc::new(SortExec::new(order, input).with_preserve_partitioning(true))
}

/// The functions of `window` over `input`, which is sorted first if it is not in window order.
fn window_over(window: &Node, mut input: Node) -> Result<Node> {
    let functions = functions_of(window).unwrap_or_default().to_vec();
    let (partition_by, order_by) = (functions[0].partition_by(), functions[0].order_by());
    if get_window_mode(partition_by, order_by, &input)? != Some((false, InputOrderMode::Sorted)) {
        // Peers stay in any finer order that they had.
        let keys = partition_by.iter().cloned().map(PhysicalSortExpr::new_default);
        let finer = input.output_ordering().into_iter().flatten();
        if let Some(order) = LexOrdering::new(keys.chain(order_by.iter().chain(finer).cloned())) {
            input = sorted(order, input);
        }
    }
    Ok(match window.is::<WindowAggExec>() {
        true => Arc::new(WindowAggExec::try_new(functions, input, true)?),
        false => {
            Arc::new(BoundedWindowAggExec::try_new(functions, input, InputOrderMode::Sorted, true)?)
        }
    })
}

/// If `node` is a top-K for each partition: the sort, window and filter that it stands for.
pub(crate) fn as_ranking_filter(node: &Node) -> Result<Option<Node>> {
    let Some(top) = node.downcast_ref::<PartitionedTopKExec>() else { return Ok(None) };
    let (function, column_name) = ranking_of(top);
    let function = WindowFunctionDefinition::WindowUDF(function);
    let (partition_by, order_by) = top.expr().split_at(top.partition_prefix_len());
    let partition_by: Vec<_> = partition_by.iter().map(|key| Arc::clone(&key.expr)).collect();
    let name = column_name.unwrap_or("ranking");
    let (schema, frame) = (top.input().schema(), Arc::new(WindowFrame::new(Some(true))));
    let width = schema.fields().len();
    let ranking = create_window_expr(
        &function,
        name.to_owned(),
        &[],
        &partition_by,
        order_by,
        frame,
        schema,
        false,
        false,
        None,
    )?;

    let input = sorted(top.expr().clone(), Arc::clone(top.input()));
    let window = BoundedWindowAggExec::try_new(vec![ranking], input, InputOrderMode::Sorted, true)?;
    let (column, most) = (Arc::new(Column::new(name, width)), lit(top.fetch() as u64));
    let is_kept = Arc::new(BinaryExpr::new(column, Operator::LtEq, most));
    let columns = column_name.is_none().then(|| (0..width).collect());
    let filter = FilterExecBuilder::new(is_kept, Arc::new(window)).apply_projection(columns)?;
    Ok(Some(Arc::new(filter.build()?)))
}
