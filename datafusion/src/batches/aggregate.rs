//! An `AggregateExec` that stays DataFusion's, on slices that are sized by what its arguments take.
//!
//! The node evaluates them inside its own loop over its input. So the input is pending once before
//! each slice, and the poll that follows runs in the tracker that measures that slice.

use std::sync::Arc;

use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, async_try_stream};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use memweir::{Lock, MemTracker};
use memweir_operators::batches::Slicer;

use super::evaluate::{Expr, expressions};
use super::node::Substitute;
use super::output::Scope;
use crate::Node;
use crate::exec::stateless::expansion::{known_bytes, may_expand};
use crate::nodes::PassThrough;

/// For each partition, the tracker of the slice that the node is working on.
type Meters = Arc<[Lock<Option<MemTracker>>]>;

pub(super) struct Aggregation {
    /// A copy of the node, over a [`Feed`].
    copy: Node,
    meters: Meters,
}

impl Aggregation {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let aggregation = node.downcast_ref::<AggregateExec>()?;
        let (input, exprs) = (aggregation.input(), expressions(node)?);
        if aggregation.mode().input_mode() != AggregateInputMode::Raw
            || !may_expand(&exprs, &input.schema())
        {
            return None;
        }
        let partitions = input.output_partitioning().partition_count();
        let meters: Meters = (0..partitions).map(|_| Lock::default()).collect();
        let feed = Feed { exprs, meters: Arc::clone(&meters) };
        let feed = feed.over(Arc::clone(input), Arc::clone(input.properties()));
        Some(Self {
            copy: replace_children_if_necessary(Arc::clone(node), vec![feed]).ok()?,
            meters,
        })
    }
}

impl Substitute for Aggregation {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if partition >= self.meters.len() {
            return internal_err!("there is no partition {partition} among {}", self.meters.len());
        }
        let (mut groups, meters) =
            (self.copy.execute(partition, context)?, Arc::clone(&self.meters));
        let measured = stream::poll_fn(move |cx| {
            let meter = meters[partition].lock().clone();
            let _entered = meter.as_ref().map(MemTracker::enter);
            groups.poll_next_unpin(cx)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.copy.schema(), measured)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.copy.metrics()
    }
}

#[derive(Clone, Debug)]
struct Feed {
    exprs: Vec<Expr>,
    meters: Meters,
}

/// Clears a partition's meter on drop, since the host may keep the plan for long.
struct Metering<'a>(&'a Lock<Option<MemTracker>>);

impl Drop for Metering<'_> {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}

impl PassThrough for Feed {
    const NAME: &str = "MemweirAggregateFeedExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (scope, meters) = (Scope::of(&context), Arc::clone(&self.meters));
        let mut batches = input.execute(partition, context)?;
        let Some(tracker) = scope.tracker.clone() else { return Ok(batches) };
        let mut slicer = Slicer::new(scope.batch_bytes, known_bytes(&self.exprs, &input.schema()));
        let slices = async_try_stream(move |mut emitter| async move {
            while let Some(batch) = batches.try_next().await? {
                slicer.start(batch);
                while let Some(slice) = slicer.next_slice(&tracker) {
                    let _room = scope.reserve(slice.bytes).await?;
                    let hand_over = async {
                        let metering = Metering(&meters[partition]);
                        *metering.0.lock() = MemTracker::current();
                        tokio::task::yield_now().await;
                        // This resumes when the node asks for more.
                        emitter.emit(slice.batch.clone()).await;
                    };
                    slicer.measure(&slice, &tracker, hand_over).await;
                }
            }
            Ok(())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), slices)))
    }
}
