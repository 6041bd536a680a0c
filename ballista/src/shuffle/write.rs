//! Runs a task's plan as one memweir query, into the shuffle files that its stage asks for.

use std::sync::Arc;

use ballista_core::execution_plans::{ShuffleWriterExec, SortShuffleWriterExec};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlanProperties, collect_partitioned};
use futures::{StreamExt, TryStreamExt, stream};
use memweir_datafusion::{PlanNeeds, SessionMemory};

use super::runs::Runs;
use super::{Destination, Written};
use crate::Node;
use crate::budget::{batch_bytes, shuffle_bytes};
use crate::streams::{in_pieces, leaf};

/// Writes `input` as the scheduler's `writer` would.
pub(crate) async fn write(
    writer: &Node,
    input: Node,
    destination: Destination,
    (memory, needs): (SessionMemory, PlanNeeds),
    context: Arc<TaskContext>,
) -> Result<Written> {
    let Some(by_hash) = writer.downcast_ref::<SortShuffleWriterExec>() else {
        return write_as_they_are(memory.rewrite(input, &context, needs)?, destination, context)
            .await;
    };
    let runs = Runs::new(by_hash, destination, &context);
    let plan = memory.rewrite(runs.over(input), &context, needs.without_partitions())?;
    collect_partitioned(plan, context).await?;
    Ok(std::mem::take(&mut *runs.written.lock()))
}

/// One file for each partition of `plan`.
async fn write_as_they_are(
    plan: Node,
    Destination { job, stage, task, partitions, work_dir }: Destination,
    context: Arc<TaskContext>,
) -> Result<Written> {
    // The writer numbers its files anew if it sees an exchange, such as one that the rewrite added.
    let (schema, partitioning) = (plan.schema(), plan.output_partitioning().clone());
    let hidden = leaf(schema, partitioning, None, move |partition, context| {
        let budget_bytes = shuffle_bytes(&context, plan.output_partitioning().partition_count());
        let most_bytes = batch_bytes(&plan.schema(), budget_bytes);
        let pieces = plan.execute(partition, context).map(|all| in_pieces(all, most_bytes));
        stream::iter([pieces]).try_flatten().boxed()
    })?;
    let writer = ShuffleWriterExec::try_new(job, stage, hidden, work_dir)?;
    let writer = writer.with_task_id(task).with_global_output_partition_ids(partitions);
    // Unlike `execute`, this stops when it is dropped.
    let files = writer.clone().execute_shuffle_write(context).await?;
    let mut written = Written::default();
    written.files.extend(files.into_iter().map(|(_, file)| file));
    written.add_metrics(&writer);
    Ok(written)
}
