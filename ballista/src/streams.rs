//! Plan leaves made of functions, and the memory that their streams run in.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::Partitioning;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream::BoxStream;
use futures::{Stream, TryStreamExt, stream};
use memweir::{MemTracker, MemoryError};
use memweir_operators::batches::{compact, cut};

use crate::Node;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

type Execute = dyn Fn(usize, Arc<TaskContext>) -> Batches + Send + Sync;

/// A node without children, whose partitions are what `execute` gives.
pub(crate) fn leaf(
    schema: SchemaRef,
    partitioning: Partitioning,
    order: Option<LexOrdering>,
    execute: impl Fn(usize, Arc<TaskContext>) -> Batches + Send + Sync + 'static,
) -> Result<Node> {
    let execute: Arc<Execute> = Arc::new(execute);
    let partitions = (0..partitioning.partition_count()).map(|number| {
        Arc::new(Partition { number, schema: Arc::clone(&schema), execute: Arc::clone(&execute) })
            as Arc<dyn PartitionStream>
    });
    let table = StreamingTableExec::try_new(
        Arc::clone(&schema),
        partitions.collect(),
        None,
        order,
        false,
        None,
    );
    Ok(Arc::new(table?.with_output_partitioning(partitioning)?))
}

struct Partition {
    number: usize,
    schema: SchemaRef,
    execute: Arc<Execute>,
}

impl fmt::Debug for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {}", self.number)
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = (self.execute)(self.number, context);
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches))
    }
}

/// `batches` cut to `most_bytes`, with a copy of each piece that would keep large buffers alive.
pub(crate) fn in_pieces(
    batches: SendableRecordBatchStream,
    most_bytes: usize,
) -> impl Stream<Item = Result<RecordBatch>> + Send {
    let pieces = move |batch| cut(&batch, usize::MAX, most_bytes).map(|piece| Ok(compact(&piece)?));
    batches.map_ok(move |batch| stream::iter(pieces(batch))).try_flatten()
}

/// The tracker of the node whose stream is being polled.
pub(crate) fn own_tracker() -> Result<MemTracker> {
    MemTracker::current().ok_or_else(|| internal_datafusion_err!("a shuffle runs outside its task"))
}

/// The adapter finds the refusal in it, and reports that as `ResourcesExhausted`.
pub(crate) fn refused(refusal: MemoryError) -> DataFusionError {
    DataFusionError::External(Box::new(refusal))
}
