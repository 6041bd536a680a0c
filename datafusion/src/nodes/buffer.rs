//! Batches that are kept to be read again, with no driver to revoke them.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::{SpillFile, TaskContext};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use memweir::spill::SpillQuota;

use crate::query::Query;
use crate::version::write_spill_file;

/// A buffer keeps 1/N of the ceiling in memory.
const BUFFER_SHARE: usize = 16;

/// What a column takes besides its buffers, which is most of a batch of a few rows.
const ARRAY_BYTES: usize = 256;

/// The most that state may take that cannot be revoked: 1/`share` of the query's ceiling. There is no
/// such bound if the query has nowhere to spill.
pub(crate) fn most_held_bytes(context: &TaskContext, share: usize) -> usize {
    let task = Query::of(context).and_then(|query| query.task().ok());
    let quota = task.as_ref().and_then(|task| task.spill_quota::<SpillQuota>());
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(bytes) if quota.is_some_and(|it| it.space().has_directory()) => {
            bytes / share
        }
        _ => usize::MAX,
    }
}

/// The batches in `files`, and then those in memory.
pub(crate) struct BatchBuffer {
    files: Vec<Arc<dyn SpillFile>>,
    batches: Vec<RecordBatch>,
    memory: MemoryReservation,
    most_bytes: usize,
    spill: SpillManager,
}

impl BatchBuffer {
    /// `consumer` is its name in the memory pool.
    pub(crate) fn new(consumer: &str, schema: SchemaRef, context: &TaskContext) -> Self {
        let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        Self {
            files: Vec::new(),
            batches: Vec::new(),
            memory: MemoryConsumer::new(consumer)
                .with_can_spill(true)
                .register(context.memory_pool()),
            most_bytes: most_held_bytes(context, BUFFER_SHARE),
            spill: SpillManager::new(context.runtime_env(), metrics, schema),
        }
    }

    /// Returns all batches so far, and starts again with none.
    pub(crate) fn take(&mut self) -> Self {
        Self {
            files: std::mem::take(&mut self.files),
            batches: std::mem::take(&mut self.batches),
            memory: self.memory.take(),
            most_bytes: self.most_bytes,
            spill: self.spill.clone(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_empty() && self.batches.is_empty()
    }

    /// If `batch` does not fit, it goes to a new file with all that are in memory.
    pub(crate) async fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let bytes = get_record_batch_memory_size(&batch) + ARRAY_BYTES * (batch.num_columns() + 1);
        self.batches.push(batch);
        if self.memory.size() + bytes <= self.most_bytes && self.memory.try_grow(bytes).is_ok() {
            return Ok(());
        }
        let (name, batches) = (self.memory.consumer().name(), std::mem::take(&mut self.batches));
        self.files.extend(write_spill_file(&self.spill, name, batches).await?);
        self.memory.free();
        Ok(())
    }

    /// All batches, in the order that they came.
    pub(crate) fn replay(self: Arc<Self>) -> impl Stream<Item = Result<RecordBatch>> + Send {
        let spill = self.spill.clone();
        let files = stream::iter(self.files.clone())
            .map(move |file| spill.read_spill_as_stream_unbuffered(file, None));
        let last = (0..self.batches.len()).map(move |at| Ok(self.batches[at].clone()));
        files.try_flatten().chain(stream::iter(last))
    }
}
