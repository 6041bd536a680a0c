//! Parquet, whose decoder fetches a row group whole and gives batches of a fixed number of rows.
//!
//! A *pass* is DataFusion's own read of a file, through a [`Gate`] that sees each request for data
//! after all pruning. The gate surveys the pages. An ordinary row group goes through. At one that is
//! too large to fetch, or whose batches would be too large, the gate ends the pass. That row group is
//! read in [`pieces`], and a new pass reads those that are left.

mod batches;
mod fetch;
mod gate;
mod pieces;
mod request;
mod totals;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Result, ScalarValue};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    DefaultParquetFileReaderFactory, ParquetAccessPlan, ParquetRowSelection,
};
use datafusion::datasource::physical_plan::{FileSource, ParquetFileReaderFactory, ParquetSource};
use datafusion::parquet::file::metadata::ParquetMetaData;
use fetch::Layouts;
use gate::{Gate, Rules};
use memweir_operators::expanded_type;
use pieces::Pieces;
pub(super) use totals::Totals;

use super::budget::{Emitter, Partition};

pub(super) struct ParquetScan {
    partition: Partition,
    source: ParquetSource,
    readers: Arc<dyn ParquetFileReaderFactory>,
    rules: Rules,
    /// The batch size of the next pass. Row groups and files tend to be like the one before.
    batch_rows: AtomicUsize,
    totals: Option<Arc<Totals>>,
}

impl ParquetScan {
    pub(super) fn new(
        partition: Partition,
        source: &ParquetSource,
        is_reversed: bool,
        totals: Option<Arc<Totals>>,
    ) -> Self {
        let readers = source.parquet_file_reader_factory().cloned().unwrap_or_else(|| {
            Arc::new(DefaultParquetFileReaderFactory::new(Arc::clone(&partition.store)))
        });
        let crypto = &source.table_parquet_options().crypto;
        let rules = Rules {
            has_keys: crypto.file_decryption.is_some() || crypto.factory_id.is_some(),
            budget: partition.budget,
            most_rows: partition.batch_rows,
            layouts: Layouts::of(source.table_schema().file_schema()),
            is_filtered: source.table_parquet_options().global.pushdown_filters
                && source.filter().is_some(),
            is_reversed,
            is_selected: false,
        };
        let batch_rows = AtomicUsize::new(partition.batch_rows);
        Self { partition, source: source.clone(), readers, rules, batch_rows, totals }
    }

    pub(super) async fn read(&self, mut file: PartitionedFile, out: &mut Emitter) -> Result<()> {
        doubt_constant_floats(&mut file);
        let counted =
            self.totals.as_ref().map(|totals| totals.count(&self.source, self.partition.number));
        let counted = counted.transpose()?;
        let source = counted.as_ref().map_or(&self.source, |counted| &counted.source);
        let is_selected = file.extension::<ParquetRowSelection>().is_some()
            || file.extension::<ParquetAccessPlan>().is_some();
        let rules = Rules { is_selected, ..self.rules.clone() };

        let (mut rest, mut footer) = (file.clone(), None);
        loop {
            let batch_rows = self.batch_rows.load(Ordering::Relaxed);
            let gate = Gate::new(
                rules.clone(),
                Arc::clone(&self.readers),
                file.clone(),
                footer,
                batch_rows,
            );
            let Some(stop) = gate.pass(&self.partition, source, rest.clone(), out).await? else {
                return Ok(());
            };
            let mut access = access_plan(&rest, &stop.footer)?;
            footer = Some(Arc::clone(&stop.footer));
            let selection = access.inner()[stop.row_group].clone();
            stop.fetched.iter().for_each(|&row_group| access.skip(row_group));

            let (number, hint) = (self.partition.number, file.metadata_size_hint);
            let reader =
                self.readers.create_reader(number, file.clone(), hint, source.metrics())?;
            let pieces =
                Pieces { partition: &self.partition, source, rules: &rules, file: &file, reader };
            if let Some(batch_rows) = pieces.read(stop, &selection, out).await? {
                self.batch_rows.store(batch_rows, Ordering::Relaxed);
            }
            if access.row_group_index_iter().next().is_none() {
                return Ok(());
            }
            rest.extensions = Default::default();
            rest = rest.with_extension(access);
        }
    }
}

/// The rows of `file` that are asked for. DataFusion has checked that they fit the footer.
fn access_plan(file: &PartitionedFile, footer: &ParquetMetaData) -> Result<ParquetAccessPlan> {
    if let Some(rows) = file.extension::<ParquetRowSelection>() {
        let rows = rows.selection().clone();
        return ParquetAccessPlan::try_new_from_overall_row_selection(rows, footer.row_groups());
    }
    let all = || ParquetAccessPlan::new_all(footer.num_row_groups());
    Ok(file.extension().cloned().unwrap_or_else(all))
}

/// DataFusion does not read a column whose bounds are exact and equal. A float's bounds leave NaNs out,
/// which would then turn into its one other value.
fn doubt_constant_floats(file: &mut PartitionedFile) {
    let seems_constant = |column: &ColumnStatistics| {
        let is_float = |least: &ScalarValue| expanded_type(&least.data_type()).is_floating();
        column.min_value == column.max_value && column.min_value.get_value().is_some_and(is_float)
    };
    if let Some(statistics) = &mut file.statistics
        && statistics.column_statistics.iter().any(seems_constant)
    {
        let columns = &mut Arc::make_mut(statistics).column_statistics;
        for column in columns.iter_mut().filter(|column| seems_constant(column)) {
            column.min_value = Precision::Absent;
        }
    }
}
