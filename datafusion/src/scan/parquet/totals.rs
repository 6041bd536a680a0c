//! Adds up the metrics of a scan of many files.
//!
//! DataFusion keeps about 10 KiB of metrics for each file, for as long as the plan lives, and nothing
//! removes them from a source. So each file is read by a new source, whose metrics are added to totals.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, Metric, MetricValue};
use memweir::Lock;

/// A scan of no more files and bytes keeps the metrics of each file. A piece has as many as a file.
const MOST_FILES: usize = 64;
const MOST_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(in crate::scan) struct Totals {
    pub(in crate::scan) metrics: ExecutionPlanMetricsSet,
    /// By partition and name. Each shares its counters with a metric in `metrics`.
    values: Lock<HashMap<(usize, String), MetricValue>>,
}

impl Totals {
    /// `None` if the scan is small, or the source has a setting that a new one cannot be given.
    pub(in crate::scan) fn of(config: &FileScanConfig) -> Option<Arc<Self>> {
        let files = config.file_groups.iter().flat_map(|group| group.files());
        let bytes: u64 = files.clone().map(|file| file.effective_size()).sum();
        let is_large = files.count() > MOST_FILES || bytes > MOST_BYTES;
        let source = config.file_source.downcast_ref().filter(|_| is_large)?;
        // Such settings are private, and show only in the `Debug` text.
        (format!("{:?}", renewed(source).ok()?) == format!("{source:?}")).then(Arc::default)
    }

    pub(super) fn count(&self, source: &ParquetSource, partition: usize) -> Result<Counted<'_>> {
        Ok(Counted { source: renewed(source)?, totals: self, partition })
    }
}

/// A source for one file, whose metrics are added up when it is dropped.
pub(super) struct Counted<'a> {
    pub(super) source: ParquetSource,
    totals: &'a Totals,
    partition: usize,
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        let mut values = self.totals.values.lock();
        for metric in self.source.metrics().clone_inner().iter() {
            let register = || {
                let value = metric.value().new_empty();
                let mut total = Metric::new(value.clone(), Some(self.partition))
                    .with_type(metric.metric_type());
                if let Some(category) = metric.metric_category() {
                    total = total.with_category(category);
                }
                self.totals.metrics.register(Arc::new(total));
                value
            };
            let key = (self.partition, metric.value().name().to_owned());
            values.entry(key).or_insert_with(register).aggregate(metric.value());
        }
    }
}

/// A source with the public settings of `source`, and no metrics.
fn renewed(source: &ParquetSource) -> Result<ParquetSource> {
    let options = source.table_parquet_options();
    let mut new = ParquetSource::new(source.table_schema().clone())
        .with_table_parquet_options(options.clone());
    if let Some(bytes) = options.global.metadata_size_hint {
        new = new.with_metadata_size_hint(bytes);
    }
    if let Some(readers) = source.parquet_file_reader_factory() {
        new = new.with_parquet_file_reader_factory(Arc::clone(readers));
    }
    if let Some(predicate) = source.filter() {
        new = new.with_predicate(predicate);
    }
    let Some(projection) = source.projection() else { return Ok(new) };
    let projected = new.try_pushdown_projection(projection)?;
    let projected = projected.and_then(|source| source.downcast_ref().cloned());
    projected.ok_or_else(|| internal_datafusion_err!("a Parquet source refused its own projection"))
}
