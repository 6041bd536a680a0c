//! The reader of a pass, which decides for each request for data whether the decoder may have it.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, internal_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{ParquetFileReaderFactory, ParquetSource};
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use memweir::Lock;
use memweir_operators::parquet::pages::{Piece, PieceLimits, RowGroupPages};

use super::batches::{Ahead, Progress};
use super::fetch::{Layouts, Reader, survey_fetched, survey_stored};
use super::request::{Request, Stop};
use crate::scan::budget::{Budget, Emitter, Partition, reserve};

/// A pass ends if batches could have this many times its rows.
const LEAST_GROWTH: usize = 4;

/// What holds for all of a file.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) budget: Budget,
    /// The session's batch size.
    pub(super) most_rows: usize,
    pub(super) layouts: Layouts,
    /// The decoder applies the predicate.
    pub(super) is_filtered: bool,
    /// DataFusion decodes a row group whole, and gives its rows in reverse.
    pub(super) is_reversed: bool,
    /// The host has chosen rows.
    pub(super) is_selected: bool,
}

impl Rules {
    pub(super) fn limits(&self) -> PieceLimits {
        let (batch_bytes, stored_bytes) = (self.budget.batch_bytes(), self.budget.fetch_bytes);
        PieceLimits { batch_rows: self.most_rows, batch_bytes, stored_bytes }
    }

    /// Whether each batch has the rows that follow those of the one before.
    pub(super) fn is_dense(&self) -> bool {
        !(self.is_filtered || self.is_reversed || self.is_selected)
    }
}

#[derive(Debug)]
struct Shared {
    rules: Rules,
    readers: Arc<dyn ParquetFileReaderFactory>,
    /// As the host described it.
    file: PartitionedFile,
    batch_rows: usize,
    progress: Lock<Progress>,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    footer: Option<Arc<ParquetMetaData>>,
    /// The row groups that the decoder has asked for, in order.
    fetched: Vec<usize>,
    /// What is reserved for the last of them. With a filter, its columns come in several requests.
    admitted_bytes: usize,
    stop: Option<Stop>,
}

#[derive(Clone, Debug)]
pub(super) struct Gate(Arc<Shared>);

impl Gate {
    /// `footer` is the file's, if an earlier pass has read it.
    pub(super) fn new(
        rules: Rules,
        readers: Arc<dyn ParquetFileReaderFactory>,
        file: PartitionedFile,
        footer: Option<Arc<ParquetMetaData>>,
        batch_rows: usize,
    ) -> Self {
        let (progress, state) = (Lock::default(), Lock::new(State { footer, ..State::default() }));
        Self(Arc::new(Shared { rules, readers, file, batch_rows, progress, state }))
    }

    /// Reads `file` to its end, or to a row group that must be read in pieces.
    pub(super) async fn pass(
        self,
        partition: &Partition,
        source: &ParquetSource,
        file: PartitionedFile,
        out: &mut Emitter,
    ) -> Result<Option<Stop>> {
        let source = source.clone().with_parquet_file_reader_factory(Arc::new(self.clone()));
        let batches =
            partition.open(&source, Arc::clone(&partition.store), file, self.0.batch_rows)?;
        let outcome = Progress::drain(&self.0.progress, batches, out).await;
        self.0.state.lock().stop.take().map_or(outcome.map(|()| None), |stop| Ok(Some(stop)))
    }
}

impl ParquetFileReaderFactory for Gate {
    fn create_reader(
        &self,
        partition: usize,
        _: PartitionedFile,
        footer_bytes: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Reader> {
        let reader =
            self.0.readers.create_reader(partition, self.0.file.clone(), footer_bytes, metrics)?;
        Ok(Box::new(GatedReader { gate: Arc::clone(&self.0), reader }))
    }
}

struct GatedReader {
    gate: Arc<Shared>,
    reader: Reader,
}

impl GatedReader {
    async fn admit(&mut self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let (gate, rules) = (Arc::clone(&self.gate), &self.gate.rules.clone());
        let Some((footer, request, admitted_bytes)) = gate.begin(&ranges) else {
            return Ok(self.reader.get_byte_ranges(ranges).await?);
        };
        let group = footer.row_group(request.row_group);
        // Without data, a filtered scan gives the rows of a row group that all match, if it reads no
        // column of them. So once it has given rows, it is not known which row groups are left.
        let may_stop = !(rules.is_filtered && gate.progress.lock().has_given_rows);

        let mut pages = None;
        if request.stored_bytes <= rules.budget.fetch_bytes || !may_stop {
            let contents = self.reader.get_byte_ranges(ranges.clone()).await?;
            let Some(found) = gate.survey(group, &request, &ranges, &contents).await? else {
                return gate
                    .admit_unsurveyed(group, &request, admitted_bytes)
                    .await
                    .map(|()| contents);
            };
            let rows = group.num_rows().max(0) as usize;
            let is_dense = rules.is_dense() && request.is_whole;
            let whole_bytes = found.bytes_to_decode(0..rows, true).saturating_add(admitted_bytes);
            if is_dense && gate.suits(&found, rows) {
                let rest = Piece { rows: 0..rows, batch_rows: gate.batch_rows };
                let ahead = Ahead::Rows { pages: found, rest, is_new: true };
                return Progress::start(&gate.progress, ahead).await.map(|()| contents);
            }
            if !is_dense && whole_bytes <= rules.budget.fetch_bytes || !may_stop {
                return gate.admit_whole(whole_bytes).await.map(|()| contents);
            }
            pages = request.is_whole.then_some(found);
        }
        let pages = match pages {
            Some(pages) => Some(pages),
            None => self.survey_stored(group, &request).await?,
        };
        let Some(pages) = pages else {
            let contents = self.reader.get_byte_ranges(ranges).await?;
            return gate.admit_unsurveyed(group, &request, admitted_bytes).await.map(|()| contents);
        };
        let mut state = gate.state.lock();
        state.stop = Some(request.stop(footer, pages, &ranges, std::mem::take(&mut state.fetched)));
        internal_err!("a row group is to be read in pieces")
    }

    async fn survey_stored(
        &mut self,
        group: &RowGroupMetaData,
        request: &Request,
    ) -> Result<Option<RowGroupPages>> {
        let (Rules { layouts, budget, .. }, mut pages) =
            (&self.gate.rules, RowGroupPages::default());
        for &(leaf, _) in &request.leaves {
            match survey_stored(group.column(leaf), layouts, &mut self.reader, *budget).await? {
                Ok(chunk) if chunk.rows() as i64 == group.num_rows() => pages.chunks.push(chunk),
                _ => return Ok(None),
            }
        }
        Ok(Some(pages))
    }
}

impl Shared {
    /// Also returns what earlier requests for the same row group have reserved.
    fn begin(&self, ranges: &[Range<u64>]) -> Option<(Arc<ParquetMetaData>, Request, usize)> {
        self.progress.lock().clear();
        let state = &mut *self.state.lock();
        let (footer, last) = (state.footer.clone()?, state.fetched.last().copied());
        let request = Request::locate(&footer, ranges, last.unwrap_or(0))?;
        if last != Some(request.row_group) {
            state.fetched.push(request.row_group);
            state.admitted_bytes = 0;
        }
        Some((footer, request, state.admitted_bytes))
    }

    async fn survey(
        &self,
        group: &RowGroupMetaData,
        request: &Request,
        ranges: &[Range<u64>],
        contents: &[Bytes],
    ) -> Result<Option<RowGroupPages>> {
        let mut pages = RowGroupPages::default();
        for (leaf, own) in &request.leaves {
            let (ranges, contents) =
                (&ranges[own.clone()], contents.get(own.clone()).unwrap_or_default());
            match survey_fetched(group.column(*leaf), &self.rules.layouts, ranges, contents).await?
            {
                Ok(chunk) if !request.is_whole || chunk.rows() as i64 == group.num_rows() => {
                    pages.chunks.push(chunk);
                }
                _ => return Ok(None),
            }
        }
        Ok(Some(pages))
    }

    /// Whether a page of each column fits, and this pass's batches are neither far too large nor far
    /// too small.
    fn suits(&self, pages: &RowGroupPages, rows: usize) -> bool {
        let (batch_rows, limits) = (self.batch_rows, self.rules.limits());
        let fits = |start: usize| {
            pages.batch_bytes(start..rows.min(start.saturating_add(batch_rows)))
                <= 2 * limits.batch_bytes
        };
        let is_larger =
            |piece: &Piece| piece.batch_rows.min(piece.rows.len()) / LEAST_GROWTH >= batch_rows;
        pages.trimmed_rows(0, limits).is_none()
            && (batch_rows == 1 || (0..rows).step_by(batch_rows).all(fits))
            && (batch_rows == limits.batch_rows
                || !pages.pieces(0..rows, limits).iter().any(is_larger))
    }

    async fn admit_whole(&self, bytes: usize) -> Result<()> {
        self.state.lock().admitted_bytes = bytes;
        Progress::start(&self.progress, Ahead::Any(bytes)).await
    }

    /// The decoder has the key to an encrypted chunk, and reports damage in its own words.
    async fn admit_unsurveyed(
        &self,
        group: &RowGroupMetaData,
        request: &Request,
        admitted_bytes: usize,
    ) -> Result<()> {
        let sizes = request.leaves.iter().map(|&(leaf, _)| group.column(leaf).uncompressed_size());
        self.admit_whole(
            sizes.map(|bytes| bytes.max(0) as usize).fold(admitted_bytes, usize::saturating_add),
        )
        .await
    }
}

impl AsyncFileReader for GatedReader {
    /// DataFusion reads page indexes and Bloom filters this way, and keeps a decoded copy.
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        let bytes = (range.end.saturating_sub(range.start) as usize).saturating_mul(2);
        let fetch = async move {
            let _room =
                reserve(bytes).await.map_err(|error| ParquetError::External(error.into()))?;
            self.reader.get_bytes(range).await
        };
        fetch.boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        self.admit(ranges).map_err(|error| ParquetError::External(error.into())).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        let fetch = async move {
            let known = self.gate.state.lock().footer.clone();
            let footer = match known {
                Some(footer) => footer,
                None => self.reader.get_metadata(options).await?,
            };
            Ok(Arc::clone(self.gate.state.lock().footer.insert(footer)))
        };
        fetch.boxed()
    }
}
