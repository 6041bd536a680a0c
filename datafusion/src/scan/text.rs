//! CSV and JSON, whose decoders keep the text of a batch until it has its number of rows.
//!
//! The decoder gets the file through a [`Meter`], which reserves for that text as it grows. If it
//! grows too long, the file is read again in smaller batches, and the rows that have been given
//! already are dropped. That happens a few times for a file at most.

use std::fmt;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err, not_impl_err};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{CsvSource, JsonSource};
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    self, CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memweir::Lock;
use memweir::limits::Reservation;

use super::budget::{Emitter, Partition, reserve};
use super::json_array::JsonArray;
use crate::error::naming_file;
use crate::version::reads_json_array;

/// The decoder gets the text in parts of at most this size.
const PART_BYTES: usize = 32 << 10;

/// What the decoder sets aside for each field of a batch before it reads any.
const FIELD_BYTES: usize = 16;

/// Each new attempt divides the batch size by this.
const SHRINKAGE: usize = 8;

pub(super) struct TextScan {
    partition: Partition,
    compression: FileCompressionType,
    is_array: bool,
}

impl TextScan {
    pub(super) fn can_read(partition: &Partition) -> bool {
        let source = &partition.config.file_source;
        source.is::<CsvSource>() || source.is::<JsonSource>()
    }

    pub(super) fn new(mut partition: Partition) -> Self {
        // The meter decompresses, in order to count the text.
        let plain = FileCompressionType::UNCOMPRESSED;
        let compression = std::mem::replace(&mut partition.config.file_compression_type, plain);
        // DataFusion's reader of arrays reads far ahead, so the meter turns an array into lines.
        let json = partition.config.file_source.downcast_ref::<JsonSource>();
        let array = json.filter(|json| reads_json_array(json, &partition.config)).cloned();
        let is_array = array.is_some();
        if let Some(array) = array {
            partition.config.file_source = Arc::new(array.with_newline_delimited(true));
        }
        Self { partition, compression, is_array }
    }

    pub(super) async fn read(&self, file: PartitionedFile, out: &mut Emitter) -> Result<()> {
        let Partition { config, store, budget, batch_rows, .. } = &self.partition;
        if self.is_array && file.range.is_some() {
            return not_impl_err!(
                "JSON array format does not support range-based file scanning. \
                 Disable repartition_file_scans or use newline-delimited JSON format."
            );
        }
        let row_bytes = FIELD_BYTES * config.file_schema().fields().len().max(1);
        let mut batch_rows = (budget.batch_bytes() / row_bytes).clamp(1, *batch_rows);
        let mut given_rows = 0;
        loop {
            let most_bytes = if batch_rows > 1 { 2 * budget.batch_bytes() } else { usize::MAX };
            let progress = Arc::new(Lock::new(Progress { most_bytes, ..Progress::default() }));
            let (store, &Self { compression, is_array, .. }) = (Arc::clone(store), self);
            let meter =
                Arc::new(Meter { store, compression, is_array, progress: Arc::clone(&progress) });
            let mut batches =
                self.partition.open(&*config.file_source, meter, file.clone(), batch_rows)?;
            let mut repeated_rows = given_rows;
            loop {
                let batch = match batches.try_next().await {
                    Ok(Some(batch)) => batch,
                    Ok(None) => return Ok(()),
                    Err(_) if progress.lock().text_bytes > most_bytes => break,
                    Err(error) => return Err(error),
                };
                *progress.lock() =
                    Progress { most_bytes, has_leftover: true, ..Progress::default() };
                let dropped_rows = repeated_rows.min(batch.num_rows());
                repeated_rows -= dropped_rows;
                given_rows += batch.num_rows() - dropped_rows;
                if dropped_rows < batch.num_rows() {
                    out.emit(batch.slice(dropped_rows, batch.num_rows() - dropped_rows)).await;
                }
            }
            batch_rows = batch_rows.div_ceil(SHRINKAGE);
        }
    }
}

#[derive(Debug, Default)]
struct Progress {
    /// The text that the decoder has got since its last batch.
    text_bytes: usize,
    most_bytes: usize,
    /// The decoder takes a part before each batch, though it may have text left. It gets an empty
    /// one, or with small batches the whole file would pile up.
    has_leftover: bool,
    room: Option<Reservation>,
}

/// The store as it is for one attempt at one file.
#[derive(Debug)]
struct Meter {
    store: Arc<dyn ObjectStore>,
    compression: FileCompressionType,
    is_array: bool,
    progress: Arc<Lock<Progress>>,
}

impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

fn failure(error: impl Into<DataFusionError>) -> object_store::Error {
    object_store::Error::Generic { store: "memweir", source: Box::new(error.into()) }
}

/// It reads a local file on this thread, as DataFusion does.
fn contents(
    payload: GetResultPayload,
    range: &Range<u64>,
    compression: FileCompressionType,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let mut file = match payload {
        GetResultPayload::Stream(parts) => {
            return compression.convert_stream(parts.err_into().boxed());
        }
        GetResultPayload::File(file, _) => file,
    };
    file.seek(SeekFrom::Start(range.start))?;
    // Unlike the decoders of streams, these go on after a file's first frame.
    let mut file = compression.convert_read(file.take(range.end - range.start))?;
    let next_part = move || {
        let mut part = Vec::with_capacity(PART_BYTES);
        let bytes = file.by_ref().take(PART_BYTES as u64).read_to_end(&mut part)?;
        Ok((bytes > 0).then(|| Bytes::from(part)))
    };
    Ok(stream::iter(std::iter::repeat_with(next_part).map_while(Result::transpose)).boxed())
}

struct Parts {
    text: BoxStream<'static, Result<Bytes>>,
    rest: Bytes,
    array: Option<JsonArray>,
    progress: Arc<Lock<Progress>>,
}

impl Parts {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>> {
        if std::mem::take(&mut self.progress.lock().has_leftover) {
            return Ok(Some((Bytes::new(), self)));
        }
        while self.rest.is_empty() {
            let Some(more) = self.text.try_next().await? else {
                return self.array.iter().try_for_each(JsonArray::finish).map(|()| None);
            };
            self.rest = more;
        }
        let mut part = self.rest.split_to(PART_BYTES.min(self.rest.len()));
        if let Some(array) = &mut self.array {
            part = array.lines_of(&part);
        }
        let text_bytes = {
            let progress = &mut *self.progress.lock();
            (progress.text_bytes, progress.room) = (progress.text_bytes + part.len(), None);
            Some(progress.text_bytes).filter(|&bytes| bytes <= progress.most_bytes)
        };
        let text_bytes =
            text_bytes.ok_or_else(|| internal_datafusion_err!("a batch is too long"))?;
        // The decoder's buffer may double, and is then copied to arrays.
        let room = reserve(2 * text_bytes).await?;
        self.progress.lock().room = room;
        Ok(Some((part, self)))
    }
}

#[async_trait]
impl ObjectStore for Meter {
    async fn get_opts(&self, file: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        let mut result = self.store.get_opts(file, options).await?;
        let empty = GetResultPayload::Stream(stream::empty().boxed());
        let payload = std::mem::replace(&mut result.payload, empty);
        let text = contents(payload, &result.range, self.compression);
        let (array, progress) =
            (self.is_array.then(JsonArray::default), Arc::clone(&self.progress));
        let parts = Parts {
            text: text.map_err(failure)?.fuse().boxed(),
            rest: Bytes::new(),
            array,
            progress,
        };
        let file = file.clone();
        let parts = stream::try_unfold(parts, Parts::next)
            .map_err(move |error| failure(naming_file(error, &file)))
            .fuse();
        result.payload = GetResultPayload::Stream(parts.boxed());
        Ok(result)
    }

    async fn put_opts(
        &self,
        to: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.store.put_opts(to, data, options).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.store.put_multipart_opts(to, options).await
    }

    fn delete_stream(
        &self,
        files: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        self.store.delete_stream(files)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.store.copy_opts(from, to, options).await
    }
}
