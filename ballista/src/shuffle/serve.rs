//! Ballista's Flight service, with memory reserved for each answer.
//!
//! Ballista sends a file in blocks of several MiB, which stay for as long as the reader is slow. So
//! those requests are answered here, with the same bytes in smaller chunks.

use std::io::{self, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, PollInfo,
    SchemaResult, Ticket,
};
use async_trait::async_trait;
use ballista_core::execution_plans::create_shuffle_path;
use ballista_core::execution_plans::sort_shuffle::{ShuffleIndex, get_index_path};
use ballista_core::serde::decode_protobuf;
use ballista_core::serde::scheduler::{Action as Fetch, ShuffleFileKind, ShuffleLayout};
use ballista_core::utils::create_grpc_server;
use ballista_executor::ArrowFlightServerProvider;
use ballista_executor::executor_process::ExecutorProcessConfig;
use ballista_executor::flight_service::BallistaFlightService as Stock;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use memweir::{MemoryError, Runtime, Task, TaskKind};
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status, Streaming};

use crate::budget::CHUNK_BYTES;

/// A chunk is in the file's buffer, in the message, encoded, and in the connection's queue.
const COPYING_BYTES: usize = 4 * CHUNK_BYTES;

/// Without room for that, chunks are as small as a connection's own buffers. An answer must not wait for
/// others to end, since their readers may want this one first.
const LEAST_CHUNK_BYTES: usize = 16 << 10;

/// An answer in decoded batches holds a few of them, and their encoding.
const DECODING_BYTES: usize = 4 << 20;

/// Always held, so that a full executor still serves at speed.
const MINIMUM_BYTES: usize = 4 << 20;

pub(crate) async fn server(
    config: &ExecutorProcessConfig,
    runtime: &Runtime,
) -> Result<Arc<ArrowFlightServerProvider>, MemoryError> {
    let task = runtime.task(TaskKind::Global, "shuffle server").minimum(MINIMUM_BYTES);
    let task = task.start_async().await?;
    let (most_decoded, most_encoded) =
        (config.grpc_max_decoding_message_size, config.grpc_max_encoding_message_size);
    Ok(Arc::new(move |work_dir: String, address, mut shutdown, grpc| {
        let service = Service { stock: Stock::new(work_dir.clone()), work_dir, task: task.clone() };
        let service = FlightServiceServer::new(service)
            .max_decoding_message_size(most_decoded as usize)
            .max_encoding_message_size(most_encoded as usize);
        let server = create_grpc_server(&grpc).add_service(service);
        tokio::spawn(async move { Ok(server.serve_with_shutdown(address, shutdown.recv()).await?) })
    }))
}

struct Service {
    stock: Stock,
    work_dir: String,
    task: Task,
}

type Answers<T> = BoxStream<'static, Result<T, Status>>;
type Reply<T> = Result<Response<T>, Status>;

impl Service {
    /// The wait for memory comes after the reply's headers, which have a deadline.
    fn decoded<T: 'static>(
        &self,
        answers: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Reply<Answers<T>> {
        let room = self.task.reserve(DECODING_BYTES);
        let room = room.map_err(|refusal| Status::resource_exhausted(refusal.to_string()));
        let answers = room.map_ok(|room| answers.inspect(move |_| _ = &room));
        Ok(Response::new(answers.try_flatten_stream().boxed()))
    }

    /// The file and its bytes that `action` asks for, if that is all of one partition.
    fn partition(&self, action: &Action) -> Option<(PathBuf, Vec<Range<u64>>)> {
        let Fetch::FetchPartition {
            job_id,
            stage_id,
            partition_id,
            file_id,
            layout,
            file_kind,
            byte_ranges,
            ..
        } = decode_protobuf(&action.body).ok()?;
        let is_whole = file_kind == ShuffleFileKind::Data && byte_ranges.is_empty();
        if action.r#type != "IO_BLOCK_TRANSPORT" || !is_whole {
            return None;
        }
        let is_sorted = layout == ShuffleLayout::Sort;
        let path = create_shuffle_path(
            &self.work_dir,
            &job_id,
            stage_id,
            partition_id,
            file_id,
            is_sorted,
        );
        let path = path.ok()?;
        if !is_sorted {
            let whole = 0..path.metadata().ok()?.len();
            return Some((path, vec![whole]));
        }
        let index = ShuffleIndex::read_from_file(&get_index_path(&path)).ok()?;
        let (start, end) = (partition_id < index.partition_count())
            .then(|| index.get_partition_range(partition_id))?;
        Some((path, vec![0..index.header_end_offset() as u64, start as u64..end as u64]))
    }
}

async fn chunks(
    path: impl AsRef<Path>,
    range: Range<u64>,
    chunk_bytes: usize,
) -> io::Result<impl Stream<Item = io::Result<arrow_flight::Result>>> {
    let (mut file, bytes) =
        (tokio::fs::File::open(path).await?, range.end.saturating_sub(range.start));
    file.seek(SeekFrom::Start(range.start)).await?;
    let chunks =
        ReaderStream::with_capacity(file.take(bytes), chunk_bytes.min(bytes as usize).max(1));
    Ok(chunks.map_ok(|body| arrow_flight::Result { body }))
}

#[async_trait]
impl FlightService for Service {
    type DoActionStream = Answers<arrow_flight::Result>;
    type DoGetStream = Answers<FlightData>;
    type DoExchangeStream = <Stock as FlightService>::DoExchangeStream;
    type DoPutStream = <Stock as FlightService>::DoPutStream;
    type HandshakeStream = <Stock as FlightService>::HandshakeStream;
    type ListActionsStream = <Stock as FlightService>::ListActionsStream;
    type ListFlightsStream = <Stock as FlightService>::ListFlightsStream;

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        // Ballista also words the error for a file that is missing.
        let Some((path, ranges)) = self.partition(request.get_ref()) else {
            return self.decoded(self.stock.do_action(request).await?.into_inner());
        };
        let room = self.task.try_reserve(COPYING_BYTES).ok();
        let chunk_bytes = if room.is_some() { CHUNK_BYTES } else { LEAST_CHUNK_BYTES };
        let chunks =
            stream::iter(ranges).then(move |range| chunks(path.clone(), range, chunk_bytes));
        let answers = chunks.try_flatten().map_err(Status::from);
        Ok(Response::new(answers.inspect(move |_| _ = &room).boxed()))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Self::DoGetStream> {
        self.decoded(self.stock.do_get(request).await?.into_inner())
    }

    async fn do_exchange(
        &self,
        it: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        self.stock.do_exchange(it).await
    }

    async fn do_put(&self, it: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        self.stock.do_put(it).await
    }

    async fn get_flight_info(&self, it: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        self.stock.get_flight_info(it).await
    }

    async fn get_schema(&self, it: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        self.stock.get_schema(it).await
    }

    async fn handshake(
        &self,
        it: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        self.stock.handshake(it).await
    }

    async fn list_actions(&self, it: Request<Empty>) -> Reply<Self::ListActionsStream> {
        self.stock.list_actions(it).await
    }

    async fn list_flights(&self, it: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        self.stock.list_flights(it).await
    }

    async fn poll_flight_info(&self, it: Request<FlightDescriptor>) -> Reply<PollInfo> {
        self.stock.poll_flight_info(it).await
    }
}
