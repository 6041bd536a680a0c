//! Reads each of DataFusion's kinds of join as a [`Join`].

use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::expressions::{BinaryExpr, Column};
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PiecewiseMergeJoinExec, SortMergeJoinExec,
};

use super::Join;
use crate::Node;
use crate::exec::Expr;
use crate::exec::bounds::may_bound;
use crate::version::{merge_join_projection, value_keys};

impl Join {
    /// Whether the host has already built the hash table of `node`. DataFusion shows that only by
    /// refusing to replace its build side.
    pub(crate) fn is_prepared(node: &HashJoinExec) -> bool {
        let other = Arc::new(EmptyExec::new(node.left.schema()));
        node.builder().with_new_children(vec![other, Arc::clone(&node.right)]).is_err()
    }

    /// `None` unless `node` is a join whose state grows with its input.
    pub(crate) fn of(node: &Node) -> Option<Self> {
        if let Some(join) = node.downcast_ref() {
            Some(Self::of_hash(join))
        } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            let filter = join.filter().cloned();
            Some(Self::without_keys(join, *join.join_type(), filter, join.projection().as_deref()))
        } else if let Some(join) = node.downcast_ref::<CrossJoinExec>() {
            Some(Self::without_keys(join, JoinType::Inner, None, None))
        } else if let Some(join) = node.downcast_ref() {
            Some(Self::of_sort_merge(join))
        } else {
            Self::of_piecewise_merge(node.downcast_ref()?)
        }
    }

    fn without_keys(
        node: &dyn ExecutionPlan,
        join_type: JoinType,
        filter: Option<JoinFilter>,
        projection: Option<&[usize]>,
    ) -> Self {
        let inputs = node.children();
        let (_, all) = build_join_schema(&inputs[0].schema(), &inputs[1].schema(), &join_type);
        Self {
            join_type,
            build_side: JoinSide::Left,
            on: Vec::new(),
            filter,
            outputs: match projection {
                Some(kept) => kept.iter().map(|&column| all[column].clone()).collect(),
                None => all,
            },
            nulls_match: false,
            value_keys: None,
            keeps_order: false,
            dynamic_filter: None,
            pruning_keys: Vec::new(),
        }
    }

    fn of_hash(node: &HashJoinExec) -> Self {
        let nulls_match = node.null_equality == NullEquality::NullEqualsNull;
        // Null-equal joins and `NOT IN` need probe rows whose keys the build side lacks.
        let may_prune = !nulls_match && !node.null_aware;
        let dynamic_filter = node.dynamic_expressions_produced().pop();
        let is_bounded =
            |key| dynamic_filter.as_ref().is_some_and(|it| may_bound(it, key, &node.right));
        let pruning_keys =
            (0..node.on.len()).filter(|&key| may_prune && is_bounded(&node.on[key].1)).collect();
        // A null-aware join builds on its list, whichever side that is.
        let has_right_list = node.null_aware && node.join_type != JoinType::RightAnti;
        let projection = node.projection.as_deref();
        Self {
            build_side: if has_right_list { JoinSide::Right } else { JoinSide::Left },
            on: node.on.clone(),
            nulls_match,
            value_keys: node.null_aware.then(|| value_keys(node)),
            dynamic_filter,
            pruning_keys,
            ..Self::without_keys(node, node.join_type, node.filter.clone(), projection)
        }
    }

    /// DataFusion's keeps the keys of all rows of one key in memory, even if it spills those rows.
    fn of_sort_merge(node: &SortMergeJoinExec) -> Self {
        let projection = merge_join_projection(node);
        Self {
            build_side: SortMergeJoinExec::probe_side(&node.join_type).negate(),
            on: node.on.clone(),
            nulls_match: node.null_equality == NullEquality::NullEqualsNull,
            ..Self::without_keys(node, node.join_type, node.filter.clone(), projection)
        }
    }

    fn of_piecewise_merge(node: &PiecewiseMergeJoinExec) -> Option<Self> {
        use JoinType::{RightAnti, RightMark, RightSemi};
        // These keep only the least or the greatest value of the other side.
        if matches!(node.join_type, RightSemi | RightAnti | RightMark) {
            return None;
        }
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        let mut operand = |key: &Expr, side, input: &Node| {
            let renumbered = Arc::clone(key).transform_up(|part| {
                let Some(column) = part.downcast_ref::<Column>() else {
                    return Ok(Transformed::no(part));
                };
                columns.push(ColumnIndex { index: column.index(), side });
                fields.push(input.schema().field(column.index()).clone());
                Ok(Transformed::yes(Arc::new(Column::new(column.name(), fields.len() - 1)) as Expr))
            });
            renumbered.ok().map(|key| key.data)
        };
        let left = operand(&node.on.0, JoinSide::Left, &node.buffered)?;
        let right = operand(&node.on.1, JoinSide::Right, &node.streamed)?;
        let comparison = Arc::new(BinaryExpr::new(left, node.operator, right));
        let filter = JoinFilter::new(comparison, columns, Arc::new(Schema::new(fields)));
        Some(Self::without_keys(node, node.join_type, Some(filter), None))
    }
}
