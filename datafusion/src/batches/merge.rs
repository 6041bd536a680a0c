//! `SortPreservingMergeExec`, and the merge inside a `RepartitionExec` that preserves order.
//!
//! DataFusion's merge keeps every input batch until it has a full count of rows. This one gives its
//! rows whenever an input batch ends, so it holds one batch of each input.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::arrow::row::{Row, RowConverter, Rows, SortField};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::common::spawn_buffered;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use futures::TryStreamExt;
use futures::future::try_join_all;

use super::exchange::{fit_to_wait, uncoalesced};
use super::node::Substitute;
use super::output::{Output, Scope};
use crate::Node;
use crate::exec::stateless::expansion::is_narrow;

pub(super) struct Merge {
    node: Node,
    keys: Arc<Keys>,
    /// For a repartition: one exchange for each input partition.
    exchanges: Option<Vec<Node>>,
    metrics: ExecutionPlanMetricsSet,
}

struct Keys {
    order: LexOrdering,
    converter: RowConverter,
}

impl Merge {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let input = *node.children().first()?;
        let (schema, inputs) = (input.schema(), input.output_partitioning().partition_count());
        let exchange = node.downcast_ref::<RepartitionExec>().filter(|it| it.preserve_order());
        let order = match exchange {
            Some(_) => input.output_ordering()?,
            None => node.downcast_ref::<SortPreservingMergeExec>()?.expr(),
        };
        if inputs < 2 || is_narrow(&schema) {
            return None;
        }
        let fields = order.iter().map(|key| {
            Some(SortField::new_with_options(key.expr.data_type(&schema).ok()?, key.options))
        });
        let converter = RowConverter::new(fields.collect::<Option<_>>()?).ok()?;
        let exchanges =
            exchange.map(|it| (0..inputs).map(|input| uncoalesced(it, Some(input))).collect());
        Some(Self {
            node: Arc::clone(node),
            keys: Arc::new(Keys { order: order.clone(), converter }),
            exchanges: Option::<Result<_>>::transpose(exchanges).ok()?,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

impl Substitute for Merge {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (scope, input) = (Scope::of(&context), self.node.children()[0]);
        let open = |at: usize| match &self.exchanges {
            Some(exchanges) => exchanges[at].execute(partition, Arc::clone(&context)),
            None => {
                let batches = input.execute(at, Arc::clone(&context))?;
                Ok(spawn_buffered(fit_to_wait(batches, scope.batch_bytes, scope.batch_bytes), 1))
            }
        };
        let inputs = (0..input.output_partitioning().partition_count()).map(open);
        let (inputs, keys) = (inputs.collect::<Result<_>>()?, Arc::clone(&self.keys));
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        Ok(Output::stream(&self.node, &scope.clone(), metrics, move |output| {
            merge(inputs, keys, output, scope)
        }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

/// An input that has rows left.
struct Cursor {
    input: SendableRecordBatchStream,
    batch: RecordBatch,
    keys: Rows,
    row: usize,
}

impl Cursor {
    /// At the start of the next batch of `input`, which has no empty ones.
    async fn open(mut input: SendableRecordBatchStream, keys: &Keys) -> Result<Option<Self>> {
        let Some(batch) = input.try_next().await? else { return Ok(None) };
        let columns =
            keys.order.iter().map(|key| key.expr.evaluate(&batch)?.into_array(batch.num_rows()));
        let keys = keys.converter.convert_columns(&columns.collect::<Result<Vec<_>>>()?)?;
        Ok(Some(Self { input, batch, keys, row: 0 }))
    }

    fn is_at_end(&self) -> bool {
        self.row == self.batch.num_rows()
    }
}

async fn merge(
    inputs: Vec<SendableRecordBatchStream>,
    keys: Arc<Keys>,
    mut output: Output,
    scope: Scope,
) -> Result<Output> {
    let cursors = try_join_all(inputs.into_iter().map(|input| Cursor::open(input, &keys))).await?;
    let mut cursors: Vec<_> = cursors.into_iter().flatten().collect();
    let time = output.metrics.elapsed_compute().clone();
    while !cursors.is_empty() && !output.is_full() {
        let room = scope.reserve(scope.batch_bytes).await?;
        let timer = time.timer();
        let rows = next_rows(&mut cursors, scope.batch_rows.min(output.wanted_rows));
        let batches: Vec<_> = cursors.iter().map(|cursor| &cursor.batch).collect();
        let merged = interleave_record_batch(&batches, &rows)?;
        drop((timer, room, batches, rows));
        output.send(merged).await?;
        let ended = cursors.iter().position(Cursor::is_at_end);
        if let Some(at) = ended.filter(|_| !output.is_full()) {
            let input = cursors.remove(at).input;
            if let Some(cursor) = Cursor::open(input, &keys).await? {
                cursors.insert(at, cursor);
            }
        }
    }
    Ok(output)
}

/// The cursor and the row of each next row, until a batch ends. Ties go to the first input.
fn next_rows(cursors: &mut [Cursor], most_rows: usize) -> Vec<(usize, usize)> {
    fn head(cursors: &[Cursor], at: usize) -> (Row<'_>, usize) {
        (cursors[at].keys.row(cursors[at].row), at)
    }
    let (mut rows, mut queue) = (Vec::new(), Vec::from_iter(0..cursors.len()));
    queue.sort_by_key(|&at| head(cursors, at));
    loop {
        let first = queue[0];
        rows.push((first, cursors[first].row));
        cursors[first].row += 1;
        if cursors[first].is_at_end() || rows.len() >= most_rows {
            return rows;
        }
        let key = head(cursors, first);
        let place = queue[1..].partition_point(|&other| head(cursors, other) < key);
        queue[..=place].rotate_left(1);
    }
}
