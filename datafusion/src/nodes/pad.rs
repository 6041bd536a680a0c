//! Changes a node's number of partitions without depending on the order of its batches.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;

use super::pass_through::PassThrough;
use crate::Node;

/// Input partition `n` goes to output partition `n % partitions`. Any further outputs are empty.
#[derive(Clone, Debug)]
pub(crate) struct Pad {
    pub(crate) partitions: usize,
}

impl PassThrough for Pad {
    const NAME: &str = "MemweirPadExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let own = (partition..input.output_partitioning().partition_count())
            .step_by(self.partitions)
            .map(|partition| input.execute(partition, Arc::clone(&context)));
        let batches = futures::stream::iter(own.collect::<Result<Vec<_>>>()?).flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    }
}
