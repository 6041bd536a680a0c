//! DataFusion 55. Where it has no getter for a field, that is read from the `Debug` text.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::ipc;
pub(crate) use datafusion::common::utils::normalize_float_zero as normalize_floats;
use datafusion::common::{JoinType, Result, not_impl_err};
use datafusion::datasource::file_format::write::ObjectWriterBuilder;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, JsonSource};
use datafusion::execution::SpillFile;
use datafusion::logical_expr::{GroupsAccumulator, WindowUDF};
use datafusion::object_store::memory::InMemory;
use datafusion::object_store::path::Path;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::expressions::{Column, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::joins::{HashJoinExec, SortMergeJoinExec};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::partitioned_topk::{PartitionedTopKExec, WindowFnKind};
use datafusion::physical_plan::windows::WindowUDFExpr;
use datafusion::physical_plan::{InputOrderMode, PhysicalExpr, SpillManager, WindowExpr};

use crate::Node;

macro_rules! since_56 {
    ($($items:tt)*) => {};
}
pub(crate) use since_56;

pub(crate) fn is_asof_join(_: &Node) -> bool {
    false
}

pub(crate) fn is_materialized_cte(_: &Node) -> bool {
    false
}

pub(crate) fn is_cte_scan(_: &Node) -> bool {
    false
}

/// Its decoder panics on a damaged schema.
pub(crate) fn decode_schema(schema: ipc::Schema<'_>) -> Result<Schema, ArrowError> {
    std::panic::catch_unwind(|| ipc::convert::fb_to_schema(schema))
        .map_err(|_| ArrowError::IpcError("the schema is damaged".to_owned()))
}

pub(crate) fn has_sorted_groups(aggregation: &AggregateExec) -> bool {
    *aggregation.input_order_mode() == InputOrderMode::Sorted
}

/// An accumulator takes it that every group has had a value, until it meets a NULL or a filter.
pub(crate) fn allow_empty_groups(
    accumulator: &mut dyn GroupsAccumulator,
    no_rows: &[ArrayRef],
    group_count: usize,
) -> Result<()> {
    accumulator.update_batch(no_rows, &[], Some(&BooleanArray::new_null(0)), group_count)
}

pub(crate) fn value_keys(_: &HashJoinExec) -> usize {
    1
}

pub(crate) fn merge_join_projection(_: &SortMergeJoinExec) -> Option<&[usize]> {
    None
}

/// A pushed filter finds its columns by name at each node, and on both sides of a semi join.
pub(crate) fn may_confuse_columns(node: &Node) -> bool {
    let schema = node.schema();
    let mut names = HashSet::new();
    !schema.fields().iter().all(|field| names.insert(field.name()))
        || node.downcast_ref().is_some_and(has_namesake_of_semi_join_key)
        || node.children().into_iter().any(may_confuse_columns)
}

/// Whether the side that is not output has a column that is named as a key of the other, and is not
/// that key's partner.
fn has_namesake_of_semi_join_key(join: &HashJoinExec) -> bool {
    join.on.iter().any(|(left, right)| {
        let (key, partner, other_side) = match join.join_type {
            JoinType::LeftSemi => (left, right, &join.right),
            JoinType::RightSemi => (right, left, &join.left),
            _ => return false,
        };
        let [key, partner] = [key, partner].map(|it| it.downcast_ref().map(Column::name));
        key != partner && key.is_some_and(|name| other_side.schema().index_of(name).is_ok())
    })
}

/// The filter stays marked as complete, so a scan that is open by then misses the next keys.
pub(crate) fn reset_filter(filter: &DynamicFilterPhysicalExpr) -> Result<()> {
    filter.update(lit(true))
}

pub(crate) fn without_joining(exchange: RepartitionExec) -> Result<RepartitionExec> {
    Ok(exchange)
}

pub(crate) fn ranking_of(top: &PartitionedTopKExec) -> (Arc<WindowUDF>, Option<&str>) {
    let function = match top.fn_kind() {
        WindowFnKind::RowNumber => datafusion::functions_window::row_number::row_number_udwf(),
        WindowFnKind::Rank => datafusion::functions_window::rank::rank_udwf(),
    };
    (function, None)
}

pub(crate) fn window_filter(function: &dyn WindowExpr) -> Result<Option<&Arc<dyn PhysicalExpr>>> {
    match format!("{function:?}").ends_with(", filter: None }") {
        true => Ok(None),
        false => not_impl_err!("DataFusion 55 does not show the FILTER of {}", function.name()),
    }
}

pub(crate) fn ignores_nulls(function: &WindowUDFExpr) -> bool {
    format!("{function:?}").ends_with(", ignore_nulls: true }")
}

pub(crate) fn is_reversed(function: &WindowUDFExpr) -> bool {
    let text = format!("{function:?}");
    text.rsplit_once(", is_reversed: ").is_some_and(|(_, rest)| rest.starts_with("true"))
}

/// Only a source of arrays refuses to open a byte range. Nothing is read before the first poll.
pub(crate) fn reads_json_array(source: &JsonSource, scan: &FileScanConfig) -> bool {
    let opener = source.with_batch_size(1).create_file_opener(Arc::new(InMemory::new()), scan, 0);
    opener.is_ok_and(|opener| opener.open(PartitionedFile::new("", 1).with_range(0, 1)).is_err())
}

pub(crate) fn file_writer(
    file: Path,
    start: impl FnOnce(&Path) -> ObjectWriterBuilder,
) -> ObjectWriterBuilder {
    start(&file)
}

#[cfg(feature = "parquet")]
pub(crate) fn drop_page_statistics(options: &mut datafusion::common::config::ParquetOptions) {
    if options.statistics_enabled.as_ref().is_none_or(|it| it.eq_ignore_ascii_case("page")) {
        options.statistics_enabled = Some("chunk".to_owned());
    }
}

pub(crate) async fn write_spill_file(
    manager: &SpillManager,
    name: &str,
    batches: Vec<RecordBatch>,
) -> Result<Option<Arc<dyn SpillFile>>> {
    manager.spill_record_batch_and_finish(&batches, name)
}
