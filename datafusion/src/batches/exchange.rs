//! `RepartitionExec`, with its batches joined by bytes after the exchange and not by rows before it.
//!
//! The exchange declares what waits in it to the query's pool, and spills what that refuses.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::Boundedness;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{Partitioning, PlanProperties};
use futures::{TryStreamExt, stream};
use memweir_operators::batches::{compact, cut};

use super::node::Substitute;
use super::output::{Output, Scope};
use crate::Node;
use crate::exec::stateless::expansion::is_narrow;
use crate::nodes::PassThrough;

pub(super) struct Exchange {
    node: Node,
    uncoalesced: Node,
}

impl Exchange {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let exchange = node.downcast_ref::<RepartitionExec>()?;
        if exchange.preserve_order() || is_narrow(&node.schema()) {
            return None;
        }
        Some(Self { node: Arc::clone(node), uncoalesced: uncoalesced(exchange, None).ok()? })
    }
}

/// A copy of `exchange` that passes batches on as they come. It reads `only` one input partition, or
/// all.
pub(super) fn uncoalesced(exchange: &RepartitionExec, only: Option<usize>) -> Result<Node> {
    // An exchange joins no batches of an input that may never end.
    let endless = Boundedness::Unbounded { requires_infinite_memory: false };
    let mut properties =
        PlanProperties::clone(exchange.input().properties()).with_boundedness(endless);
    if only.is_some() {
        properties = properties.with_partitioning(Partitioning::UnknownPartitioning(1));
    }
    // A round-robin exchange copies nothing, and its partitions depend on the input's batches.
    let cuts = !matches!(exchange.partitioning(), Partitioning::RoundRobinBatch(_));
    let input = Feed { only, cuts }.over(Arc::clone(exchange.input()), Arc::new(properties));
    Ok(Arc::new(RepartitionExec::try_new(input, exchange.partitioning().clone())?))
}

impl Substitute for Exchange {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let scope = Scope::of(&context);
        let mut input = self.uncoalesced.execute(partition, context)?;
        // The exchange has counted these rows.
        let unused = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), partition);
        Ok(Output::stream(&self.node, &scope, unused, move |mut output| async move {
            while let Some(batch) = input.try_next().await? {
                output.send(batch).await?;
            }
            Ok(output)
        }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.uncoalesced.metrics()
    }
}

/// The input of an exchange.
#[derive(Clone, Debug)]
struct Feed {
    only: Option<usize>,
    cuts: bool,
}

impl PassThrough for Feed {
    const NAME: &str = "MemweirFeedExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batch_bytes = Scope::of(&context).batch_bytes;
        let batches = input.execute(self.only.unwrap_or(partition), context)?;
        Ok(fit_to_wait(batches, if self.cuts { batch_bytes } else { usize::MAX }, batch_bytes))
    }
}

/// `input` cut to `most_bytes`, with a copy of each piece that would keep large buffers alive.
pub(super) fn fit_to_wait(
    input: SendableRecordBatchStream,
    most_bytes: usize,
    batch_bytes: usize,
) -> SendableRecordBatchStream {
    let schema = input.schema();
    let pieces = input.map_ok(move |batch| {
        let pins_much = batch.get_array_memory_size() > 2 * batch_bytes;
        let pieces = cut(&batch, usize::MAX, most_bytes);
        stream::iter(pieces.map(move |piece| Ok(if pins_much { compact(&piece)? } else { piece })))
    });
    Box::pin(RecordBatchStreamAdapter::new(schema, pieces.try_flatten()))
}
