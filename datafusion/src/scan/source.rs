//! The wrapper of a `FileSource`, which picks a way to read by the file format.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileOpenFuture, FileOpener, FileScanConfig, FileSource,
};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::async_try_stream;
use datafusion::object_store::ObjectStore;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalSortExpr};
use datafusion::physical_plan::filter_pushdown::FilterPushdownPropagation;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{DisplayFormatType, PhysicalExpr, SortOrderPushdownResult};
use futures::{FutureExt, StreamExt, TryStreamExt, future, stream};
use memweir_operators::batches::cut;

use super::budget::{Budget, Partition};
use super::ipc::IpcOpener;
use super::opaque;
#[cfg(feature = "parquet")]
use super::parquet::{ParquetScan, Totals};
use super::text::TextScan;
use crate::error::naming_file;
use crate::version::since_56;

/// A table may return a plan that it has optimized already. What the outer plan pushes down then gives
/// a bare source, which is wrapped again.
#[derive(Clone)]
pub(super) struct SizedSource {
    source: Arc<dyn FileSource>,
    batch_rows: usize,
    /// As of planning, so that each execution gives the same batches, and a round-robin exchange the
    /// same partitions.
    ceiling_bytes: usize,
    /// The source keeps a row group's batches, to give them in reverse.
    is_reversed: bool,
    #[cfg(feature = "parquet")]
    totals: Option<Arc<Totals>>,
}

impl SizedSource {
    pub(super) fn new(config: &FileScanConfig, ceiling_bytes: usize) -> Self {
        Self {
            source: Arc::clone(&config.file_source),
            batch_rows: usize::MAX,
            ceiling_bytes,
            is_reversed: false,
            #[cfg(feature = "parquet")]
            totals: Totals::of(config),
        }
    }
}

macro_rules! as_source {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $output {
            self.source.$name($($argument),*)
        }
    )*};
}

impl FileSource for SizedSource {
    as_source! {
        fn table_schema(&self) -> &TableSchema;
        fn filter(&self) -> Option<Arc<dyn PhysicalExpr>>;
        fn projection(&self) -> Option<&ProjectionExprs>;
        fn try_pushdown_projection(
            &self, projection: &ProjectionExprs
        ) -> Result<Option<Arc<dyn FileSource>>>;
        fn try_pushdown_filters(
            &self, filters: Vec<Arc<dyn PhysicalExpr>>, options: &ConfigOptions
        ) -> Result<FilterPushdownPropagation<Arc<dyn FileSource>>>;
        fn try_pushdown_sort(
            &self, order: &[PhysicalSortExpr], properties: &EquivalenceProperties
        ) -> Result<SortOrderPushdownResult<Arc<dyn FileSource>>>;
        fn file_type(&self) -> &str;
        fn fmt_extra(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result;
        fn supports_repartitioning(&self) -> bool;
        fn reorder_files(&self, files: Vec<PartitionedFile>) -> Vec<PartitionedFile>;
        fn apply_expressions(
            &self, visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>
        ) -> Result<TreeNodeRecursion>;
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        #[cfg(feature = "parquet")]
        if let Some(totals) = &self.totals {
            return &totals.metrics;
        }
        self.source.metrics()
    }

    fn with_batch_size(&self, batch_rows: usize) -> Arc<dyn FileSource> {
        Arc::new(Self { batch_rows, ..self.clone() })
    }

    since_56! {
        as_source! {
            fn exact_filter(&self) -> Option<Arc<dyn PhysicalExpr>>;
        }

        fn with_memory_pool(
            &self,
            pool: &Arc<dyn datafusion::execution::memory_pool::MemoryPool>,
        ) -> Option<Arc<dyn FileSource>> {
            // A Parquet source takes the pool only if it reverses rows.
            let source = self.source.with_memory_pool(pool)?;
            Some(Arc::new(Self { source, is_reversed: true, ..self.clone() }))
        }
    }

    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        config: &FileScanConfig,
        number: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        let budget = Budget::new(self.ceiling_bytes, config.file_groups.len());
        let mut config = config.clone();
        (config.file_groups, config.file_source) = (Vec::new(), Arc::clone(&self.source));
        let partition = Partition { number, config, store, budget, batch_rows: self.batch_rows };
        #[cfg(feature = "parquet")]
        if let Some(source) = self.source.downcast_ref() {
            let scan = ParquetScan::new(partition, source, self.is_reversed, self.totals.clone());
            return Ok(Arc::new(Opener {
                format: Arc::new(Format::Parquet(Box::new(scan))),
                budget,
            }));
        }
        if let Some(opener) = IpcOpener::of(&partition)? {
            return Ok(opener);
        }
        let format = match TextScan::can_read(&partition) {
            true => Format::Text(TextScan::new(partition)),
            false => Format::Opaque(partition),
        };
        Ok(Arc::new(Opener { format: Arc::new(format), budget }))
    }
}

enum Format {
    #[cfg(feature = "parquet")]
    Parquet(Box<ParquetScan>),
    Text(TextScan),
    Opaque(Partition),
}

struct Opener {
    format: Arc<Format>,
    budget: Budget,
}

impl FileOpener for Opener {
    fn open(&self, file: PartitionedFile) -> Result<FileOpenFuture> {
        let (format, batch_bytes) = (Arc::clone(&self.format), self.budget.batch_bytes());
        let path = file.object_meta.location.clone();
        let batches = async_try_stream(move |mut out| async move {
            match &*format {
                #[cfg(feature = "parquet")]
                Format::Parquet(scan) => scan.read(file, &mut out).await,
                Format::Text(scan) => scan.read(file, &mut out).await,
                Format::Opaque(scan) => opaque::read(scan, file, &mut out).await,
            }
        });
        // Views of a dictionary or a page cost little to decode, and much to the node that copies them.
        let slices = batches
            .map_err(move |error| naming_file(error, &path))
            .map_ok(move |batch| stream::iter(cut(&batch, batch.num_rows(), batch_bytes).map(Ok)));
        Ok(future::ok(slices.try_flatten().boxed()).boxed())
    }
}
