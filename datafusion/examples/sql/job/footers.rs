//! Gives DataFusion's scan rewritten footers, with which an INTERVAL keeps its months and column
//! names are unique.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::datasource::physical_plan::parquet::CachedParquetFileReaderFactory;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::FutureExt;
use futures::future::BoxFuture;
use memweir_operators::ParquetTable;

#[derive(Debug)]
pub struct RewrittenFooters {
    pub readers: CachedParquetFileReaderFactory,
    pub table: ParquetTable,
    pub group: usize,
}

impl ParquetFileReaderFactory for RewrittenFooters {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        footer_bytes: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> datafusion::common::Result<Box<dyn AsyncFileReader + Send>> {
        let path = Path::new("/").join(file.path().as_ref());
        let pages = self.readers.create_reader(partition, file, footer_bytes, metrics)?;
        Ok(Box::new(Reader { pages, table: self.table.clone(), group: self.group, path }))
    }
}

struct Reader {
    pages: Box<dyn AsyncFileReader + Send>,
    table: ParquetTable,
    group: usize,
    path: PathBuf,
}

impl AsyncFileReader for Reader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.pages.get_bytes(range)
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        self.pages.get_byte_ranges(ranges)
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        let footer = self.table.groups()[self.group].footer(&self.path);
        std::future::ready(
            footer.map(Arc::new).map_err(|error| ParquetError::External(error.into())),
        )
        .boxed()
    }
}
