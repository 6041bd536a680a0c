//! The stream of one output partition: queued until its query is admitted, then active.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use futures::{FutureExt, Stream, StreamExt};
use memweir::Worker;

use super::OpenPartition;
use super::admission::{Admission, AdmittedQuery};
use crate::Node;
use crate::error::{surface_exhaustion, to_datafusion};
use crate::query::Recall;

/// It releases everything at its end or first error, however long the host keeps it. `Phase` is
/// dropped before `OpenPartition`, so the outcome is recorded before the execution closes.
pub(super) struct PartitionStream(Option<(Phase, OpenPartition)>);

enum Phase {
    Queued { admission: Admission, plan: Node, partition: usize },
    Active(Active),
}

struct Active {
    stream: SendableRecordBatchStream,
    worker: Worker,
    recall: Recall,
    admitted: Arc<AdmittedQuery>,
    is_finished: bool,
}

impl PartitionStream {
    pub(super) fn new(
        plan: Node,
        partition: usize,
        admission: Admission,
        open: OpenPartition,
    ) -> Self {
        Self(Some((Phase::Queued { admission, plan, partition }, open)))
    }
}

impl Active {
    fn new(admitted: Arc<AdmittedQuery>, plan: &Node, partition: usize) -> Result<Self> {
        let worker = admitted.query.task()?.consumer();
        admitted.query.pool.count_started_partition();
        match plan.execute(partition, Arc::clone(&admitted.context)) {
            Ok(stream) => {
                Ok(Self { stream, worker, recall: Recall::default(), admitted, is_finished: false })
            }
            Err(error) => Err(admitted.note_failure(error)),
        }
    }

    fn poll_next(&mut self, cx: &Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        let query = &self.admitted.query;
        let next = ready!(self.worker.poll(cx, |cx| {
            query.check()?;
            ready!(self.recall.poll(query, cx))?;
            self.stream.poll_next_unpin(cx)
        }));
        if let Some(Ok(batch)) = &next {
            query.holders.note_output(batch);
        }
        self.is_finished = next.is_none();
        Poll::Ready(next.map(|batch| batch.map_err(|error| self.admitted.note_failure(error))))
    }
}

impl Drop for Active {
    fn drop(&mut self) {
        if !self.is_finished {
            self.admitted.note_dropped_stream();
        }
    }
}

impl Stream for PartitionStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = loop {
            let Some((phase, _)) = &mut self.0 else { break None };
            match phase {
                Phase::Queued { admission, plan, partition } => {
                    let admitted = ready!(admission.poll_unpin(cx)).map_err(|error| {
                        surface_exhaustion(DataFusionError::Shared(error), |refusal| {
                            to_datafusion(refusal.clone())
                        })
                    });
                    match admitted.and_then(|admitted| Active::new(admitted, plan, *partition)) {
                        Ok(active) => *phase = Phase::Active(active),
                        Err(error) => break Some(Err(error)),
                    }
                }
                Phase::Active(active) => break ready!(active.poll_next(cx)),
            }
        };
        if !matches!(next, Some(Ok(_))) {
            self.0 = None;
        }
        Poll::Ready(next)
    }
}
