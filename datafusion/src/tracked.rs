//! Runs one of DataFusion's own nodes in a tracker, with a safe point before each poll.

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_plan::execution_plan::{
    CardinalityEffect, InvariantLevel, replace_children_if_necessary,
};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements,
    PhysicalExpr, PlanProperties, StatisticsArgs,
};
use futures::{FutureExt, Stream, StreamExt};
use memweir::MemoryError;
use memweir::limits::Reserve;
use memweir::spill::OperatorContext;

use crate::glue::with_private_results;
use crate::query::Query;

/// What tells a node from all others.
#[derive(Clone, Debug)]
pub(crate) struct NodeName {
    pub(crate) key: u64,
    /// Its name and its line in `EXPLAIN`.
    pub(crate) label: String,
}

impl NodeName {
    pub(crate) fn new(name: &str, line: usize) -> Self {
        Self::labelled(format!("{name} #{line}"))
    }

    pub(crate) fn labelled(label: impl Into<String>) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self { key: NEXT_KEY.fetch_add(1, Ordering::Relaxed), label: label.into() }
    }
}

/// It stands in for its node, so `EXPLAIN` and downcasts do not see it.
pub(crate) struct TrackedExec {
    pub(crate) node: Arc<dyn ExecutionPlan>,
    pub(crate) name: NodeName,
    /// What is executed in the place of `node`. It is nearly always the same.
    executed: Arc<dyn ExecutionPlan>,
}

impl TrackedExec {
    pub(crate) fn new(node: Arc<dyn ExecutionPlan>, name: NodeName) -> Self {
        let executed = node.downcast_ref().map_or_else(|| Arc::clone(&node), with_private_results);
        Self { node, name, executed }
    }

    /// The wrapper itself, which DataFusion's downcast looks through.
    pub(crate) fn of(node: &Arc<dyn ExecutionPlan>) -> Option<&Self> {
        (&**node as &dyn Any).downcast_ref()
    }

    fn around(&self, node: Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan> {
        Arc::new(Self::new(node, self.name.clone()))
    }
}

/// Some of DataFusion's errors print a node so.
impl fmt::Debug for TrackedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}

impl DisplayAs for TrackedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt_as(format, f)
    }
}

macro_rules! as_node {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $output:ty;)*) => {$(
        fn $name(&self $(, $argument: $type)*) -> $output {
            self.node.$name($($argument),*)
        }
    )*};
}

impl ExecutionPlan for TrackedExec {
    as_node! {
        fn name(&self) -> &str;
        fn properties(&self) -> &Arc<PlanProperties>;
        fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>>;
        fn check_invariants(&self, check: InvariantLevel) -> Result<()>;
        fn dynamic_expressions_produced(&self) -> Vec<Arc<dyn PhysicalExpr>>;
        fn input_distribution_requirements(&self) -> InputDistributionRequirements;
        fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>>;
        fn maintains_input_order(&self) -> Vec<bool>;
        fn benefits_from_input_partitioning(&self) -> Vec<bool>;
        fn metrics(&self) -> Option<MetricsSet>;
        fn fetch(&self) -> Option<usize>;
        fn cardinality_effect(&self) -> CardinalityEffect;
        fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats>;
        fn statistics_from_inputs(
            &self, inputs: &[Arc<Statistics>], args: &StatisticsArgs
        ) -> Result<Arc<Statistics>>;
        fn apply_expressions(
            &self, visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>
        ) -> Result<TreeNodeRecursion>;
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.node)
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self.around(replace_children_if_necessary(Arc::clone(&self.node), children)?))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        // Another copy may be reading its values. They are cleared when an execution starts alone.
        let node = Arc::clone(&self.node);
        Ok(self.around(if node.is::<ScalarSubqueryExec>() { node } else { node.reset_state()? }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(query) = Query::of(&context) else { return self.node.execute(partition, context) };
        let instance = query.instance(&self.name)?;
        let stream = instance.tracker().in_scope(|| self.executed.execute(partition, context))?;
        let (schema, owner) = (stream.schema(), Arc::clone(&query));
        let stream = TrackedStream { stream, instance, query, wait: None, is_in_batch: false };
        Ok(owner.watch(schema, stream))
    }
}

struct TrackedStream {
    stream: SendableRecordBatchStream,
    instance: OperatorContext,
    query: Arc<Query>,
    /// The wait for memory, and whether it settles the pool's debt.
    wait: Option<(Reserve, bool)>,
    /// Its last poll was pending. It may be spilling, and so must not be made to wait for memory.
    is_in_batch: bool,
}

impl TrackedStream {
    /// DataFusion's pool cannot wait, so its operators wait here, between batches.
    fn poll_safe_point(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), MemoryError>> {
        let (tracker, pool) = (self.instance.tracker(), &self.query.pool);
        if self.is_in_batch {
            // A debt is waited for at the next batch of its input, and must not cancel anyone here.
            return Poll::Ready(pool.debt_bytes().map_or_else(|| tracker.checkpoint(), |_| Ok(())));
        }
        let (wait, settles_debt) = match &mut self.wait {
            Some(wait) => wait,
            none => none.insert(match pool.debt_bytes() {
                Some(bytes) => (tracker.reserve(bytes), true),
                None => tracker.checkpoint().map(|()| (tracker.reserve(0), false))?,
            }),
        };
        let outcome = ready!(wait.poll_unpin(cx)).map(drop);
        if *settles_debt && outcome.is_ok() {
            pool.settle();
        }
        self.wait = None;
        Poll::Ready(outcome)
    }
}

impl Stream for TrackedStream {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        // A task of DataFusion's that has outlived the query ends on this error.
        this.query.check()?;
        ready!(this.poll_safe_point(cx)).map_err(|refusal| this.query.explain(refusal))?;
        let next = this.instance.tracker().in_scope(|| this.stream.poll_next_unpin(cx));
        this.is_in_batch = next.is_pending();
        if let Poll::Ready(Some(Ok(batch))) = &next {
            this.instance.count_output(batch.num_rows());
        }
        next
    }
}
