//! Ballista's `ExecutionEngine`: each task that the scheduler sends becomes one memweir query.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::execution_plans::{
    OrderedRangeRepartitionExec, PartitionedBoundedWindowAggExec, PrefixMergeExec, RangeFilterExec,
    RuntimeStatsExec, ShuffleWriterExec, SortShuffleWriterExec, UnorderedRangeRepartitionExec,
};
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::{ShuffleWritePartition, TaskColumnStats};
use ballista_core::utils::collect_plan_metrics;
use ballista_executor::execution_engine::{ExecutionEngine, QueryStageExecutor};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, internal_err, not_impl_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;
use memweir::{Lock, Runtime};
use memweir_datafusion::{PlanNeeds, SessionMemory};

use crate::shuffle::{Destination, Peers, Reader, Written};
use crate::unions::{Slice, has_constant_branch, with_own_branches};
use crate::{Node, inputs, joins, shuffle};

#[derive(Clone)]
pub(crate) struct Engine {
    runtime: Runtime,
    executor_id: String,
    vcores: usize,
    peers: Arc<Peers>,
    /// Its caches serve all sessions, which would otherwise each fill their own. Its pool has no limit.
    shared: Arc<RuntimeEnv>,
}

impl Engine {
    pub(crate) fn new(runtime: &Runtime, executor_id: String, vcores: usize) -> Self {
        Self {
            runtime: runtime.clone(),
            executor_id,
            vcores,
            peers: Arc::new(Peers::new()),
            shared: Arc::default(),
        }
    }
}

impl ExecutionEngine for Engine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        writer: Node,
        work_dir: &str,
        _: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let is_known = writer.is::<ShuffleWriterExec>() || writer.is::<SortShuffleWriterExec>();
        if !is_known || writer.exists(|node| Ok(is_of_parallel_window(node)))? {
            return not_impl_err!(
                "a memweir executor cannot bound the memory of a shuffle by ranges; turn `{}` off",
                ballista_core::config::BALLISTA_PARALLEL_WINDOW_ENABLED
            );
        }
        let destination =
            Destination { job, stage, task, partitions, work_dir: work_dir.to_owned() };
        Ok(Arc::new(Task { engine: self.clone(), writer, destination, written: Lock::default() }))
    }
}

/// Ballista reads the state of these after a task, from the plan that it sent.
fn is_of_parallel_window(node: &Node) -> bool {
    node.is::<RuntimeStatsExec>()
        || node.is::<OrderedRangeRepartitionExec>()
        || node.is::<UnorderedRangeRepartitionExec>()
        || node.is::<RangeFilterExec>()
        || node.is::<PartitionedBoundedWindowAggExec>()
        || node.is::<PrefixMergeExec>()
}

/// One for each of the task's partitions. Ballista tells only the pool, at one byte for each.
fn given_vcores(host: &TaskContext) -> Result<usize> {
    match host.memory_pool().memory_limit() {
        MemoryLimit::Finite(vcores) => Ok(vcores),
        _ => internal_err!("`memory_pool_size` was changed after `memweir_ballista::install`"),
    }
}

struct Task {
    engine: Engine,
    /// The top of the scheduler's plan.
    writer: Node,
    destination: Destination,
    written: Lock<Written>,
}

impl Task {
    /// `host` with the task's label and number of drivers, and the shared caches.
    fn context(&self, host: &TaskContext, drivers: usize) -> TaskContext {
        let environment = RuntimeEnv {
            cache_manager: Arc::clone(&self.engine.shared.cache_manager),
            memory_pool: Arc::clone(&self.engine.shared.memory_pool),
            ..RuntimeEnv::clone(&host.runtime_env())
        };
        TaskContext::new(
            Some(self.to_string()),
            host.session_id(),
            host.session_config().clone().with_target_partitions(drivers),
            host.scalar_functions().clone(),
            host.higher_order_functions().clone(),
            host.aggregate_functions().clone(),
            host.window_functions().clone(),
            Arc::new(environment),
        )
    }
}

#[async_trait]
impl QueryStageExecutor for Task {
    async fn execute_query_stage(
        &self,
        _: usize,
        host: Arc<TaskContext>,
    ) -> Result<Vec<ShuffleWritePartition>> {
        let Engine { runtime, executor_id, vcores, peers, .. } = &self.engine;
        let reader = Reader {
            peers: Arc::clone(peers),
            executor_id: executor_id.clone(),
            work_dir: self.destination.work_dir.clone(),
            is_coalescing: host.session_config().ballista_coalesce_enabled(),
            is_adaptive: host.session_config().ballista_adaptive_query_planner_enabled(),
        };
        let keeps_order = self.writer.is::<ShuffleWriterExec>();
        let numbers = if keeps_order { &self.destination.partitions[..] } else { &[] };
        let slice = Slice { count: given_vcores(&host)?, numbers };
        let input = with_own_branches(self.writer.children()[0], slice)?;
        if self.destination.task > 0 {
            joins::refuse_split(&input)?;
        }
        let input = inputs::with_readers(&input, &reader, keeps_order)?;
        let needs = PlanNeeds::default().without_sinks();
        let needs = if inputs::has_order(&input)? { needs } else { needs.without_order() };

        let drivers = input.output_partitioning().partition_count().clamp(1, *vcores);
        let memory = SessionMemory::new(runtime).concurrency(vcores.div_ceil(drivers));
        let (context, destination) = (self.context(&host, drivers), self.destination.clone());
        let mut written =
            shuffle::write(&self.writer, input, destination, (memory, needs), Arc::new(context))
                .await?;
        let files = std::mem::take(&mut written.files);
        *self.written.lock() = written;
        Ok(files)
    }

    /// The scheduler wants one set for each node of its own plan. Those of scans are shared with the
    /// nodes that ran.
    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        // If their number differs between tasks, the scheduler drops a task's files and loses its rows.
        if has_constant_branch(&self.writer) {
            return Vec::new();
        }
        let below = collect_plan_metrics(&**self.writer.children()[0]);
        [self.written.lock().metrics.clone()].into_iter().chain(below).collect()
    }

    fn collect_column_stats(&self) -> Vec<TaskColumnStats> {
        let stats =
            |(column, &null_count)| TaskColumnStats { column, null_count, sketches: vec![] };
        (0..).zip(&self.written.lock().null_counts).map(stats).collect()
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Destination { job, stage, task, .. } = &self.destination;
        write!(f, "job {job} stage {stage} task {task}")
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
