//! Keeps partitions stable: each has the same rows in every execution.
//!
//! A host may execute a partition alone, twice, or in another process. So a partition's rows must
//! follow from the plan and the data, and not from what ran first or what spilled. Below a hash
//! exchange or a merge the host cannot tell partitions apart, and memweir's nodes combine them.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinType, Result};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::expressions::{Column, UnKnownColumn};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    HashJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode, PiecewiseMergeJoinExec,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, PhysicalExpr,
};

use crate::Node;
use crate::exec::reads_dynamic_filter;
use crate::execution::QueryExec;
use crate::nodes::{Pad, PassThrough};
use crate::version::is_cte_scan;

pub(super) fn partitions(node: &Node) -> usize {
    node.output_partitioning().partition_count()
}

/// Whether `node` is hash-partitioned, and its output still has the keys.
pub(super) fn has_hash_keys(node: &Node) -> bool {
    let is_dropped = |key: &Arc<dyn PhysicalExpr>| {
        key.exists(|part| Ok(part.is::<UnKnownColumn>())).unwrap_or(true)
    };
    matches!(node.output_partitioning(), Partitioning::Hash(keys, _) if !keys.iter().any(is_dropped))
}

/// Whether `node` sends each row to a partition by its values.
pub(super) fn routes_by_value(node: &Node) -> bool {
    node.downcast_ref::<RepartitionExec>().is_some_and(|exchange| {
        matches!(exchange.partitioning(), Partitioning::Hash(..) | Partitioning::Range(_))
    })
}

/// Whether each partition of `node` already reads all of its inputs, and is defined by hash keys.
/// Then combining the partitions and hashing the result again reads nothing extra.
pub(super) fn can_be_rehashed(node: &Node) -> bool {
    fn is_behind_exchanges(node: &Node) -> bool {
        let mut partitioned = node.children().into_iter().filter(|child| partitions(child) > 1);
        routes_by_value(node)
            || partitioned.next().is_some_and(is_behind_exchanges)
                && partitioned.all(is_behind_exchanges)
    }
    has_hash_keys(node) && is_behind_exchanges(node)
}

/// Whether `node` is a join with a shared build side whose matched or unmatched rows it outputs.
/// That depends on all partitions, so DataFusion outputs them in whichever ends last.
pub(super) fn needs_all_partitions(node: &Node) -> bool {
    use JoinType::{Full, Left, LeftAnti, LeftMark, LeftSemi};
    let hash = node.downcast_ref::<HashJoinExec>();
    let hash =
        hash.filter(|join| join.mode != PartitionMode::Partitioned).map(HashJoinExec::join_type);
    let join_type = hash.or(node.downcast_ref().map(NestedLoopJoinExec::join_type)).copied();
    let join_type = join_type.or(node.downcast_ref().map(PiecewiseMergeJoinExec::join_type));
    matches!(join_type, Some(Left | Full | LeftSemi | LeftAnti | LeftMark))
}

/// If `node` is a join that projects its hash keys away: the same join with the keys kept, under a
/// projection that drops them.
pub(super) fn with_hash_keys(node: &Node) -> Result<Option<Node>> {
    let join = node.downcast_ref::<HashJoinExec>().filter(|_| !has_hash_keys(node));
    let Some((join, kept)) = join.and_then(|join| Some((join, join.projection.as_ref()?))) else {
        return Ok(None);
    };
    let whole = join.builder().with_projection(None).build_exec()?;
    let Partitioning::Hash(keys, _) = whole.output_partitioning() else { return Ok(None) };
    let mut columns = kept.to_vec();
    for key in keys.iter().flat_map(collect_columns) {
        columns.extend(Some(key.index()).filter(|key| !columns.contains(key)));
    }
    let wider = join.builder().with_projection(Some(columns)).build_exec()?;
    if !can_be_rehashed(&wider) {
        return Ok(None);
    }
    let schema = node.schema();
    let outputs = schema.fields().iter().enumerate().map(|(at, field)| {
        (Arc::new(Column::new(field.name(), at)) as Arc<dyn PhysicalExpr>, field.name().clone())
    });
    Ok(Some(Arc::new(ProjectionExec::try_new(outputs, wider)?)))
}

/// Makes the partitions of one of DataFusion's nodes stable. Its inputs are rewritten already.
pub(super) fn with_stable_partitions(node: Node) -> Result<Node> {
    // A scan's partitions would take files from one queue, so one that runs alone would read them
    // all.
    if let Some(scan) = node.downcast_ref::<DataSourceExec>()
        && let Some(files) = scan.data_source().downcast_ref::<FileScanConfig>()
    {
        let mut files = files.clone();
        files.preserve_order = true;
        return Ok(Arc::new(scan.clone().with_data_source(Arc::new(files))));
    }
    // A join with a dynamic filter waits for all of its partitions before it publishes the filter.
    let waits_for_all = |join: &&HashJoinExec| !join.dynamic_expressions_produced().is_empty();
    let filtering = node.downcast_ref::<HashJoinExec>().filter(waits_for_all);
    if needs_all_partitions(&node) || filtering.is_some_and(|join| join.null_aware) {
        return Ok(padded(Arc::new(CoalescePartitionsExec::new(Arc::clone(&node))), &node));
    }
    if let Some(join) = filtering {
        let (left, right) = (Arc::clone(&join.left), Arc::clone(&join.right));
        return HashJoinExecBuilder::new(left, right, join.on.clone(), join.join_type)
            .with_filter(join.filter.clone())
            .with_projection_ref(join.projection.clone())
            .with_partition_mode(join.mode)
            .with_null_equality(join.null_equality)
            .with_fetch(node.fetch())
            .build_exec();
    }
    // A round-robin exchange is stable only if its input has the same batches in the same order.
    if node.is::<RepartitionExec>() && !routes_by_value(&node) {
        let input = node.children()[0];
        if input.exists(may_vary_batches)? {
            return Ok(padded(Arc::clone(input), &node));
        }
    }
    Ok(node)
}

/// Whether `node` may split or order the same rows differently in each execution. Merges do, and so
/// do operators that spill and scans under a dynamic filter.
fn may_vary_batches(node: &Node) -> Result<bool> {
    let is_deterministic = match node.children().is_empty() {
        true => !is_cte_scan(node) && !node.is::<QueryExec>(),
        false => {
            node.is::<ProjectionExec>()
                || node.is::<FilterExec>()
                || node.is::<UnnestExec>()
                || node.is::<UnionExec>()
                || node.is::<CooperativeExec>()
        }
    };
    Ok(!is_deterministic || reads_dynamic_filter(node)? || crate::batches::resizes(node))
}

/// `new` with as many partitions as `old`.
pub(super) fn padded(new: Node, old: &Node) -> Node {
    let partitions = partitions(old);
    let mut properties = (**new.properties()).clone();
    if self::partitions(&new) > partitions {
        let mut equivalences = properties.equivalence_properties().clone();
        equivalences.clear_orderings();
        equivalences.clear_per_partition_constants();
        properties = properties.with_eq_properties(equivalences);
    }
    let properties = properties.with_partitioning(Partitioning::UnknownPartitioning(partitions));
    Pad { partitions }.over(new, Arc::new(properties))
}
