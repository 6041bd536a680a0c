//! Runs the rounds of a recursion, and hands the rows of each to the next.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};

use super::seen::SeenRows;
use super::{NAME, Recursion, is_work_table};
use crate::Node;
use crate::exec::MemweirExec;
use crate::exec::relation::ColumnMap;
use crate::nodes::{BatchBuffer, PassThrough, clear_results};
use crate::query::{NodeId, Query};

pub(super) struct Rounds {
    recursion: Recursion,
    query: Arc<Query>,
    context: Arc<TaskContext>,
    /// `None` once the term of this round has given all its rows.
    term: Option<Term>,
    /// The rows of this round so far, which are the next one's work table.
    work_table: BatchBuffer,
    seen: Option<SeenRows>,
}

/// One execution of a term.
struct Term {
    batches: SendableRecordBatchStream,
    query: Arc<Query>,
    /// The nodes that were made for this execution alone.
    own_nodes: Vec<NodeId>,
}

impl Drop for Term {
    fn drop(&mut self) {
        self.own_nodes.iter().for_each(|node| self.query.forget_fragment(node));
    }
}

impl Rounds {
    pub(super) fn new(
        recursion: Recursion,
        query: Arc<Query>,
        context: Arc<TaskContext>,
    ) -> Result<Self> {
        let schema = recursion.schema();
        let seen = recursion
            .seen
            .as_ref()
            .map(|id| SeenRows::new(Arc::clone(&schema), query.operator_context(id)?, &context));
        let batches = recursion.static_term.execute(0, Arc::clone(&context))?;
        Ok(Self {
            term: Some(Term { batches, query: Arc::clone(&query), own_nodes: Vec::new() }),
            work_table: BatchBuffer::new(NAME, schema, &context),
            seen: seen.transpose()?,
            recursion,
            query,
            context,
        })
    }

    pub(super) async fn next_batch(mut self) -> Result<Option<(RecordBatch, Self)>> {
        loop {
            match self.next_of_round().await? {
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => {
                    self.work_table.push(batch.clone()).await?;
                    return Ok(Some((batch, self)));
                }
                None if self.work_table.is_empty() => return Ok(None),
                None => self.start_round()?,
            }
        }
    }

    async fn next_of_round(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(term) = &mut self.term {
            match (term.batches.try_next().await?, &mut self.seen) {
                (Some(batch), Some(seen)) => return seen.insert(batch).await.map(Some),
                (Some(batch), None) => return Ok(Some(batch)),
                (None, _) => self.term = None,
            }
        }
        match &mut self.seen {
            Some(seen) => seen.next_deferred().await,
            None => Ok(None),
        }
    }

    fn start_round(&mut self) -> Result<()> {
        // A driver of the last round may still run, and would publish to a filter that this one resets.
        *self.query.is_exclusive.lock() = false;
        let Recursion { name, recursive_term, read_columns, .. } = &self.recursion;
        let (rows, mut own_nodes) = (Arc::new(self.work_table.take()), Vec::new());
        let copy = Arc::clone(recursive_term).transform_up(|node| {
            if is_work_table(&node, name) {
                let map = ColumnMap { schema: node.schema(), columns: read_columns.clone() };
                let (scan, properties) =
                    (WorkTableScan { rows: Arc::clone(&rows), map }, Arc::clone(node.properties()));
                return Ok(Transformed::yes(scan.over(node, properties)));
            }
            clear_results(&node);
            let node = node.reset_state()?;
            own_nodes.extend(node.downcast_ref::<MemweirExec>().map(|ours| ours.id.clone()));
            Ok(Transformed::yes(node))
        });
        let batches = copy?.data.execute(0, Arc::clone(&self.context))?;
        self.term = Some(Term { batches, query: Arc::clone(&self.query), own_nodes });
        Ok(())
    }
}

/// Stands over a `WorkTableExec`, and gives one round's rows in its place.
#[derive(Clone)]
struct WorkTableScan {
    rows: Arc<BatchBuffer>,
    map: ColumnMap,
}

impl PassThrough for WorkTableScan {
    const NAME: &str = "MemweirWorkTableExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        _: usize,
        _: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let map = self.map.clone();
        let batches = Arc::clone(&self.rows).replay().map(move |batch| map.apply(&batch?));
        let batches = batches.map_ok(|pieces| futures::stream::iter(pieces).map(Ok)).try_flatten();
        // Rounds that never wait would otherwise keep their thread for ever.
        Ok(Box::pin(cooperative(RecordBatchStreamAdapter::new(input.schema(), batches.boxed()))))
    }
}

impl std::fmt::Debug for WorkTableScan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("WorkTableScan")
    }
}
