//! DataFusion's Parquet sink, with row groups and pages that fit a budget.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::{MaxRowGroupBytes, ParquetOptions, TableParquetOptions};
use datafusion::common::{Result, internal_err};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::{ParquetFormat, ParquetSink};
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::{SendableRecordBatchStream, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::MetricsSet;

use super::budget::{Budget, Needs};
use crate::version::drop_page_statistics;

/// What a column needs to compress pages while its row group is open. It keeps its codec's context
/// from its first page on, and zstd's takes 16 times a page, up to 1.3 MiB.
const PAGED_COLUMN_BYTES: usize = 768 << 10;

/// What a column needs for a dictionary, whose hash table takes 72 KiB when it is empty.
const DICTIONARY_COLUMN_BYTES: usize = 160 << 10;

const LEAST_COLUMN_BYTES: usize = 32 << 10;

pub(super) struct Parquet {
    pub(super) config: FileSinkConfig,
    options: TableParquetOptions,
    order: Option<LexRequirement>,
}

impl Parquet {
    pub(super) fn of(node: &DataSinkExec) -> Option<Self> {
        let sink = node.sink().downcast_ref::<ParquetSink>()?;
        // The sink itself only ever adds files, and the format refuses to plan anything else.
        let config = FileSinkConfig { insert_op: InsertOp::Append, ..sink.config().clone() };
        let (options, order) = (sink.parquet_options().clone(), node.sort_order().clone());
        Some(Self { config, options, order })
    }

    pub(super) fn needs(&self) -> Needs {
        let least_bytes = (2 << 20) + self.columns() * LEAST_COLUMN_BYTES;
        Needs { share: 5, least_bytes, compressor_bytes: 0 }
    }

    /// A nested column counts once for each of its leaves.
    fn columns(&self) -> usize {
        let fields = self.config.output_schema.fields().iter();
        fields.map(|field| leaves(field.data_type())).sum::<usize>().max(1)
    }

    /// Returns the number of rows, and the sink's metrics.
    pub(super) async fn write(
        &self,
        input: SendableRecordBatchStream,
        budget: &Budget,
        context: &Arc<TaskContext>,
    ) -> Result<(u64, Option<MetricsSet>)> {
        let mut options = self.options.clone();
        self.fit(&mut options.global, budget)?;
        // Only the format can derive a file's sorting columns. It does not use the session.
        let (format, session) =
            (ParquetFormat::new().with_options(options), SessionStateBuilder::new().build());
        let (config, order) = (self.config.clone(), self.order.clone());
        let nothing = Arc::new(EmptyExec::new(input.schema()));
        let plan = format.create_writer_physical_plan(nothing, &session, config, order).await?;
        let Some(node) = plan.downcast_ref::<DataSinkExec>() else {
            return internal_err!("Parquet is written by {}", plan.name());
        };
        Ok((node.sink().write_all(input, context).await?, node.sink().metrics()))
    }

    /// Half of a file's bytes are for its row group, which is copied as it ends, and half for its
    /// columns' encoders.
    fn fit(&self, options: &mut ParquetOptions, budget: &Budget) -> Result<()> {
        let row_group_bytes = (budget.file_bytes / 4).max(1);
        let asked_bytes = options.max_row_group_bytes.as_ref().map_or(usize::MAX, |it| it.get());
        options.max_row_group_bytes =
            Some(MaxRowGroupBytes::try_new(row_group_bytes.min(asked_bytes))?);

        // The parallel writer goes by rows alone, and holds a few row groups besides its writers'.
        let fields = self.config.output_schema.fields().iter();
        let row_bytes: Option<usize> = fields.map(|it| it.data_type().primitive_width()).sum();
        let row_groups = options.maximum_parallel_row_group_writers.saturating_add(3);
        let rows = options.max_row_group_size.saturating_mul(row_groups);
        options.allow_single_file_parallelism &=
            row_bytes.is_some_and(|bytes| bytes.saturating_mul(rows) <= budget.file_bytes / 2);

        let column_bytes = budget.file_bytes / 2 / self.columns();
        let lower = |setting: &mut usize, most: usize| *setting = most.min(*setting);
        if column_bytes >= PAGED_COLUMN_BYTES {
            lower(&mut options.data_pagesize_limit, column_bytes / 16);
            lower(&mut options.dictionary_page_size_limit, column_bytes / 8);
            lower(&mut options.data_page_row_count_limit, column_bytes / 32);
        } else {
            // With one page for each column chunk, columns are compressed one at a time as the row
            // group ends. A page index would add nothing, and stay in memory until the file ends.
            options.data_pagesize_limit = options.data_pagesize_limit.max(1 << 20);
            drop_page_statistics(options);
            // A row group's bytes are those of its encoding. A buffered value takes 8 more with a
            // dictionary, and its level takes 2, both in vectors that double.
            let has_dictionary = column_bytes >= DICTIONARY_COLUMN_BYTES;
            let value_bytes = if has_dictionary { 20 } else { 4 };
            lower(&mut options.max_row_group_size, (column_bytes / value_bytes).max(1024));
            options.data_page_row_count_limit = options.max_row_group_size + 1;
            if !has_dictionary {
                options.dictionary_enabled = Some(false);
            }
        }
        // A Bloom filter takes up to two bytes for each value that it expects.
        if options.bloom_filter_on_write && options.bloom_filter_ndv.is_none() {
            let values = column_bytes / 4;
            options.bloom_filter_ndv =
                (values < options.max_row_group_size).then_some(values as u64);
        }
        Ok(())
    }
}

fn leaves(data_type: &DataType) -> usize {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
            leaves(item.data_type())
        }
        FixedSizeList(item, _) | Map(item, _) => leaves(item.data_type()),
        Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        _ => 1,
    }
}
