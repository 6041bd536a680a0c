//! Refuses the joins that Ballista splits among tasks although each task would then give wrong rows.
//!
//! Which rows of a shared build side have a match depends on the whole probe side. Ballista 55 knows that
//! of hash joins, but gives each task of a nested-loop join a part of the probe side.

use datafusion::common::JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi};
use datafusion::common::{Result, not_impl_err};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::NestedLoopJoinExec;

use crate::Node;
use crate::unions::{cut_children, is_whole};

/// For the plan of a task that is not the first of its stage, which shows that the stage is split.
pub(crate) fn refuse_split(node: &Node) -> Result<()> {
    if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>()
        && matches!(join.join_type(), Left | Full | LeftSemi | LeftAnti | LeftMark)
        && node.output_partitioning().partition_count() > 0
        && !is_whole(join.right())
    {
        return not_impl_err!(
            "Ballista has split a {} join with no equality among tasks, which would give wrong rows; \
             SET datafusion.execution.target_partitions = 1 for this query",
            join.join_type()
        );
    }
    cut_children(node).into_iter().try_for_each(|child| refuse_split(node.children()[child]))
}
