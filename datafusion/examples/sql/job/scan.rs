//! DataFusion's own Parquet scan, over one group of a table's files.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{
    DFSchema, DataFusionError, Result, ScalarValue, Statistics, project_schema,
};
use datafusion::datasource::file_format::FileFormat;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::listing::helpers::{expr_applicable_for_cols, filter_partitioned_file};
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::object_store::{self, ObjectMeta};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use futures::{StreamExt, TryStreamExt};
use memweir_operators::{OperatorError, ParquetTable, parquet};

use super::footers::RewrittenFooters;

/// The columns that a scan is asked for.
#[cfg(feature = "datafusion-55")]
pub type Columns = Vec<usize>;
#[cfg(not(feature = "datafusion-55"))]
pub type Columns = [usize];

/// A plan keeps about 300 bytes of statistics for each column of each file, outside any query. A
/// larger table goes without them, and is pruned by its row groups alone.
const MOST_COLUMN_STATISTICS: usize = 1 << 15;

#[derive(Debug)]
pub struct GroupScan {
    pub table: ParquetTable,
    group: usize,
    /// The columns that the files store, and then as partition columns those that they do not.
    schema: TableSchema,
    /// For each column of the table, its position in `schema`.
    positions: Vec<usize>,
}

fn external(error: OperatorError) -> DataFusionError {
    DataFusionError::External(error.into())
}

impl GroupScan {
    /// `columns` are the table's, in the layouts that the query is to see.
    pub fn new(table: &ParquetTable, group: usize, columns: &Schema) -> Self {
        let files = &table.groups()[group];
        let (stored, mut constants, mut positions) = (files.schema(), Vec::new(), Vec::new());
        for (column, field) in columns.fields().iter().enumerate() {
            positions.push(files.position(column).unwrap_or_else(|| {
                constants.push(Field::new(field.name(), field.data_type().clone(), true));
                stored.fields().len() + constants.len() - 1
            }));
        }
        let schema = TableSchema::builder(Arc::clone(stored)).with_table_partition_cols(constants);
        Self { table: table.clone(), group, schema: schema.build(), positions }
    }

    /// The table's column of this number, as this scan gives it.
    pub fn field(&self, column: usize) -> &Field {
        self.schema.table_schema().field(self.positions[column])
    }

    fn files(&self) -> &parquet::FileGroup {
        &self.table.groups()[self.group]
    }

    fn is_partition_filter(&self, filter: &Expr) -> bool {
        let columns = self.schema.table_partition_cols().iter();
        let names: Vec<_> = columns.map(|field| field.name().as_str()).collect();
        !names.is_empty() && expr_applicable_for_cols(&names, filter)
    }

    fn describe(&self, path: &Path) -> Result<PartitionedFile> {
        let metadata = fs::metadata(path)?;
        let object = ObjectMeta {
            location: object_store::path::Path::from_absolute_path(path)?,
            last_modified: metadata.modified()?.into(),
            size: metadata.len(),
            e_tag: None,
            version: None,
        };
        let values = self.schema.table_partition_cols().iter().map(|field| {
            ScalarValue::try_from_array(&self.table.constant(path, field).map_err(external)?, 0)
        });
        Ok(PartitionedFile::new_from_meta(object)
            .with_arrow_schema(Arc::clone(self.schema.file_schema()))
            .with_partition_values(values.collect::<Result<_>>()?))
    }

    /// Adds the file's statistics and sort order, for the planner.
    async fn analyze(&self, state: &dyn Session, file: PartitionedFile) -> Result<PartitionedFile> {
        let stored = self.schema.file_schema();
        let columns = self.files().files().len() * self.positions.len();
        if !state.config().collect_statistics() || columns > MOST_COLUMN_STATISTICS {
            return Ok(file);
        }
        let mut statistics = Statistics::new_unknown(stored);
        let plain: Vec<_> = (0..stored.fields().len())
            .filter(|&position| !self.files().is_overridden(position))
            .collect();
        let store = state.runtime_env().object_store(ObjectStoreUrl::local_filesystem())?;
        let format = ParquetFormat::new().with_options(state.default_table_options().parquet);
        let schema = Arc::new(stored.project(&plain)?);
        let found =
            format.infer_stats_and_ordering(state, &store, schema, &file.object_meta).await?;
        statistics.num_rows = found.statistics.num_rows;
        statistics.total_byte_size = found.statistics.total_byte_size;
        for (&position, column) in plain.iter().zip(found.statistics.column_statistics) {
            statistics.column_statistics[position] = column;
        }
        let ordering = found.ordering.filter(|_| plain.len() == stored.fields().len());
        Ok(file.with_statistics(Arc::new(statistics)).with_ordering(ordering))
    }

    fn source(&self, state: &dyn Session) -> Result<ParquetSource> {
        let options = state.default_table_options().parquet;
        let mut source = ParquetSource::new(self.schema.clone());
        if let Some(bytes) = options.global.metadata_size_hint {
            source = source.with_metadata_size_hint(bytes);
        }
        let source = source.with_table_parquet_options(options);
        let readers = CachedParquetFileReaderFactory::new(
            state.runtime_env().object_store(ObjectStoreUrl::local_filesystem())?,
            state.runtime_env().cache_manager.get_file_metadata_cache(),
        );
        Ok(source.with_parquet_file_reader_factory(match self.files().rewrites_footers() {
            true => {
                Arc::new(RewrittenFooters { readers, table: self.table.clone(), group: self.group })
            }
            false => Arc::new(readers),
        }))
    }
}

#[async_trait]
impl TableProvider for GroupScan {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.schema.table_schema())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| match self.is_partition_filter(filter) {
            true => TableProviderFilterPushDown::Exact,
            false => TableProviderFilterPushDown::Inexact,
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Columns>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let projection =
            projection.map_or_else(|| (0..self.positions.len()).collect(), Columns::to_owned);
        for &position in &projection {
            self.files().check_readable(position).map_err(external)?;
        }
        let filters: Vec<_> =
            filters.iter().filter(|filter| self.is_partition_filter(filter)).cloned().collect();
        let partitions =
            DFSchema::try_from(Schema::new(self.schema.table_partition_cols().clone()))?;
        let mut analyses = Vec::new();
        for path in self.files().files() {
            let file = filter_partitioned_file(self.describe(path)?, &filters, &partitions)?;
            analyses.extend(file.map(|file| self.analyze(state, file)));
        }
        let concurrency = state.config_options().execution.meta_fetch_concurrency.get();
        let files: Vec<_> =
            futures::stream::iter(analyses).buffered(concurrency).try_collect().await?;
        let Some(first) = files.first() else {
            return Ok(Arc::new(EmptyExec::new(project_schema(
                &self.schema(),
                Some(&projection),
            )?)));
        };

        let ordering = first
            .ordering
            .clone()
            .filter(|_| files.iter().all(|file| file.ordering == first.ordering));
        let statistics = files.iter().filter_map(|file| file.statistics.as_deref());
        let statistics = Statistics::try_merge_iter(statistics, self.schema.table_schema())?;
        let source = Arc::new(self.source(state)?);
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source)
            .with_file_groups(FileGroup::new(files).split_files(state.config().target_partitions()))
            .with_statistics(statistics)
            .with_output_ordering(ordering.into_iter().collect())
            .with_projection_indices(Some(projection))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}
