//! How large a substitute's batches are, and the stream that gives them.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext, TryEmitter, async_try_stream};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::metrics::{BaselineMetrics, RecordOutput};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use memweir::MemTracker;
use memweir::limits::Reservation;
use memweir_operators::batches::Coalescer;

use crate::Node;
use crate::error::to_datafusion;

/// A batch takes up to 1/N of its partition's share of the ceiling. Each node of a pipeline holds a
/// few.
const BATCH_SHARE: usize = 64;
const LEAST_BATCH_BYTES: usize = 64 << 10;
const MOST_BATCH_BYTES: usize = 16 << 20;

/// The memory that a node runs in.
#[derive(Clone)]
pub(crate) struct Scope {
    /// The node's tracker. There is none if a host executes a part of a plan outside any query.
    pub(crate) tracker: Option<MemTracker>,
    pub(crate) ceiling_bytes: usize,
    pub(crate) batch_rows: usize,
    pub(crate) batch_bytes: usize,
}

impl Scope {
    /// Call it from within the node's `execute`, or a poll of its stream.
    pub(crate) fn of(context: &TaskContext) -> Self {
        let ceiling_bytes = match context.memory_pool().memory_limit() {
            MemoryLimit::Finite(bytes) => bytes,
            _ => usize::MAX,
        };
        let config = context.session_config();
        let batch_bytes = ceiling_bytes / BATCH_SHARE / config.target_partitions().max(1);
        Self {
            tracker: MemTracker::current(),
            ceiling_bytes,
            batch_rows: config.batch_size(),
            batch_bytes: batch_bytes.clamp(LEAST_BATCH_BYTES, MOST_BATCH_BYTES),
        }
    }

    pub(crate) async fn reserve(&self, bytes: usize) -> Result<Option<Reservation>> {
        let Some(tracker) = &self.tracker else { return Ok(None) };
        tracker.reserve(bytes).await.map(Some).map_err(to_datafusion)
    }
}

/// Where a substitute sends its rows. It joins small batches, and applies the node's limit.
pub(super) struct Output {
    emitter: TryEmitter<RecordBatch, DataFusionError>,
    coalescer: Coalescer,
    /// The next input may never come, so no row may wait for it.
    is_unbounded: bool,
    pub(super) wanted_rows: usize,
    pub(super) metrics: BaselineMetrics,
}

impl Output {
    /// The stream of what `produce` sends for `node`.
    pub(super) fn stream<F: Future<Output = Result<Self>> + Send + 'static>(
        node: &Node,
        scope: &Scope,
        metrics: BaselineMetrics,
        produce: impl FnOnce(Self) -> F + Send + 'static,
    ) -> SendableRecordBatchStream {
        let coalescer = Coalescer::new(scope.batch_rows, scope.batch_bytes);
        let is_unbounded = node.boundedness().is_unbounded();
        let wanted_rows = node.fetch().unwrap_or(usize::MAX);
        let batches = async_try_stream(move |emitter| async move {
            let output = Self { emitter, coalescer, is_unbounded, wanted_rows, metrics };
            produce(output).await?.flush().await
        });
        Box::pin(RecordBatchStreamAdapter::new(node.schema(), batches))
    }

    pub(super) fn is_full(&self) -> bool {
        self.wanted_rows == 0
    }

    pub(super) async fn send(&mut self, mut batch: RecordBatch) -> Result<()> {
        if batch.num_rows() > self.wanted_rows {
            batch = batch.slice(0, self.wanted_rows);
        }
        self.wanted_rows -= batch.num_rows();
        for ready in self.coalescer.push(batch)? {
            self.emitter.emit(ready.record_output(&self.metrics)).await;
        }
        if self.is_unbounded { self.flush().await } else { Ok(()) }
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        if let Some(rest) = self.coalescer.flush()? {
            self.emitter.emit(rest.record_output(&self.metrics)).await;
        }
        Ok(())
    }
}
