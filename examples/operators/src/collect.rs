//! Ends a flow in the host's hands.

use std::sync::Arc;

use arrow::array::RecordBatch;

use crate::error::Outcome;
use crate::plan::{Flow, Operator, Port, Step};
use memweir::Lock;

/// The first rows of a result, and how many there were. Read it after the plan has run.
#[derive(Clone, Debug, Default)]
pub struct Collected(Arc<Lock<(Vec<RecordBatch>, usize)>>);

impl Collected {
    /// The rows that were kept. They are charged to the task until they are dropped.
    pub fn batches(&self) -> Vec<RecordBatch> {
        self.0.lock().0.clone()
    }

    /// The number of rows in the whole result.
    pub fn total_rows(&self) -> usize {
        self.0.lock().1
    }
}

impl Flow {
    /// Runs the flow to its end, and keeps up to `kept_rows` of it.
    pub fn collect(self, kept_rows: usize) -> Collected {
        let collected = Collected::default();
        let shared = collected.clone();
        self.for_each(move |batch| {
            let (batches, total_rows) = &mut *shared.0.lock();
            let rows = batch.num_rows().min(kept_rows.saturating_sub(*total_rows));
            batches.extend((rows > 0).then(|| batch.slice(0, rows)));
            *total_rows += batch.num_rows();
            std::future::ready(Ok(()))
        });
        collected
    }

    /// Runs the flow to its end, and gives each batch to `consume`. Its drivers call it side by
    /// side, except after an operator that promises an order. They serve revocations while it waits.
    pub fn for_each<F>(self, consume: impl Fn(RecordBatch) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Outcome> + Send,
    {
        let consume = Arc::new(consume);
        self.end(Step::new("result", 0, 0, move |context| {
            let consume = Arc::clone(&consume);
            Operator::new(&context, async move |mut port: Port| {
                while let Some(batch) = port.recv().await {
                    consume(batch).await?;
                }
                Ok(())
            })
        }));
    }
}
