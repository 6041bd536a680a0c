//! Reads a row group piece by piece.
//!
//! DataFusion opens each piece as a file in memory. Its footer has the row group's statistics and row
//! numbers, and its column chunks have only the piece's pages.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{ParquetAccessPlan, RowGroupAccess};
use datafusion::datasource::physical_plan::{ParquetFileReaderFactory, ParquetSource};
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderOptions, RowSelection};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::FutureExt;
use futures::future::{self, BoxFuture};
use memweir::Lock;
use memweir_operators::parquet::pages::{Piece, PieceLimits, RowGroupPages};

use super::batches::{Ahead, Progress};
use super::fetch::{Reader, survey_stored};
use super::gate::Rules;
use super::request::{Stop, joined};
use crate::scan::budget::{Emitter, Partition, reserve};

/// In a piece, the chunk of each leaf column starts at its number times this.
const CHUNK_STRIDE: u64 = 1 << 40;

pub(super) struct Pieces<'a> {
    pub(super) partition: &'a Partition,
    pub(super) source: &'a ParquetSource,
    pub(super) rules: &'a Rules,
    pub(super) file: &'a PartitionedFile,
    pub(super) reader: Reader,
}

impl Pieces<'_> {
    /// Reads the rows of `stop` that `access` selects. Returns the batch size of the last piece.
    pub(super) async fn read(
        mut self,
        mut stop: Stop,
        access: &RowGroupAccess,
        out: &mut Emitter,
    ) -> Result<Option<usize>> {
        let (mut pieces, mut batch_rows) = (self.cut(&stop.pages, &stop.rows), None);
        let rows = stop.footer.row_group(stop.row_group).num_rows() as usize;
        while let Some(piece) = if self.rules.is_reversed { pieces.back() } else { pieces.front() }
        {
            let mut selection =
                RowSelection::from_consecutive_ranges([piece.rows.clone()].into_iter(), rows);
            if let RowGroupAccess::Selection(chosen) = access {
                selection = selection.intersection(chosen);
            }
            let missing = match selection.selects_any() {
                true => self.read_piece(&stop, piece, selection, out).await?,
                false => BTreeSet::new(),
            };
            if missing.is_empty() {
                batch_rows = Some(piece.batch_rows);
                if self.rules.is_reversed {
                    pieces.pop_back()
                } else {
                    pieces.pop_front()
                };
                continue;
            }
            // A filter's columns are asked for first, and the others only once some row passes it.
            for leaf in missing {
                let column = stop.footer.row_group(stop.row_group).column(leaf);
                let Rules { layouts, budget, .. } = self.rules;
                let chunk = survey_stored(column, layouts, &mut self.reader, *budget).await??;
                if chunk.rows() != rows {
                    return exec_err!(
                        "{} has a column with {} rows for {rows}",
                        self.file.path(),
                        chunk.rows()
                    );
                }
                stop.pages.chunks.push(chunk);
                stop.leaves.push(leaf);
            }
            pieces = self.cut(&stop.pages, &joined(pieces.into_iter().map(|piece| piece.rows)));
        }
        Ok(batch_rows)
    }

    fn cut(&self, pages: &RowGroupPages, rows: &[Range<usize>]) -> VecDeque<Piece> {
        let (limits, mut pieces) = (self.rules.limits(), VecDeque::new());
        // Where a batch can have any of a piece's rows, all of them together must be of a batch's size.
        let whole = PieceLimits { batch_rows: usize::MAX, ..limits };
        for mut rest in rows.iter().cloned() {
            if self.rules.is_dense() {
                pieces.extend(pages.pieces(rest, limits));
                continue;
            }
            while !rest.is_empty() {
                let end = rest.start + pages.fitting_rows(rest.clone(), whole).min(rest.len());
                pieces.push_back(Piece { rows: rest.start..end, batch_rows: limits.batch_rows });
                rest.start = end;
            }
        }
        pieces
    }

    /// Returns the leaf columns that the decoder wants besides. If there are any, it has given no rows.
    async fn read_piece(
        &mut self,
        stop: &Stop,
        piece: &Piece,
        selection: RowSelection,
        out: &mut Emitter,
    ) -> Result<BTreeSet<usize>> {
        let (in_memory, pages) = self.fetch(stop, &piece.rows).await?;
        let ahead = match self.rules.is_dense() {
            true => Ahead::Rows { pages, rest: piece.clone(), is_new: true },
            false => Ahead::any_of(&pages, piece.rows.clone()),
        };
        let progress = Lock::default();
        Progress::start(&progress, ahead).await?;

        let access = vec![RowGroupAccess::Skip, RowGroupAccess::Selection(selection)];
        let file =
            PartitionedFile { range: None, extensions: Default::default(), ..self.file.clone() };
        let file = file.with_extension(ParquetAccessPlan::new(access));
        // The cache of a filter's columns reads whole batches, whatever is selected.
        let mut options = self.source.table_parquet_options().clone();
        options.global.max_predicate_cache_size = Some(0);
        let source = self.source.clone().with_table_parquet_options(options);
        let source = source.with_parquet_file_reader_factory(Arc::new(in_memory.clone()));
        let store = Arc::clone(&self.partition.store);
        let batches = self.partition.open(&source, store, file, piece.batch_rows)?;
        let outcome = Progress::drain(&progress, batches, out).await;
        let missing = std::mem::take(&mut *in_memory.0.missing.lock());
        if missing.is_empty() { outcome.map(|()| missing) } else { Ok(missing) }
    }

    async fn fetch(
        &mut self,
        stop: &Stop,
        rows: &Range<usize>,
    ) -> Result<(InMemory, RowGroupPages)> {
        let ranges: Vec<_> =
            stop.pages.chunks.iter().map(|chunk| chunk.excerpt_ranges(rows.clone())).collect();
        let mut contents = VecDeque::new();

        let group = stop.footer.row_group(stop.row_group);
        let mut chunks = vec![None; group.num_columns()];
        let mut codecs: Vec<_> =
            group.columns().iter().map(|column| column.compression()).collect();
        let mut pages = RowGroupPages::default();
        for (at, (&leaf, chunk)) in stop.leaves.iter().zip(&stop.pages.chunks).enumerate() {
            if contents.is_empty() {
                let next = next_fetch(&ranges[at..], self.rules.budget.fetch_bytes);
                contents = self.reader.get_byte_ranges(next).await?.into();
            }
            let _room = reserve(chunk.bytes_to_excerpt(rows.clone())).await?;
            let own = contents.drain(..ranges[at].len().min(contents.len()));
            let excerpt = chunk.excerpt(rows.clone(), own.collect())?;
            (chunks[leaf], codecs[leaf]) = (Some(excerpt.bytes), excerpt.compression);
            pages.chunks.push(excerpt.pages);
        }

        let columns = group.columns().iter().enumerate().map(|(leaf, column)| {
            let bytes = chunks[leaf].as_ref().map_or(1, Bytes::len);
            (column.clone().into_builder())
                .set_compression(codecs[leaf])
                .set_dictionary_page_offset(None)
                .set_data_page_offset((leaf as u64 * CHUNK_STRIDE) as i64)
                .set_total_compressed_size(bytes as i64)
                .set_bloom_filter_offset(None)
                .set_column_index_offset(None)
                .set_offset_index_offset(None)
                .build()
        });
        let own = group
            .clone()
            .into_builder()
            .set_column_metadata(columns.collect::<ParquetResult<_>>()?);
        // One row group that is skipped stands for all before this one, so that rows keep their numbers.
        let rows_before =
            stop.footer.row_groups()[..stop.row_group].iter().map(|group| group.num_rows());
        let before = group.clone().into_builder().set_num_rows(rows_before.sum());
        let groups = vec![before.set_ordinal(0).build()?, own.set_ordinal(1).build()?];
        let footer = Arc::new(ParquetMetaData::new(stop.footer.file_metadata().clone(), groups));
        Ok((InMemory(Arc::new(Contents { footer, chunks, missing: Lock::default() })), pages))
    }
}

/// The ranges of the first `columns`, until they have `most_bytes`.
fn next_fetch(columns: &[Vec<Range<u64>>], most_bytes: usize) -> Vec<Range<u64>> {
    let mut bytes = 0;
    let columns = columns.iter().take_while(|ranges| {
        let has_room = bytes < most_bytes as u64;
        bytes += ranges.iter().map(|range| range.end - range.start).sum::<u64>();
        has_room
    });
    columns.flatten().cloned().collect()
}

#[derive(Clone, Debug)]
struct InMemory(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    footer: Arc<ParquetMetaData>,
    /// By leaf column.
    chunks: Vec<Option<Bytes>>,
    /// The leaf columns that were asked for in vain.
    missing: Lock<BTreeSet<usize>>,
}

impl InMemory {
    fn chunk(&self, range: &Range<u64>) -> ParquetResult<Bytes> {
        let leaf = (range.start / CHUNK_STRIDE) as usize;
        let chunk = self.0.chunks.get(leaf).filter(|_| range.start.is_multiple_of(CHUNK_STRIDE));
        if let Some(None) = chunk {
            self.0.missing.lock().insert(leaf);
        }
        let absent = || ParquetError::General(format!("a piece lacks the bytes {range:?}"));
        chunk.cloned().flatten().ok_or_else(absent)
    }
}

impl ParquetFileReaderFactory for InMemory {
    fn create_reader(
        &self,
        _: usize,
        _: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> Result<Reader> {
        Ok(Box::new(self.clone()))
    }
}

impl AsyncFileReader for InMemory {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        future::ready(self.chunk(&range)).boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        // Every range is looked up, so that all missing columns are noted at once.
        let chunks: Vec<_> = ranges.iter().map(|range| self.chunk(range)).collect();
        future::ready(chunks.into_iter().collect()).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        future::ok(Arc::clone(&self.0.footer)).boxed()
    }
}
