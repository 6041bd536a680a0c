//! The build side of a join whose partitions each need all of it.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, SpillFile, TaskContext};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use memweir::Lock;

use super::pass_through::PassThrough;
use crate::Node;
use crate::query::BROADCAST_CONSUMER;

type Storing = Shared<BoxFuture<'static, Result<Arc<Stored>, Arc<DataFusionError>>>>;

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

struct Stored {
    batches: Vec<RecordBatch>,
    _memory: MemoryReservation,
    /// The first batch that the pool refused, and all after it.
    rest: Option<Arc<dyn SpillFile>>,
    files: SpillManager,
}

impl Stored {
    async fn read(
        mut input: SendableRecordBatchStream,
        context: Arc<TaskContext>,
    ) -> Result<Arc<Self>> {
        let consumer = MemoryConsumer::new(BROADCAST_CONSUMER).with_can_spill(true);
        let (memory, mut batches) = (consumer.register(context.memory_pool()), Vec::new());
        let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        let files = SpillManager::new(context.runtime_env(), metrics, input.schema());
        let mut rest = None;
        while let Some(batch) = input.try_next().await? {
            if memory.try_grow(get_record_batch_memory_size(&batch)).is_ok() {
                batches.push(batch);
                continue;
            }
            let mut file = files.create_in_progress_file("keeping a join's build side")?;
            let mut remaining = stream::iter([Ok(batch)]).chain(&mut input);
            while let Some(batch) = remaining.try_next().await? {
                file.append_batch_async(&batch).await?;
            }
            rest = file.finish_async().await?;
            break;
        }
        Ok(Arc::new(Self { batches, _memory: memory, rest, files }))
    }

    fn replay(self: Arc<Self>) -> Result<impl stream::Stream<Item = Result<RecordBatch>>> {
        let rest =
            self.rest.clone().map(|file| self.files.read_spill_as_stream_unbuffered(file, None));
        let rest = stream::iter(rest.transpose()?).flatten();
        let first = (0..self.batches.len()).map(move |at| Ok(self.batches[at].clone()));
        Ok(stream::iter(first).chain(rest))
    }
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
                let storing = Stored::read(input.execute(0, Arc::clone(&context))?, context);
                (storing.map_err(Arc::new).boxed().shared(), self.readers)
            }
        };
        *kept = (readers > 1).then(|| (storing.clone(), readers - 1));
        let batches = storing.map(|stored| stored.map_err(DataFusionError::Shared)?.replay());
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten_stream())))
    }
}

impl fmt::Debug for Broadcast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Broadcast")
    }
}
