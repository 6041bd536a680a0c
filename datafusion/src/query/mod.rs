//! The memweir query that a plan runs in, as the plan's nodes see it.
//!
//! A [`Query`] owns the task, the memory pool of DataFusion's operators, and the running fragments
//! of memweir's. Nothing here knows the types of the plan's nodes.

mod fragment;
mod holders;
mod pool;
mod recall;
mod sizing;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::task::Poll;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::disk_manager::DiskManagerMode;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use fragment::PartitionHandles;
pub(crate) use fragment::RunningFragment;
use futures::{Stream, StreamExt};
pub(crate) use holders::Holders;
use memweir::history::TaskOutcome;
use memweir::limits::Reservation;
use memweir::spill::{Latch, LatchGuard, OperatorContext, Stage};
use memweir::{Lock, MemoryError, Task, untracked};
use memweir_operators::Resources;
pub(crate) use pool::BROADCAST_CONSUMER;
use pool::QueryPool;
use recall::LatestRecall;
pub(crate) use recall::Recall;
pub(crate) use sizing::{Sizing, most_partitions};
use tokio::sync::Semaphore;

use crate::error::to_datafusion;
use crate::storage::{SpillFiles, SpillLocation, disk_manager_in_mode};

/// Identifies a node of a plan.
#[derive(Clone, Debug)]
pub(crate) struct NodeId {
    /// Unique in the process.
    key: u64,
    /// The label of the node's tracker, such as `SortExec #3`.
    pub(crate) label: String,
}

impl NodeId {
    pub(crate) fn new(label: impl Into<String>) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self { key: NEXT_KEY.fetch_add(1, Ordering::Relaxed), label: label.into() }
    }
}

/// True until two executions of a plan overlap. After that, neither may publish a join's dynamic
/// filter: they share it, and their keys may differ, as with sampled input. Hold the lock while
/// publishing.
pub(crate) type IsExclusive = Arc<Lock<bool>>;

/// Nodes find the query in their `TaskContext`. DataFusion may keep that context for as long as the
/// host keeps the plan, so resources are released in [`end`](Self::end) and not on drop.
#[derive(Debug)]
pub(crate) struct Query {
    pub(crate) pool: Arc<QueryPool>,
    pub(crate) resources: Resources,
    pub(crate) holders: Arc<Holders>,
    /// Opens when the query has ended.
    pub(crate) ended: Latch,
    pub(crate) is_exclusive: IsExclusive,
    /// How many streams of nodes have been created and not read to their end.
    unfinished_streams: AtomicUsize,
    live: Lock<Option<Live>>,
}

/// The state that `end` releases. Fields drop in order, so drivers are told to stop before they
/// lose anything.
#[derive(Debug)]
struct Live {
    _running: LatchGuard,
    fragments: HashMap<u64, PartitionHandles>,
    start_permits: HashMap<u64, Arc<Semaphore>>,
    stages: HashMap<u64, Stage>,
    recall: LatestRecall,
    _workspace: Reservation,
    task: Task,
}

impl Query {
    /// Returns the query, and the context that its nodes are executed in.
    pub(crate) async fn begin(
        task: Task,
        sizing: Sizing,
        holders: Holders,
        location: &SpillLocation,
        host: &TaskContext,
        environment: RuntimeEnv,
        is_exclusive: IsExclusive,
    ) -> Result<(Arc<Self>, Arc<TaskContext>)> {
        let (files, _workspace) = SpillFiles::new(&task).await.map_err(to_datafusion)?;
        let host_disk = Arc::clone(&host.runtime_env().disk_manager);
        let disk_manager = match (location, task.spill_enabled()) {
            (SpillLocation::Factory, _) => host_disk,
            (_, true) => {
                disk_manager_in_mode(&host_disk, DiskManagerMode::Custom(Arc::new(files)))?
            }
            (_, false) => disk_manager_in_mode(&host_disk, DiskManagerMode::Disabled)?,
        };
        let (holders, host_pool) = (Arc::new(holders), Arc::clone(host.memory_pool()));
        let pool = Arc::new(QueryPool::new(&task, sizing, host_pool, Arc::clone(&holders)));
        let environment =
            RuntimeEnv { memory_pool: Arc::clone(&pool) as _, disk_manager, ..environment };
        let (ended, resources) = (Latch::new(), sizing.resources);
        let (fragments, start_permits, stages, recall, unfinished_streams) = Default::default();
        let live = Live {
            _running: ended.guard(),
            fragments,
            start_permits,
            stages,
            recall,
            _workspace,
            task,
        };
        let live = Lock::new(Some(live));
        let query = Arc::new(Self {
            pool,
            resources,
            holders,
            ended,
            is_exclusive,
            unfinished_streams,
            live,
        });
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
        match self.while_live(|live| memweir::Error::of(&live.task))? {
            Some(memweir::Error::Memory(error)) => Err(self.holders.exhausted(&error)),
            error => error.map(to_datafusion).map_or(Ok(()), Err),
        }
    }

    /// The error to report for `refusal`. If the query has already failed, that failure is the
    /// cause.
    pub(crate) fn explain(&self, refusal: MemoryError) -> DataFusionError {
        self.check().err().unwrap_or_else(|| self.holders.exhausted(&refusal))
    }

    /// The tracker and counters of one partition of one of DataFusion's nodes.
    pub(crate) fn operator_context(&self, node: &NodeId) -> Result<OperatorContext> {
        self.while_live(|Live { stages, task, .. }| {
            untracked(|| {
                OperatorContext::new(
                    stages.entry(node.key).or_insert_with(|| task.stage(&node.label)),
                )
            })
        })
    }

    /// The running fragment that serves `partition` of `node`. Calls `start` if there is none.
    pub(crate) fn fragment(
        &self,
        node: &NodeId,
        partition: usize,
        partitions: usize,
        start: impl FnOnce() -> Result<Arc<RunningFragment>>,
    ) -> Result<Arc<RunningFragment>> {
        self.while_live(|live| {
            untracked(|| live.fragments.entry(node.key).or_default())
                .take(partition, partitions, start)
        })?
    }

    /// Lets go of the fragment of a node that will not be executed again.
    pub(crate) fn forget_fragment(&self, node: &NodeId) {
        drop(self.while_live(|live| {
            live.start_permits.remove(&node.key);
            live.fragments.remove(&node.key)
        }));
    }

    /// Bounds how many partitions of a partition-wise `node` start at once, to as many as the
    /// query's minimum covers.
    pub(crate) fn start_permits(&self, node: &NodeId) -> Result<Arc<Semaphore>> {
        let permits = || Arc::new(Semaphore::new(self.resources.drivers()));
        self.while_live(|live| {
            untracked(|| Arc::clone(live.start_permits.entry(node.key).or_insert_with(permits)))
        })
    }

    /// Counts `stream` as unfinished until it has been read to its end.
    pub(crate) fn count_until_finished(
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

    /// Stops all drivers. The task ends when they have stopped.
    pub(crate) fn end(&self, failure: Option<(TaskOutcome, String)>) {
        let live = self.live.lock().take();
        if let (Some(live), Some((outcome, why))) = (&live, failure) {
            live.task.cancel_as(outcome, why);
        }
    }
}
