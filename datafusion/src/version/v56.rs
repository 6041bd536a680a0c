//! DataFusion 56.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
pub(crate) use datafusion::arrow::ipc::convert::try_fb_to_schema as decode_schema;
use datafusion::common::Result;
pub(crate) use datafusion::common::float_semantics::normalize_floats;
use datafusion::datasource::file_format::write::ObjectWriterBuilder;
use datafusion::datasource::file_format::write::demux::FileMetadata;
use datafusion::datasource::physical_plan::{FileScanConfig, JsonSource};
use datafusion::execution::SpillFile;
use datafusion::logical_expr::{GroupsAccumulator, WindowUDF};
use datafusion::object_store::path::Path;
use datafusion::physical_expr::window::{
    AggregateWindowExpr, PlainAggregateWindowExpr, SlidingAggregateWindowExpr,
};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::aggregates::order::GroupClusteringMode;
use datafusion::physical_plan::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::joins::{AsOfJoinExec, HashJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::materialized_cte::{MaterializedCteExec, MaterializedCteScanExec};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::partitioned_topk::{PartitionedTopKExec, WindowFnKind};
use datafusion::physical_plan::windows::WindowUDFExpr;
use datafusion::physical_plan::{PhysicalExpr, SpillManager, WindowExpr};

use crate::Node;

/// Items that implement what the older version lacks.
macro_rules! since_56 {
    ($($items:tt)*) => { $($items)* };
}
pub(crate) use since_56;

pub(crate) fn is_asof_join(node: &Node) -> bool {
    node.is::<AsOfJoinExec>()
}

pub(crate) fn is_materialized_cte(node: &Node) -> bool {
    node.is::<MaterializedCteExec>()
}

pub(crate) fn is_cte_scan(node: &Node) -> bool {
    node.is::<MaterializedCteScanExec>()
}

pub(crate) fn has_sorted_groups(aggregation: &AggregateExec) -> bool {
    *aggregation.group_clustering_mode() == GroupClusteringMode::Full
}

/// Prepares an accumulator for groups that get no rows.
pub(crate) fn allow_empty_groups(
    _: &mut dyn GroupsAccumulator,
    _: &[ArrayRef],
    _: usize,
) -> Result<()> {
    Ok(())
}

/// How many of a null-aware join's keys are the values of its `NOT IN`.
pub(crate) fn value_keys(join: &HashJoinExec) -> usize {
    join.null_aware_value_keys.max(1)
}

pub(crate) fn merge_join_projection(join: &SortMergeJoinExec) -> Option<&[usize]> {
    join.projection.as_deref()
}

/// Whether a filter that was pushed into this plan may have reached other columns than its own.
pub(crate) fn may_confuse_columns(_: &Node) -> bool {
    false
}

pub(crate) fn reset_filter(filter: &DynamicFilterPhysicalExpr) -> Result<()> {
    filter.reset();
    Ok(())
}

/// Saves the exchange from joining batches, where the version can.
pub(crate) fn without_joining(exchange: RepartitionExec) -> Result<RepartitionExec> {
    exchange.with_batch_size(1)
}

/// The function that `top` ranks by, and the name of its column if `top` outputs it.
pub(crate) fn ranking_of(top: &PartitionedTopKExec) -> (Arc<WindowUDF>, Option<&str>) {
    use datafusion::functions_window::rank::{dense_rank_udwf, rank_udwf};
    let function = match top.fn_kind() {
        WindowFnKind::RowNumber => datafusion::functions_window::row_number::row_number_udwf(),
        WindowFnKind::Rank => rank_udwf(),
        WindowFnKind::DenseRank => dense_rank_udwf(),
    };
    (function, top.ranking_field().map(|field| field.name().as_str()))
}

/// The `FILTER` clause of an aggregate over a window.
pub(crate) fn window_filter(function: &dyn WindowExpr) -> Result<Option<&Arc<dyn PhysicalExpr>>> {
    let any = function.as_any();
    let plain = any.downcast_ref().and_then(PlainAggregateWindowExpr::filter_expr);
    Ok(plain.or(any.downcast_ref().and_then(SlidingAggregateWindowExpr::filter_expr)))
}

pub(crate) fn ignores_nulls(function: &WindowUDFExpr) -> bool {
    function.ignore_nulls()
}

pub(crate) fn is_reversed(function: &WindowUDFExpr) -> bool {
    function.is_reversed()
}

pub(crate) fn reads_json_array(source: &JsonSource, _: &FileScanConfig) -> bool {
    !source.is_newline_delimited()
}

/// The writer that `start` describes, for one of a sink's files.
pub(crate) fn file_writer(
    file: FileMetadata,
    start: impl FnOnce(&Path) -> ObjectWriterBuilder,
) -> ObjectWriterBuilder {
    start(&file.path).with_bytes_written_counter(file.size)
}

#[cfg(feature = "parquet")]
pub(crate) fn drop_page_statistics(options: &mut datafusion::common::config::ParquetOptions) {
    use datafusion::common::parquet_config::DFParquetStatistics::{Chunk, Page};
    if matches!(options.statistics_enabled, None | Some(Page)) {
        options.statistics_enabled = Some(Chunk);
    }
}

/// Frees each of `batches` once it is written.
pub(crate) async fn write_spill_file(
    manager: &SpillManager,
    name: &str,
    batches: Vec<RecordBatch>,
) -> Result<Option<Arc<dyn SpillFile>>> {
    let mut file = manager.create_in_progress_file(name)?;
    for batch in batches {
        file.append_batch_async(&batch).await?;
    }
    file.finish_async().await
}
