//! Hash shuffles a bounded *run* of rows at a time, each into a shuffle file of its own.
//!
//! Given a whole partition, Ballista's writer would spill it to files that a kill leaves behind, from
//! tasks that no query is charged for and that a cancellation does not stop.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ballista_core::execution_plans::SortShuffleWriterExec;
use ballista_core::execution_plans::sort_shuffle::SortShuffleConfig;
use ballista_executor::execution_engine::{
    DefaultQueryStageExec, QueryStageExecutor, ShuffleWriterVariant,
};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PhysicalExpr,
    PlanProperties,
};
use futures::{TryStreamExt, stream};
use memweir::{Lock, carry_scope, untracked};
use memweir_operators::batches::live_bytes;

use super::files::{Destination, RUN_SHIFT, Written};
use crate::Node;
use crate::budget::{batch_bytes, shuffle_bytes};
use crate::streams::{in_pieces, own_tracker, refused};

/// The writer lists each row in 8 bytes, in vectors that double.
const ROW_INDEX_BYTES: usize = 16;

/// Task ids start over when a stage runs again, while a cancelled run may still be writing.
static NEXT_RUN: AtomicU32 = AtomicU32::new(0);

#[derive(Debug)]
pub(super) struct Runs {
    /// The scheduler's writer, for its settings.
    model: SortShuffleWriterExec,
    destination: Destination,
    /// Its pool refuses nothing, so the writer never spills.
    context: Arc<TaskContext>,
    pub(super) written: Lock<Written>,
}

impl Runs {
    pub(super) fn new(
        model: &SortShuffleWriterExec,
        destination: Destination,
        context: &TaskContext,
    ) -> Arc<Self> {
        let context = TaskContext::default().with_session_config(context.session_config().clone());
        let null_counts = vec![0; model.schema().fields().len()];
        Arc::new(Self {
            model: model.clone(),
            destination,
            context: Arc::new(context),
            written: Lock::new(Written { null_counts, ..Written::default() }),
        })
    }

    /// A node that writes the partitions of `input`, and gives no rows.
    pub(super) fn over(self: &Arc<Self>, input: Node) -> Node {
        Arc::new(WriteRunsExec { input, runs: Arc::clone(self) })
    }

    async fn write_all(
        self: Arc<Self>,
        input: SendableRecordBatchStream,
        budget_bytes: usize,
    ) -> Result<()> {
        let run_bytes = match self.model.config().memory_limit_per_task_bytes {
            0 => budget_bytes,
            setting => budget_bytes.min(setting),
        };
        // Held from the start, since the operators below take whatever is free.
        let _room = own_tracker()?.hold_minimum(run_bytes).await.map_err(refused)?;
        let mut pieces = std::pin::pin!(in_pieces(input, run_bytes / 4));
        let (mut run, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = pieces.try_next().await? {
            let held_bytes = piece.get_array_memory_size().max(live_bytes(piece.columns()));
            bytes += held_bytes + ROW_INDEX_BYTES * piece.num_rows();
            run.push(piece);
            if bytes >= run_bytes {
                self.write(std::mem::take(&mut run), std::mem::take(&mut bytes)).await?;
            }
        }
        if run.is_empty() { Ok(()) } else { self.write(run, bytes).await }
    }

    async fn write(self: &Arc<Self>, run: Vec<RecordBatch>, bytes: usize) -> Result<()> {
        let _room = own_tracker()?.reserve(bytes).await.map_err(refused)?;
        let runs = Arc::clone(self);
        let writing = SpawnedTask::spawn_blocking(carry_scope(move || runs.write_here(run)));
        writing.await.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }

    /// The writer's tasks run on this thread, and so in its scope.
    fn write_here(&self, run: Vec<RecordBatch>) -> Result<()> {
        let Destination { job, stage, task, work_dir, .. } = self.destination.clone();
        let file = task | (NEXT_RUN.fetch_add(1, Ordering::Relaxed) as usize) << RUN_SHIFT;
        let rows: usize = run.iter().map(RecordBatch::num_rows).sum();
        let bytes: usize = run.iter().map(|batch| live_bytes(batch.columns())).sum();
        let config = self.model.config().clone();
        let schema = run[0].schema();
        // Rows differ in size, and a batch is cut by its rows.
        let usual_bytes = batch_bytes(&schema, bytes) / 8 * 7;
        let batch_size = config.batch_size.min(usual_bytes * rows / bytes.max(1)).max(1);
        let config = SortShuffleConfig { batch_size, memory_limit_per_task_bytes: 0, ..config };

        let input = MemorySourceConfig::try_new_exec(&[run], schema, None)?;
        let partitioning = self.model.shuffle_output_partitioning().clone();
        let writer =
            SortShuffleWriterExec::try_new(job, stage, input, work_dir, partitioning, config);
        let writer = writer?.with_task_id(file);
        let stock = DefaultQueryStageExec::new(ShuffleWriterVariant::Sort(writer.clone()));
        let executor = tokio::runtime::Builder::new_current_thread().build()?;
        let files =
            executor.block_on(stock.execute_query_stage(file, Arc::clone(&self.context)))?;

        // The report outlives the query.
        untracked(|| {
            let written = &mut *self.written.lock();
            written.files.extend_from_slice(&files);
            written.add_metrics(&writer);
            let null_counts = written.null_counts.iter_mut().zip(writer.column_null_counts());
            null_counts.for_each(|(all, more)| *all += more);
        });
        Ok(())
    }
}

#[derive(Debug)]
struct WriteRunsExec {
    input: Node,
    runs: Arc<Runs>,
}

impl DisplayAs for WriteRunsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.runs.model.fmt_as(format, f)
    }
}

impl ExecutionPlan for WriteRunsExec {
    fn name(&self) -> &str {
        self.runs.model.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Node> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.runs.model.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(self.runs.over(input))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let budget_bytes =
            shuffle_bytes(&context, self.input.output_partitioning().partition_count());
        let writing =
            Arc::clone(&self.runs).write_all(self.input.execute(partition, context)?, budget_bytes);
        let nothing = stream::once(writing).try_filter_map(async |()| Ok(None));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), nothing)))
    }
}
