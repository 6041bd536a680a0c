//! Surveys column chunks, from bytes that are at hand or through a file's reader.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use memweir_operators::parquet::pages::{ChunkPages, Strings, Survey};

use crate::scan::budget::{Budget, reserve};

pub(super) type Reader = Box<dyn AsyncFileReader + Send>;

/// Page headers are read in slabs, because a remote store is slow to answer many small requests.
const MOST_SLAB_BYTES: usize = 8 << 20;

/// The names of the columns that DataFusion decodes as views.
#[derive(Clone, Debug)]
pub(super) struct Layouts(Arc<HashSet<String>>);

impl Layouts {
    pub(super) fn of(table: &Schema) -> Self {
        let is_view =
            |data_type: &_| matches!(data_type, DataType::Utf8View | DataType::BinaryView);
        let views = table.fields().iter().filter(|field| is_view(field.data_type()));
        Self(Arc::new(views.map(|field| field.name().clone()).collect()))
    }

    pub(super) fn strings(&self, column: &ColumnChunkMetaData) -> Strings {
        match column.column_path().parts() {
            [name] if self.0.contains(name) => Strings::Views,
            _ => Strings::Copies,
        }
    }
}

pub(super) fn chunk_range(column: &ColumnChunkMetaData) -> Range<u64> {
    let (start, bytes) = column.byte_range();
    start..start + bytes
}

/// The pages of a chunk, or the reason why they cannot be made out: it is damaged or encrypted.
pub(super) type Surveyed = ParquetResult<ChunkPages>;

/// Surveys the pages in `ranges`, whose `contents` have been fetched.
pub(super) async fn survey_fetched(
    column: &ColumnChunkMetaData,
    layouts: &Layouts,
    ranges: &[Range<u64>],
    contents: &[Bytes],
) -> Result<Surveyed> {
    let mut survey = Survey::new(column, layouts.strings(column), ranges);
    while let Some(request) = survey.request() {
        let at = ranges.partition_point(|range| range.end <= request.range.start);
        let bytes = ranges.get(at).zip(contents.get(at));
        let bytes = bytes.and_then(|(range, bytes)| part(range.start, bytes, &request.range));
        if let Err(problem) = serve(&mut survey, bytes, request.working_bytes).await? {
            return Ok(Err(problem));
        }
    }
    Ok(Ok(survey.finish()))
}

/// Surveys a whole chunk, of which it holds one slab at a time.
pub(super) async fn survey_stored(
    column: &ColumnChunkMetaData,
    layouts: &Layouts,
    reader: &mut Reader,
    budget: Budget,
) -> Result<Surveyed> {
    let mut survey = Survey::of_whole(column, layouts.strings(column));
    let (end, slab_bytes) = (chunk_range(column).end, budget.batch_bytes().min(MOST_SLAB_BYTES));
    let (mut start, mut slab) = (0, Bytes::new());
    while let Some(request) = survey.request() {
        if part(start, &slab, &request.range).is_none() {
            (start, slab) = (request.range.start, Bytes::new());
            let range = start..request.range.end.max(end.min(start + slab_bytes as u64));
            slab = reader.get_byte_ranges(Vec::from([range])).await?.pop().unwrap_or(slab);
        }
        let bytes = part(start, &slab, &request.range);
        if let Err(problem) = serve(&mut survey, bytes, request.working_bytes).await? {
            return Ok(Err(problem));
        }
    }
    Ok(Ok(survey.finish()))
}

async fn serve(
    survey: &mut Survey,
    bytes: Option<Bytes>,
    working_bytes: usize,
) -> Result<ParquetResult<()>> {
    let _room = if working_bytes > 0 { reserve(working_bytes).await? } else { None };
    let bytes = bytes.ok_or_else(|| ParquetError::EOF("a page is past the file's end".to_owned()));
    Ok(bytes.and_then(|bytes| survey.push(bytes)))
}

/// The `wanted` range of a file, if it is among `bytes`, which are from `start` on.
fn part(start: u64, bytes: &Bytes, wanted: &Range<u64>) -> Option<Bytes> {
    let range = wanted.start.checked_sub(start)? as usize..(wanted.end - start) as usize;
    (range.end <= bytes.len()).then(|| bytes.slice(range))
}
