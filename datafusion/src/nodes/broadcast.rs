//! The build side of a join whose partitions each need all of it.

use std::fmt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt, TryStreamExt};
use memweir::Lock;

use super::buffer::BatchBuffer;
use super::pass_through::PassThrough;
use crate::Node;
use crate::query::BROADCAST_CONSUMER;

type Storing = Shared<BoxFuture<'static, Result<Arc<BatchBuffer>, Arc<DataFusionError>>>>;

/// Executes its one input partition once, and gives its rows to each of its readers.
pub(crate) struct Broadcast {
    readers: usize,
    /// The buffered input, and how many readers have yet to start. The last reader takes it out,
    /// since the host may keep the plan for long.
    storing: Lock<Option<(Storing, usize)>>,
}

impl Broadcast {
    pub(crate) fn new(readers: usize) -> Self {
        Self { readers, storing: Lock::default() }
    }
}

async fn store(
    mut input: SendableRecordBatchStream,
    context: Arc<TaskContext>,
) -> Result<Arc<BatchBuffer>> {
    let mut buffer = BatchBuffer::new(BROADCAST_CONSUMER, input.schema(), &context);
    while let Some(batch) = input.try_next().await? {
        buffer.push(batch).await?;
    }
    Ok(Arc::new(buffer))
}

impl PassThrough for Broadcast {
    const NAME: &str = BROADCAST_CONSUMER;

    fn fresh(&self) -> Self {
        Self::new(self.readers)
    }

    fn execute(
        &self,
        input: &Node,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let kept = &mut *self.storing.lock();
        let (storing, readers) = match kept.take() {
            Some(kept) => kept,
            None => {
                let storing = store(input.execute(0, Arc::clone(&context))?, context);
                (storing.map_err(Arc::new).boxed().shared(), self.readers)
            }
        };
        *kept = (readers > 1).then(|| (storing.clone(), readers - 1));
        let batches = storing.map_ok(BatchBuffer::replay).map_err(DataFusionError::Shared);
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten_stream())))
    }
}

impl fmt::Debug for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Broadcast")
    }
}
