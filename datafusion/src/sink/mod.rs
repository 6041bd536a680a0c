//! Bounds what `COPY` and `INSERT` hold while they write Parquet, CSV or JSON.
//!
//! DataFusion keeps a file open for each value of the partition columns. Here the input is sorted by
//! those columns, and written one partition at a time, with buffers that fit a reservation. DataFusion
//! still names the files and encodes them.

mod budget;
mod format;
mod grouping;
#[cfg(feature = "parquet")]
mod parquet;
mod text;

use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use budget::Budget;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlanProperties};
use format::Format;
use futures::future::try_join;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use memweir_operators::batches::{cut, live_bytes};

use crate::Node;

/// An input that ends within this many bytes needs no large reservation.
const SMALL_INPUT_BYTES: usize = 1 << 20;

pub(crate) fn bound(plan: Node, replaces_nodes: bool) -> Result<Node> {
    let bounded = plan.transform_up(|node| {
        let original = node.downcast_ref::<DataSinkExec>();
        let Some((original, format)) = original.and_then(|it| Some((it, Format::of(it)?))) else {
            return Ok(Transformed::no(node));
        };
        let (mut input, mut order) = (Arc::clone(original.input()), original.sort_order().clone());
        // DataFusion reports a partition column that the input lacks.
        let keys = format.config.table_partition_cols.iter();
        let keys = keys.map(|(name, _)| input.schema().index_of(name).ok()).collect::<Option<_>>();
        let keys: Vec<_> = keys.filter(|_| !input.boundedness().is_unbounded()).unwrap_or_default();
        if !keys.is_empty() {
            (input, order) = (grouping::sorted_by(input, &keys, replaces_nodes)?, None);
        }
        let metrics = ExecutionPlanMetricsSet::new();
        let sink = BoundedSink { original: original.clone(), format, keys, metrics };
        Ok(Transformed::yes(Arc::new(DataSinkExec::new(input, Arc::new(sink), order)) as Node))
    });
    Ok(bounded?.data)
}

struct BoundedSink {
    /// It is only displayed.
    original: DataSinkExec,
    format: Format,
    /// The columns that the input is grouped by.
    keys: Vec<usize>,
    metrics: ExecutionPlanMetricsSet,
}

impl fmt::Debug for BoundedSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.original.sink(), f)
    }
}

impl DisplayAs for BoundedSink {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.original.sink().fmt_as(format, f)
    }
}

#[async_trait]
impl DataSink for BoundedSink {
    fn schema(&self) -> &SchemaRef {
        self.original.sink().schema()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    async fn write_all(
        &self,
        input: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let schema = input.schema();
        if self.keys.is_empty() {
            return self.write(schema, input, context).await;
        }
        let (mut groups, mut rows) = (grouping::Groups::new(input, self.keys.clone()), 0);
        while let Some(group) = groups.next_group().await? {
            rows += self.write(Arc::clone(&schema), group, context).await?;
        }
        Ok(rows)
    }
}

impl BoundedSink {
    /// Writes `input` through a sink of its own.
    async fn write(
        &self,
        schema: SchemaRef,
        input: impl Stream<Item = Result<RecordBatch>> + Send,
        context: &TaskContext,
    ) -> Result<u64> {
        // Reserving only now also lets the operators below take their minimums first.
        let (mut input, mut head, mut head_bytes) = (pin!(input.fuse()), Vec::new(), 0);
        while head_bytes <= SMALL_INPUT_BYTES
            && let Some(batch) = input.try_next().await?
        {
            head_bytes += batch.get_array_memory_size().max(live_bytes(batch.columns()));
            head.push(batch);
        }
        let is_small = head_bytes <= SMALL_INPUT_BYTES;
        let budget =
            Budget::reserve(&self.format.config, self.format.needs(), context, is_small).await?;

        let (sender, batches) = async_channel::bounded(1);
        let feed = async {
            let (sender, mut input) = (sender, stream::iter(head).map(Ok).chain(input));
            let mut room = None;
            while let Some(batch) = input.try_next().await? {
                // An empty batch starts a file too.
                let empty = (batch.num_rows() == 0).then(|| batch.clone());
                for piece in cut(&batch, usize::MAX, budget.batch_bytes()).chain(empty) {
                    drop(room.take());
                    room = budget.reserve_for(&piece).await?;
                    // If the sink has stopped, it has the error.
                    if sender.send(Ok(piece)).await.is_err() {
                        return Ok(None);
                    }
                }
            }
            // The sink has yet to write the last row.
            Ok(room)
        };
        let batches = Box::pin(RecordBatchStreamAdapter::new(schema, batches));
        let write = self.format.write(batches, &budget, context, &self.metrics);
        Ok(try_join(write, feed).await?.0)
    }
}
