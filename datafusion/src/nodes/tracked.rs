//! Runs one of DataFusion's own nodes in a tracker, with a safe point before each poll.

mod state;

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{self as plan, DisplayAs, DisplayFormatType, ExecutionPlan};
use futures::{FutureExt, Stream, StreamExt};
use memweir::limits::Reserve;
use memweir::spill::OperatorContext;
use memweir::{MemoryError, Worker};

use super::subqueries::with_private_results;
use super::transparent::forward_to_node;
use crate::Node;
use crate::query::{NodeId, Query, Recall};
use crate::version::is_cte_scan;

/// A transparent wrapper: downcasts see only `node`, and `EXPLAIN` adds whether it cannot spill.
pub(crate) struct TrackedExec {
    pub(crate) node: Node,
    pub(crate) id: NodeId,
    /// The node to execute: `node` itself, unless that is a `ScalarSubqueryExec`.
    executed: Node,
}

impl TrackedExec {
    pub(crate) fn new(node: Node, id: NodeId) -> Self {
        let executed = node.downcast_ref().map_or_else(|| Arc::clone(&node), with_private_results);
        Self { node, id, executed }
    }

    /// Downcasts to the wrapper, which DataFusion's own downcast looks through.
    pub(crate) fn of(node: &Node) -> Option<&Self> {
        (&**node as &dyn Any).downcast_ref()
    }

    pub(crate) fn cannot_spill(&self) -> bool {
        state::cannot_spill(&self.node)
    }

    /// Whether the node's rows come from outside the query.
    fn is_table(&self) -> bool {
        self.node.children().is_empty() && !is_cte_scan(&self.node)
    }

    fn around(&self, node: Node) -> Node {
        Arc::new(Self::new(node, self.id.clone()))
    }
}

/// Some of DataFusion's errors include a node's `Debug` text.
impl fmt::Debug for TrackedExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}

impl DisplayAs for TrackedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = fmt::from_fn(|f| self.node.fmt_as(format, f));
        match format {
            _ if !self.cannot_spill() => write!(f, "{line}"),
            DisplayFormatType::TreeRender => write!(f, "cannot spill\n{line}"),
            _ => write!(f, "{line}, cannot spill"),
        }
    }
}

impl ExecutionPlan for TrackedExec {
    forward_to_node!();

    fn metrics(&self) -> Option<MetricsSet> {
        self.node.metrics()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        Ok(self.around(replace_children_if_necessary(Arc::clone(&self.node), children)?))
    }

    fn reset_state(self: Arc<Self>) -> Result<Node> {
        // Another execution may be reading a subquery's values. They are cleared when an execution
        // starts with no other running.
        let node = Arc::clone(&self.node);
        Ok(self.around(if node.is::<ScalarSubqueryExec>() { node } else { node.reset_state()? }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(query) = Query::of(&context) else { return self.node.execute(partition, context) };
        let operator = query.operator_context(&self.id)?;
        if self.node.downcast_ref().map(AggregateExec::mode) == Some(&AggregateMode::Partial) {
            query.pool.note_first_stage(operator.tracker());
        }
        let stream = operator.tracker().in_scope(|| self.executed.execute(partition, context))?;
        let (schema, owner) = (stream.schema(), Arc::clone(&query));
        let table = self.is_table().then(|| Table {
            worker: operator.tracker().input(),
            recall: Recall::default(),
            next: Poll::Pending,
        });
        let stream =
            TrackedStream { stream, table, operator, query, wait: None, is_in_batch: false };
        Ok(owner.count_until_finished(schema, stream))
    }
}

type Next = Poll<Option<Result<RecordBatch>>>;

/// A query that waits for a table is not stuck. It is idle, and may lend its minimums meanwhile.
struct Table {
    worker: Worker,
    recall: Recall,
    /// The table's answer, while the query recalls its minimums.
    next: Next,
}

impl Table {
    fn poll(
        &mut self,
        stream: &mut SendableRecordBatchStream,
        query: &Query,
        cx: &mut Context<'_>,
    ) -> Next {
        if self.next.is_pending() {
            self.next = Poll::Ready(ready!(self.worker.poll(cx, |cx| stream.poll_next_unpin(cx))));
        }
        ready!(self.recall.poll(query, cx))?;
        std::mem::replace(&mut self.next, Poll::Pending)
    }
}

struct TrackedStream {
    stream: SendableRecordBatchStream,
    table: Option<Table>,
    operator: OperatorContext,
    query: Arc<Query>,
    /// The pending reservation, and whether it is the pool's deferred one.
    wait: Option<(Reserve, bool)>,
    /// The last poll was pending. The operator may be spilling, so it must not wait for memory.
    is_in_batch: bool,
}

impl TrackedStream {
    /// DataFusion's pool cannot wait, so its operators wait here, between batches.
    fn poll_safe_point(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), MemoryError>> {
        let (tracker, pool) = (self.operator.tracker(), &self.query.pool);
        if self.is_in_batch {
            // The input's next batch waits for a deferred reservation. A checkpoint here could
            // cancel a task for the same bytes.
            return Poll::Ready(
                pool.deferred_bytes().map_or_else(|| tracker.checkpoint(), |_| Ok(())),
            );
        }
        let (wait, is_deferred) = match &mut self.wait {
            Some(wait) => wait,
            none => none.insert(match pool.deferred_bytes() {
                Some(bytes) => (tracker.reserve(bytes), true),
                None => tracker.checkpoint().map(|()| (tracker.reserve(0), false))?,
            }),
        };
        let outcome = ready!(wait.poll_unpin(cx)).map(drop);
        if *is_deferred && outcome.is_ok() {
            pool.clear_deferred();
        }
        self.wait = None;
        Poll::Ready(outcome)
    }
}

impl Stream for TrackedStream {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        // This error ends any DataFusion task that has outlived the query.
        this.query.check()?;
        ready!(this.poll_safe_point(cx)).map_err(|refusal| this.query.explain(refusal))?;
        let next = this.operator.tracker().in_scope(|| match &mut this.table {
            Some(table) => table.poll(&mut this.stream, &this.query, cx),
            None => this.stream.poll_next_unpin(cx),
        });
        this.is_in_batch = next.is_pending();
        if let Poll::Ready(Some(Ok(batch))) = &next {
            this.operator.count_output(batch.num_rows());
        }
        next
    }
}
