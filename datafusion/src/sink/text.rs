//! A sink for CSV and JSON. DataFusion's lets 100 batches of each file wait for a slow store.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::parsers::CompressionTypeVariant;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::write::demux::DemuxedStreamReceiver;
use datafusion::datasource::file_format::write::{BatchSerializer, ObjectWriterBuilder};
use datafusion::datasource::physical_plan::{FileSink, FileSinkConfig};
use datafusion::datasource::sink::DataSink;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::object_store::ObjectStore;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::Receiver;

use super::budget::Needs;
use crate::version::file_writer;

/// How many batches of a file are serialized at once.
const SERIALIZERS: usize = 4;

pub(super) struct TextSink {
    pub(super) config: FileSinkConfig,
    pub(super) serializer: Arc<dyn BatchSerializer>,
    pub(super) compression: FileCompressionType,
    pub(super) compression_level: Option<u32>,
}

impl TextSink {
    pub(super) fn needs(&self) -> Needs {
        // At each codec's default level.
        let compressor_mib = match self.compression.get_variant() {
            CompressionTypeVariant::UNCOMPRESSED => 0,
            CompressionTypeVariant::GZIP => 1,
            CompressionTypeVariant::ZSTD => 4,
            CompressionTypeVariant::BZIP2 => 8,
            CompressionTypeVariant::XZ => 94,
        };
        Needs { share: 12, least_bytes: 512 << 10, compressor_bytes: compressor_mib << 20 }
    }
}

impl fmt::Debug for TextSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TextSink")
    }
}

impl DisplayAs for TextSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl DataSink for TextSink {
    fn schema(&self) -> &SchemaRef {
        self.config.output_schema()
    }

    async fn write_all(
        &self,
        input: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        FileSink::write_all(self, input, context).await
    }
}

#[async_trait]
impl FileSink for TextSink {
    fn config(&self) -> &FileSinkConfig {
        &self.config
    }

    async fn spawn_writer_tasks_and_join(
        &self,
        context: &Arc<TaskContext>,
        demultiplexer: SpawnedTask<Result<()>>,
        mut files: DemuxedStreamReceiver,
        store: Arc<dyn ObjectStore>,
    ) -> Result<u64> {
        let buffer_bytes =
            context.session_config().options().execution.objectstore_writer_buffer_size;
        let (mut writers, mut rows) = (Vec::new(), 0);
        while let Some((file, batches)) = files.recv().await {
            let writer = file_writer(file, |path| {
                ObjectWriterBuilder::new(self.compression, path, Arc::clone(&store))
                    .with_buffer_size(Some(buffer_bytes))
                    .with_compression_level(self.compression_level)
            });
            let writer = writer.build()?;
            writers.push(SpawnedTask::spawn(write(batches, Arc::clone(&self.serializer), writer)));
        }
        // A writer that fails makes the demultiplexer fail too, so the writers have the cause.
        for writer in writers {
            rows += join(writer).await?;
        }
        join(demultiplexer).await.map(|()| rows)
    }
}

async fn write(
    mut batches: Receiver<RecordBatch>,
    serializer: Arc<dyn BatchSerializer>,
    mut writer: Box<dyn AsyncWrite + Send + Unpin>,
) -> Result<u64> {
    let texts =
        stream::poll_fn(move |cx| batches.poll_recv(cx)).enumerate().map(move |(at, batch)| {
            let (serializer, rows) = (Arc::clone(&serializer), batch.num_rows() as u64);
            join(SpawnedTask::spawn(
                async move { Ok((serializer.serialize(batch, at == 0)?, rows)) },
            ))
        });
    let (mut texts, mut total_rows) = (texts.buffered(SERIALIZERS), 0);
    while let Some((text, rows)) = texts.try_next().await? {
        writer.write_all(&text).await?;
        total_rows += rows;
    }
    writer.shutdown().await?;
    Ok(total_rows)
}

async fn join<T: Send + 'static>(task: SpawnedTask<Result<T>>) -> Result<T> {
    task.join_unwind().await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
}
