//! Wraps each object store, so that a scan reserves the byte ranges that it fetches, no Parquet footer
//! is decoded that cannot fit, and a query that waits for the store does not count as deadlocked.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
    Result, UploadPart,
};
use futures::FutureExt;
use futures::stream::BoxStream;
use memweir::limits::Reservation;
use memweir::{MemTracker, Runtime, carry_scope};
use memweir_operators::parquet::{decoded_footer_bytes, footer_range};
use url::Url;

use crate::tracer::busy_worker;

/// A shorter footer takes a few MiB at most once it is decoded.
const LONG_FOOTER_BYTES: usize = 256 << 10;

type Store = Arc<dyn ObjectStore>;

#[derive(Debug)]
pub(crate) struct ReservingRegistry(Arc<dyn ObjectStoreRegistry>, Runtime);

impl ReservingRegistry {
    pub(crate) fn around(
        registry: &Arc<dyn ObjectStoreRegistry>,
        runtime: &Runtime,
    ) -> Arc<dyn ObjectStoreRegistry> {
        Arc::new(Self(Arc::clone(registry), runtime.clone()))
    }
}

impl ObjectStoreRegistry for ReservingRegistry {
    fn register_store(&self, url: &Url, store: Store) -> Option<Store> {
        self.0.register_store(url, store)
    }

    fn deregister_store(&self, url: &Url) -> datafusion::common::Result<Store> {
        self.0.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> datafusion::common::Result<Store> {
        let store = self.0.get_store(url)?;
        Ok(Arc::new(ReservingStore {
            store,
            is_local: url.scheme() == "file",
            runtime: self.1.clone(),
        }))
    }
}

#[derive(Debug)]
struct ReservingStore {
    store: Store,
    is_local: bool,
    runtime: Runtime,
}

impl fmt::Display for ReservingStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

fn failure(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Generic { store: "memweir", source: source.into() }
}

/// Unlike `read_exact`, this needs no zeroed buffer.
fn read(mut file: &File, range: &Range<u64>) -> io::Result<Bytes> {
    let length = range.end - range.start;
    let mut bytes = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(range.start))?;
    match file.take(length).read_to_end(&mut bytes)? as u64 == length {
        true => Ok(bytes.into()),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

fn while_busy<F: Future>(io: F) -> impl Future<Output = F::Output> {
    let busy = busy_worker();
    io.inspect(move |_| drop(busy))
}

/// Keeps the query busy while parts upload. Each frees its buffer when sent, which may be the
/// memory that the query waits for.
#[derive(Debug)]
struct Upload(Box<dyn MultipartUpload>);

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, data: PutPayload) -> UploadPart {
        while_busy(self.0.put_part(data)).boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        while_busy(self.0.complete()).await
    }

    async fn abort(&mut self) -> Result<()> {
        self.0.abort().await
    }
}

impl ReservingStore {
    async fn fetch(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let Some(tracker) = MemTracker::current() else {
            return self.store.get_ranges(location, ranges).await;
        };
        let lengths = ranges.iter().map(|range| range.end.saturating_sub(range.start));
        let bytes = lengths.fold(0, u64::saturating_add);
        let _reservation = tracker.reserve(bytes as usize).await.map_err(failure)?;
        let busy = tracker.worker();

        // The local store would allocate on a thread outside the query's scope, so read the file
        // here.
        if self.is_local
            && let GetResult { payload: GetResultPayload::File(file, _), meta, .. } =
                self.store.get_opts(location, GetOptions::default()).await?
            && ranges.iter().all(|range| range.start <= range.end && range.end <= meta.size)
        {
            let (ranges, location) = (ranges.to_vec(), location.clone());
            let read_all = move || {
                let _busy = busy;
                let contents: Result<_, _> =
                    ranges.iter().map(|range| read(&file, range)).collect();
                contents.map_err(|error| failure(format!("cannot read {location}: {error}")))
            };
            return tokio::task::spawn_blocking(carry_scope(read_all)).await.map_err(failure)?;
        }
        self.store.get_ranges(location, ranges).await
    }

    /// If `end` is the end of a Parquet file, its footer is decoded next, all at once. In a query that
    /// is reserved for as long as `end` lives. A planner has no query, so it starts one to make the room.
    async fn make_room_for_footer(
        &self,
        file: &Path,
        end: &mut Bytes,
        file_bytes: u64,
    ) -> Result<()> {
        let Some(footer) = footer_range(end, file_bytes) else { return Ok(()) };
        let footer_bytes = (footer.end - footer.start) as usize;
        let (mut start_bytes, mut decoded_bytes) = (LONG_FOOTER_BYTES / 4, None);
        while decoded_bytes.is_none() && LONG_FOOTER_BYTES.max(start_bytes) < footer_bytes {
            start_bytes = footer_bytes.min(4 * start_bytes);
            let start = footer.start..footer.start + start_bytes as u64;
            let start = self.fetch(file, std::slice::from_ref(&start)).await?;
            decoded_bytes =
                start.first().and_then(|start| decoded_footer_bytes(start, footer_bytes));
        }
        let Some(bytes) = decoded_bytes.map(|bytes| bytes.saturating_add(footer_bytes)) else {
            return Ok(());
        };
        if let Some(tracker) = MemTracker::current() {
            let _room = tracker.reserve(bytes).await.map_err(failure)?;
            *end = Bytes::from_owner(Reserved { bytes: end.clone(), _room });
            return Ok(());
        }
        let task = self.runtime.query(format!("decoding the footer of {file}")).start_async();
        let task = task.await.map_err(failure)?;
        task.reserve(bytes).await.map(drop).map_err(failure)
    }
}

struct Reserved {
    bytes: Bytes,
    _room: Reservation,
}

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[async_trait]
impl ObjectStore for ReservingStore {
    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let mut contents = self.fetch(location, ranges).await?;
        if let ([range], [end]) = (ranges, &mut contents[..]) {
            self.make_room_for_footer(location, end, range.end).await?;
        }
        Ok(contents)
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        while_busy(self.store.get_opts(location, options)).await
    }

    async fn put_opts(
        &self,
        to: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        while_busy(self.store.put_opts(to, data, options)).await
    }

    async fn put_multipart_opts(
        &self,
        to: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Ok(Box::new(Upload(while_busy(self.store.put_multipart_opts(to, options)).await?)))
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.store.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.store.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.store.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.store.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.store.rename_opts(from, to, options).await
    }
}
