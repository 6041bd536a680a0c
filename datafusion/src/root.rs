//! The node on top of a plan, which makes each execution of it a memweir query.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{DataFusionError, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PhysicalExpr,
    PlanProperties, StatisticsArgs,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, Stream, StreamExt, TryFutureExt};
use memweir::{Lock, TaskOutcome, Worker};

use crate::SessionMemory;
use crate::attempt::{Attempt, OpenStream};
use crate::error::{surface_exhaustion, to_datafusion};
use crate::handout::Handout;
use crate::query::Query;
use crate::sizing::Sizing;

/// Waits for the query's turn. Any of its partitions can drive it.
type Admission = Shared<BoxFuture<'static, Result<Arc<Execution>, Arc<DataFusionError>>>>;

#[derive(Debug)]
pub(crate) struct QueryExec {
    pub(crate) input: Arc<dyn ExecutionPlan>,
    memory: Arc<SessionMemory>,
    attempts: Lock<Handout<Arc<Attempt<Admission>>>>,
}

impl QueryExec {
    pub(crate) fn new(input: Arc<dyn ExecutionPlan>, memory: Arc<SessionMemory>) -> Self {
        Self { input, memory, attempts: Lock::default() }
    }

    fn admit(&self, host: Arc<TaskContext>) -> Result<Admission> {
        let target_partitions = host.session_config().target_partitions();
        let sizing = Sizing::choose(&self.input, target_partitions, self.memory.ceiling_bytes())?;
        let task = self.memory.describe_query(host.task_id().as_deref());
        let unfinished = AtomicUsize::new(self.input.output_partitioning().partition_count());
        let admission = async move {
            let task = task.minimum(sizing.minimum_bytes()).start_async().await;
            let (query, context) =
                Query::begin(task.map_err(to_datafusion)?, sizing, &host).await?;
            Ok(Arc::new(Execution { query, context, unfinished, failure: Lock::default() }))
        };
        Ok(admission.map_err(Arc::new).boxed().shared())
    }
}

/// Ends the query when the last of its partitions lets go.
#[derive(Debug)]
struct Execution {
    query: Arc<Query>,
    context: Arc<TaskContext>,
    unfinished: AtomicUsize,
    failure: Lock<Option<(TaskOutcome, String)>>,
}

impl Execution {
    fn note_failure(&self, error: DataFusionError) -> DataFusionError {
        // DataFusion's operators can turn a cancellation into an error of their own.
        let error = surface_exhaustion(self.query.check().err().unwrap_or(error));
        let outcome = match error {
            DataFusionError::ResourcesExhausted(_) => TaskOutcome::OutOfMemory,
            _ => TaskOutcome::Failed,
        };
        self.failure.lock().get_or_insert_with(|| (outcome, error.to_string()));
        error
    }
}

impl Drop for Execution {
    fn drop(&mut self) {
        let is_cut_short = *self.unfinished.get_mut() > 0;
        let dropped = || (TaskOutcome::Cancelled, "its stream was dropped".to_owned());
        self.query.end(self.failure.lock().take().or(is_cut_short.then(dropped)));
    }
}

/// One partition of a query that has been admitted.
struct Active {
    stream: SendableRecordBatchStream,
    worker: Worker,
    execution: Arc<Execution>,
}

impl Active {
    fn new(execution: Arc<Execution>, plan: &dyn ExecutionPlan, partition: usize) -> Result<Self> {
        let worker = execution.query.task()?.worker();
        match plan.execute(partition, Arc::clone(&execution.context)) {
            Ok(stream) => Ok(Self { stream, worker, execution }),
            Err(error) => Err(execution.note_failure(error)),
        }
    }

    fn poll_next(&mut self, cx: &Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        let next = ready!(self.worker.poll(cx, |cx| match self.execution.query.check() {
            Ok(()) => self.stream.poll_next_unpin(cx),
            Err(error) => Poll::Ready(Some(Err(error))),
        }));
        if next.is_none() {
            self.execution.unfinished.fetch_sub(1, Ordering::Relaxed);
        }
        Poll::Ready(next.map(|batch| batch.map_err(|error| self.execution.note_failure(error))))
    }
}

enum Partition {
    Queued {
        admission: Admission,
        plan: Arc<dyn ExecutionPlan>,
        number: usize,
    },
    Active(Active),
    /// It holds nothing, however long the host keeps it.
    Over,
}

impl Stream for Partition {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = loop {
            match &mut *self {
                Self::Queued { admission, plan, number } => {
                    let execution = ready!(admission.poll_unpin(cx))
                        .map_err(|error| surface_exhaustion(DataFusionError::Shared(error)));
                    match execution.and_then(|execution| Active::new(execution, &**plan, *number)) {
                        Ok(active) => *self = Self::Active(active),
                        Err(error) => break Some(Err(error)),
                    }
                }
                Self::Active(active) => break ready!(active.poll_next(cx)),
                Self::Over => break None,
            }
        };
        if !matches!(next, Some(Ok(_))) {
            *self = Self::Over;
        }
        Poll::Ready(next)
    }
}

impl DisplayAs for QueryExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => Ok(()),
            _ => f.write_str(self.name()),
        }
    }
}

impl ExecutionPlan for QueryExec {
    fn name(&self) -> &str {
        "MemweirQueryExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let [input] = take_function_args(self.name(), children)?;
        Ok(Arc::new(Self::new(input, Arc::clone(&self.memory))))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let [input] = take_function_args(self.name(), inputs)?;
        Ok(Arc::clone(input))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        // A plan that an operator runs is part of that operator's query, and must not queue behind it.
        if Query::of(&context).is_some() {
            return self.input.execute(partition, context);
        }
        let partitions = self.input.output_partitioning().partition_count();
        let begin = || self.admit(context).map(Attempt::new);
        let attempt = self.attempts.lock().take(partition, partitions, begin)?;
        let (admission, open) = attempt.open()?;
        let mut stream =
            Partition::Queued { admission, plan: Arc::clone(&self.input), number: partition };
        let (mut open, mut has_failed) = (Some(open), false);
        let batches = futures::stream::poll_fn(move |cx| {
            let next = ready!(stream.poll_next_unpin(cx));
            match &next {
                // It stays open until it is dropped, so other partitions report this error too.
                Some(Err(_)) => has_failed = true,
                None if !has_failed => open.take().into_iter().for_each(OpenStream::finish),
                _ => {}
            }
            Poll::Ready(next)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
