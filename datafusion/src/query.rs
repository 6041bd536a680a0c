//! One execution of a plan, as its nodes see it.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnv;
use memweir::spill::{Latch, LatchGuard, OperatorContext, Stage};
use memweir::{Lock, MemoryError, Reservation, Task, TaskOutcome, untracked};
use memweir_operators::Resources;

use crate::error::to_datafusion;
use crate::exec::Run;
use crate::handout::Handout;
use crate::pool::QueryPool;
use crate::sizing::Sizing;
use crate::spill_file::SpillFiles;
use crate::tracked::NodeName;

/// Nodes find it in their `TaskContext`. DataFusion may keep that for as long as the host keeps the
/// plan, so what must not outlive the query is let go of in [`end`](Self::end), and not on drop.
#[derive(Debug)]
pub(crate) struct Query {
    pub(crate) pool: Arc<QueryPool>,
    pub(crate) resources: Resources,
    /// Opens when the query has ended.
    pub(crate) ended: Latch,
    live: Lock<Option<Live>>,
}

/// Fields drop in order, so drivers are told to stop before anything is taken from them.
#[derive(Debug)]
struct Live {
    _running: LatchGuard,
    runs: HashMap<u64, Handout<Arc<Run>>>,
    stages: HashMap<u64, Stage>,
    _workspace: Reservation,
    task: Task,
}

impl Query {
    /// Returns the query, and the context that its nodes are executed in.
    pub(crate) async fn begin(
        task: Task,
        sizing: Sizing,
        host: &TaskContext,
    ) -> Result<(Arc<Self>, Arc<TaskContext>)> {
        let (files, _workspace) = SpillFiles::new(&task).await.map_err(to_datafusion)?;
        let disk = match task.spill_enabled() {
            true => DiskManagerMode::Custom(Arc::new(files)),
            false => DiskManagerMode::Disabled,
        };
        let (pool, ended) = (Arc::new(QueryPool::new(&task, sizing)), Latch::new());
        let environment = RuntimeEnv {
            memory_pool: Arc::clone(&pool) as _,
            disk_manager: Arc::new(DiskManagerBuilder::default().with_mode(disk).build()?),
            ..RuntimeEnv::clone(&host.runtime_env())
        };
        let (runs, stages) = Default::default();
        let live =
            Lock::new(Some(Live { _running: ended.guard(), runs, stages, _workspace, task }));
        let query = Arc::new(Self { pool, resources: sizing.resources, ended, live });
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
        self.while_live(|live| live.task.failure())?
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
                stages.entry(node.key).or_insert_with(|| task.stage(&node.label)).context()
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

    /// Stops whatever still runs. The task ends once its drivers have.
    pub(crate) fn end(&self, failure: Option<(TaskOutcome, String)>) {
        let live = self.live.lock().take();
        if let (Some(live), Some((outcome, why))) = (&live, failure) {
            live.task.cancel_as(outcome, why);
        }
    }
}
