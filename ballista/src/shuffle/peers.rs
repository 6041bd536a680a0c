//! Connections to other executors, and the streams of their shuffle files.

use std::num::NonZeroUsize;
use std::time::Duration;

use ballista_core::client::BallistaClient;
use ballista_core::error::Result;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::scheduler::PartitionLocation;
use ballista_core::utils::GrpcClientConfig;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::SessionConfig;
use lru::LruCache;
use memweir::Lock;

const MOST_CONNECTIONS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Only the streams' own windows may fill. A full connection would let streams that wait in a merge
/// stop the one that it needs.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;

pub(crate) struct Peers(Lock<LruCache<Peer, BallistaClient>>);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Peer {
    host: String,
    port: u16,
    grpc: GrpcClientConfig,
}

impl Peers {
    pub(crate) fn new() -> Self {
        Self(Lock::new(LruCache::new(MOST_CONNECTIONS)))
    }

    /// The peer sends up to `window_bytes` ahead of the reader. Opening is retried as the session says.
    pub(super) async fn open(
        &self,
        location: &PartitionLocation,
        window_bytes: u32,
        session: &SessionConfig,
    ) -> Result<SendableRecordBatchStream> {
        let grpc = GrpcClientConfig::from(&session.ballista_config());
        let (retries, wait) =
            (grpc.io_retries_times, Duration::from_millis(grpc.io_retry_wait_time_ms));
        let peer = Peer {
            host: location.executor_meta.host.clone(),
            port: location.executor_meta.port,
            grpc: GrpcClientConfig { initial_stream_window_size: window_bytes, ..grpc },
        };
        for _ in 0..retries {
            match self.open_once(&peer, location, session).await {
                Ok(batches) => return Ok(batches),
                Err(_) => tokio::time::sleep(wait).await,
            }
        }
        self.open_once(&peer, location, session).await
    }

    async fn open_once(
        &self,
        peer: &Peer,
        location: &PartitionLocation,
        session: &SessionConfig,
    ) -> Result<SendableRecordBatchStream> {
        let known = self.0.lock().get(peer).cloned();
        let mut client = match known {
            Some(client) => client,
            None => peer.connect(session).await?,
        };
        let PartitionLocation { executor_meta, partition_id, file_id, .. } = location;
        // Decoded answers would wait for the peer's memory.
        let by_flight = false;
        let layout = location.layout();
        let batches = client
            .fetch_partition(&executor_meta.id, partition_id, *file_id, layout, by_flight)
            .await;
        match batches {
            Ok(_) => self.0.lock().put(peer.clone(), client),
            Err(_) => self.0.lock().pop(peer),
        };
        batches
    }
}

impl Peer {
    async fn connect(&self, session: &SessionConfig) -> Result<BallistaClient> {
        let (attempts, wait_ms) = (1, 0);
        BallistaClient::try_new(
            &self.host,
            self.port,
            self.grpc.max_message_size,
            self.grpc.use_tls,
            session.ballista_override_create_grpc_client_endpoint(),
            attempts,
            wait_ms,
            CONNECTION_WINDOW_BYTES,
            self.grpc.initial_stream_window_size,
        )
        .await
    }
}
