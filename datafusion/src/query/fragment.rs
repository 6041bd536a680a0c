//! The drivers of a fragment of memweir's nodes, and the channel that carries their output.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_channel::{Receiver, Sender};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_datafusion_err, exec_err, internal_err};
use futures::Stream;
use futures::future::OptionFuture;
use memweir::Lock;
use memweir::spill::{Latch, LatchGuard};
use memweir_operators::Plan;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::Query;

/// Any partition takes any batch, so none waits for another to be polled. The drivers are spawned
/// as tasks, because they must serve revocations while no partition is polled.
#[derive(Debug)]
pub(crate) struct RunningFragment {
    /// Opens `abandoned`, which stops the drivers, when the last partition drops its handle.
    _in_use: LatchGuard,
    abandoned: Latch,
    batches: Receiver<RecordBatch>,
    /// Taken by the first partition that is polled.
    unstarted: Lock<Option<(Plan, Sender<RecordBatch>)>>,
    unfinished_drivers: Arc<AtomicUsize>,
}

impl RunningFragment {
    /// `compile` builds a plan that sends its output to the given channel.
    pub(crate) fn new(
        partitions: usize,
        compile: impl FnOnce(Sender<RecordBatch>) -> Result<Plan>,
    ) -> Result<Arc<Self>> {
        // With one slot for each partition, those that are no longer polled cannot take every wake-up.
        let (sender, batches) = async_channel::bounded(partitions);
        let plan = compile(sender.clone())?;
        let (unstarted, abandoned) = (Lock::new(Some((plan, sender))), Latch::new());
        let unfinished_drivers = Arc::new(AtomicUsize::new(usize::MAX));
        let _in_use = abandoned.guard();
        Ok(Arc::new(Self { _in_use, abandoned, batches, unstarted, unfinished_drivers }))
    }

    /// The stream holds one of `permits` until its first batch. A fragment reserves its minimum
    /// operator by operator, so if too many start at once, each could get a part and none the
    /// whole.
    pub(crate) fn stream(
        self: Arc<Self>,
        query: Arc<Query>,
        permits: Option<Arc<Semaphore>>,
    ) -> impl Stream<Item = Result<RecordBatch>> + Send {
        futures::stream::try_unfold((self, query, permits), |(fragment, query, permits)| async {
            let _permit = OptionFuture::from(permits.map(Semaphore::acquire_owned)).await;
            Ok(fragment.next_batch(&query).await?.map(|batch| (batch, (fragment, query, None))))
        })
    }

    async fn next_batch(&self, query: &Query) -> Result<Option<RecordBatch>> {
        self.start(query)?;
        query.pool.reserve_deferred().await.map_err(|refusal| query.explain(refusal))?;
        if let Ok(batch) = self.batches.recv().await {
            return Ok(Some(batch));
        }
        query.check()?;
        match self.unfinished_drivers.load(Ordering::Acquire) {
            0 => Ok(None),
            _ => exec_err!("an operator's driver could not run to its end"),
        }
    }

    fn start(&self, query: &Query) -> Result<()> {
        let Some((plan, sender)) = self.unstarted.lock().take() else { return Ok(()) };
        let executor = Handle::try_current().map_err(|error| exec_datafusion_err!("{error}"))?;
        let drivers = plan.into_drivers(&query.task()?);
        self.unfinished_drivers.store(drivers.len(), Ordering::Release);
        for mut driver in drivers {
            driver.among_peers().stop_on(&self.abandoned).stop_on(&query.ended);
            let (sender, unfinished) = (sender.clone(), Arc::clone(&self.unfinished_drivers));
            executor.spawn(async move {
                // A failed driver records its error in the task, where `next_batch` finds it.
                if driver.await.is_ok() {
                    unfinished.fetch_sub(1, Ordering::AcqRel);
                }
                // The channel must stay open until the count is updated.
                drop(sender);
            });
        }
        Ok(())
    }
}

/// A handle to one running fragment for each partition that has not been executed yet. The fragment
/// lives until all are gone, so its partitions may be executed one after another.
#[derive(Debug, Default)]
pub(super) struct PartitionHandles(Vec<Option<Arc<RunningFragment>>>);

impl PartitionHandles {
    /// Takes the handle of `partition`. If that is gone, `start` makes a new fragment for all.
    pub(super) fn take(
        &mut self,
        partition: usize,
        partitions: usize,
        start: impl FnOnce() -> Result<Arc<RunningFragment>>,
    ) -> Result<Arc<RunningFragment>> {
        if partition >= partitions {
            return internal_err!("there is no partition {partition} among {partitions}");
        }
        if let Some(handle) = self.0.get_mut(partition).and_then(Option::take) {
            return Ok(handle);
        }
        let handle = start()?;
        self.0 =
            (0..partitions).map(|other| (other != partition).then(|| handle.clone())).collect();
        Ok(handle)
    }
}
