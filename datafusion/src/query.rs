//! The memweir query that a plan runs in, as its nodes see it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::disk_manager::DiskManagerMode;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, StreamExt};
use memweir::history::TaskOutcome;
use memweir::limits::Reservation;
use memweir::spill::{Latch, LatchGuard, OperatorContext, Stage};
use memweir::{Lock, MemoryError, Task, untracked};
use memweir_operators::Resources;
use tokio::sync::Semaphore;

use crate::disk::{self, SpillPlace};
use crate::error::to_datafusion;
use crate::exec::{Handout, Run};
use crate::pool::QueryPool;
use crate::sizing::Sizing;
use crate::spill_file::SpillFiles;
use crate::tracked::NodeName;

/// True until two executions of a plan overlap. Their joins may have other keys, as when those are
/// sampled, and then neither may fill in the dynamic filter that they share. Hold it while doing so.
pub(crate) type IsAlone = Arc<Lock<bool>>;

/// Nodes find it in their `TaskContext`. DataFusion may keep that for as long as the host keeps the
/// plan, so what must not outlive the query is let go of in [`end`](Self::end), and not on drop.
#[derive(Debug)]
pub(crate) struct Query {
    pub(crate) pool: Arc<QueryPool>,
    pub(crate) resources: Resources,
    /// Opens when the query has ended.
    pub(crate) ended: Latch,
    pub(crate) is_alone: IsAlone,
    /// Streams of nodes that have been executed, and not read to their end.
    unfinished_streams: AtomicUsize,
    live: Lock<Option<Live>>,
}

/// Fields drop in order, so drivers are told to stop before anything is taken from them.
#[derive(Debug)]
struct Live {
    _running: LatchGuard,
    runs: HashMap<u64, Handout<Arc<Run>>>,
    starts: HashMap<u64, Arc<Semaphore>>,
    stages: HashMap<u64, Stage>,
    _workspace: Reservation,
    task: Task,
}

impl Query {
    /// Returns the query, and the context that its nodes are executed in.
    pub(crate) async fn begin(
        task: Task,
        sizing: Sizing,
        place: &SpillPlace,
        host: &TaskContext,
        is_alone: IsAlone,
    ) -> Result<(Arc<Self>, Arc<TaskContext>)> {
        let (files, _workspace) = SpillFiles::new(&task).await.map_err(to_datafusion)?;
        let host_disk = Arc::clone(&host.runtime_env().disk_manager);
        let disk_manager = match (place, task.spill_enabled()) {
            (SpillPlace::Factory, _) => host_disk,
            (_, true) => disk::with_mode(&host_disk, DiskManagerMode::Custom(Arc::new(files)))?,
            (_, false) => disk::with_mode(&host_disk, DiskManagerMode::Disabled)?,
        };
        let pool = Arc::new(QueryPool::new(&task, sizing, Arc::clone(host.memory_pool())));
        let environment = RuntimeEnv {
            memory_pool: Arc::clone(&pool) as _,
            disk_manager,
            ..RuntimeEnv::clone(&host.runtime_env())
        };
        let (ended, resources) = (Latch::new(), sizing.resources);
        let (runs, starts, stages, unfinished_streams) = Default::default();
        let live = Live { _running: ended.guard(), runs, starts, stages, _workspace, task };
        let live = Lock::new(Some(live));
        let query = Arc::new(Self { pool, resources, ended, is_alone, unfinished_streams, live });
        let context = TaskContext::new(
            host.task_id(),
            host.session_id(),
            host.session_config().clone().with_extension(Arc::clone(&query)),
            host.scalar_functions().clone(),
            host.higher_order_functions().clone(),
            host.aggregate_functions().clone(),
            host.window_functions().clone(),
            Arc::new(environment),
        );
        Ok((query, Arc::new(context)))
    }

    pub(crate) fn of(context: &TaskContext) -> Option<Arc<Self>> {
        context.session_config().get_extension()
    }

    fn while_live<R>(&self, work: impl FnOnce(&mut Live) -> R) -> Result<R> {
        self.live
            .lock()
            .as_mut()
            .map(work)
            .ok_or_else(|| exec_datafusion_err!("the query has ended"))
    }

    pub(crate) fn task(&self) -> Result<Task> {
        self.while_live(|live| live.task.clone())
    }

    /// An error if the query has ended, failed or been cancelled.
    pub(crate) fn check(&self) -> Result<()> {
        self.while_live(|live| memweir::Error::of(&live.task))?
            .map_or(Ok(()), |error| Err(to_datafusion(error)))
    }

    /// The error behind a refusal, which may be only the echo of a failure elsewhere in the query.
    pub(crate) fn explain(&self, refusal: MemoryError) -> DataFusionError {
        self.check().err().unwrap_or_else(|| to_datafusion(refusal))
    }

    /// The tracker and counters of one partition of one of DataFusion's nodes.
    pub(crate) fn instance(&self, node: &NodeName) -> Result<OperatorContext> {
        self.while_live(|Live { stages, task, .. }| {
            untracked(|| {
                OperatorContext::new(
                    stages.entry(node.key).or_insert_with(|| task.stage(&node.label)),
                )
            })
        })
    }

    /// The run of one of memweir's nodes that `partition` is part of.
    pub(crate) fn run(
        &self,
        node: &NodeName,
        partition: usize,
        partitions: usize,
        begin: impl FnOnce() -> Result<Arc<Run>>,
    ) -> Result<Arc<Run>> {
        self.while_live(|live| {
            untracked(|| live.runs.entry(node.key).or_default()).take(partition, partitions, begin)
        })?
    }

    /// A permit for each partition of a partition-wise node that the query's minimum has room for.
    pub(crate) fn starts(&self, node: &NodeName) -> Result<Arc<Semaphore>> {
        let permits = || Arc::new(Semaphore::new(self.resources.drivers()));
        self.while_live(|live| {
            untracked(|| Arc::clone(live.starts.entry(node.key).or_insert_with(permits)))
        })
    }

    /// Counts `stream` as unfinished until it has been read to its end.
    pub(crate) fn watch(
        self: &Arc<Self>,
        schema: SchemaRef,
        stream: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
    ) -> SendableRecordBatchStream {
        self.unfinished_streams.fetch_add(1, Ordering::AcqRel);
        let mut query = Some(Arc::clone(self));
        let end = futures::stream::poll_fn(move |_| {
            query.take().map(|query| query.unfinished_streams.fetch_sub(1, Ordering::AcqRel));
            Poll::Ready(None)
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, stream.chain(end)))
    }

    pub(crate) fn has_unfinished_streams(&self) -> bool {
        self.unfinished_streams.load(Ordering::Acquire) > 0
    }

    /// Stops whatever still runs. The task ends once its drivers have.
    pub(crate) fn end(&self, failure: Option<(TaskOutcome, String)>) {
        let live = self.live.lock().take();
        if let (Some(live), Some((outcome, why))) = (&live, failure) {
            live.task.cancel_as(outcome, why);
        }
    }
}
