//! One execution of a group: its drivers, and the queue that its partitions take batches from.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_channel::{Receiver, Sender};
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::Stream;
use futures::future::OptionFuture;
use memweir::Lock;
use memweir::spill::{Latch, LatchGuard};
use memweir_operators::Plan;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::MemweirExec;
use super::compile::Compiler;
use crate::query::Query;

/// Any of its partitions takes any batch, so none waits for another to be polled. The drivers are tasks of
/// their own, because they must serve revocations while nobody asks for rows.
#[derive(Debug)]
pub(crate) struct Run {
    /// The drivers stop when the last partition lets go.
    _wanted: LatchGuard,
    unwanted: Latch,
    batches: Receiver<RecordBatch>,
    /// Taken by the first partition that is polled.
    unstarted: Lock<Option<(Plan, Sender<RecordBatch>)>>,
    unfinished_drivers: Arc<AtomicUsize>,
}

impl Run {
    pub(super) fn new(compiler: Compiler, top: &MemweirExec, partitions: usize) -> Result<Self> {
        // With room for a batch each, partitions that are no longer polled cannot take every wake-up.
        let (sender, batches) = async_channel::bounded(partitions);
        let output = sender.clone();
        compiler.top(top)?.for_each(move |batch| {
            let output = output.clone();
            // It fails only once the drivers have been told to stop.
            async move { drop(output.send(batch).await) }
        });
        let (unstarted, unwanted) = (Lock::new(Some((compiler.into_plan(), sender))), Latch::new());
        let unfinished_drivers = Arc::new(AtomicUsize::new(usize::MAX));
        Ok(Self { _wanted: unwanted.guard(), unwanted, batches, unstarted, unfinished_drivers })
    }

    /// It holds one of `starts` until its first batch. Runs take their minimums bit by bit, so too many
    /// that start at once could each get a part, and none all of it.
    pub(super) fn stream(
        self: Arc<Self>,
        query: Arc<Query>,
        starts: Option<Arc<Semaphore>>,
    ) -> impl Stream<Item = Result<RecordBatch>> + Send {
        futures::stream::try_unfold((self, query, starts), |(run, query, starts)| async {
            let _start = OptionFuture::from(starts.map(Semaphore::acquire_owned)).await;
            Ok(run.next_batch(&query).await?.map(|batch| (batch, (run, query, None))))
        })
    }

    async fn next_batch(&self, query: &Query) -> Result<Option<RecordBatch>> {
        self.start(query)?;
        query.pool.pay_debt().await.map_err(|refusal| query.explain(refusal))?;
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
            driver.among_peers().stop_on(&self.unwanted).stop_on(&query.ended);
            let (sender, unfinished) = (sender.clone(), Arc::clone(&self.unfinished_drivers));
            executor.spawn(async move {
                // A driver's error is its task's, where `next_batch` finds it.
                if driver.await.is_ok() {
                    unfinished.fetch_sub(1, Ordering::AcqRel);
                }
                // The queue must not close before that.
                drop(sender);
            });
        }
        Ok(())
    }
}
