//! External sort.

mod channel;
mod top_n;

use std::sync::Arc;

use channel::{CAPACITY_BLOCKS, Sender, channel};
use memweir::spill::{
    Latch, Merger, OperatorContext, PartitionQueue, Phase, Record, Sorter, Spillable,
};

use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{Encoded, SortCodec, SortKey, live_bytes, send_records};

/// Sorting a longer run costs more time than it saves in the merge.
const LONGEST_RUN_BYTES: usize = 64 << 20;

impl Flow {
    /// Sorts the rows. Ties come in any order.
    ///
    /// Every driver makes sorted runs, which stay in memory while there is room and are written
    /// when revoked. One driver merges them, in several passes if it cannot get a buffer for each,
    /// and another makes batches of the result.
    /// The minimum is a few blocks and batches for each driver. The largest row must fit twice in
    /// the merge, besides what the [crate's docs](crate#memory) say.
    pub fn sort(self, order: &[SortKey]) -> Result<Flow> {
        self.sort_first(order, usize::MAX)
    }

    /// Ends the merge after `count` rows.
    fn sort_first(self, order: &[SortKey], count: usize) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let codec = Arc::new(SortCodec::new(&schema, order)?);
        let (runs, sorted) = (Arc::new(PartitionQueue::new(1)), Latch::new());
        let layout = resources.sequence_layout();

        let minimum_bytes = resources.scratch_bytes() + Sorter::minimum_bytes(layout);
        let sink = Step::new("sort", minimum_bytes, layout.workspace_bytes(), {
            let (codec, runs) = (Arc::clone(&codec), Arc::clone(&runs));
            move |context| {
                // A run that stays in memory is held twice while it is sorted.
                let share = if context.may_spill_early() { 1 } else { 8 };
                let sorter = Arc::new(Sorter::new(
                    &context,
                    layout,
                    LONGEST_RUN_BYTES.min(resources.run_bytes(share, layout)),
                ));
                let (codec, runs, guard, state) =
                    (Arc::clone(&codec), Arc::clone(&runs), sorted.guard(), Arc::clone(&sorter));
                let operator = Operator::new(&context.clone(), async move |port: Port| {
                    make_runs(port, &context, &codec, &sorter).await?;
                    context.drain(0).await?;
                    // Until all are done, only this operator can be asked to spill its runs.
                    context.wait_for(&guard.arrive()).await;
                    runs.append(sorter.finish().await?);
                    Ok(())
                });
                operator.with_spillable(state)
            }
        });

        let ((sender, receiver), output_started) = (channel(layout.block_bytes()), Latch::new());
        let workspace_bytes =
            Merger::workspace_bytes(layout) + CAPACITY_BLOCKS * layout.block_bytes();
        let started = output_started.clone();
        let merger = Step::new("merge", 0, workspace_bytes, move |context| {
            let state = Arc::new(Merging {
                runs: Arc::clone(&runs),
                merger: Merger::new(&context, layout),
            });
            let (sender, merging) = (sender.clone(), Arc::clone(&state));
            let output_started = output_started.clone();
            Operator::new(&context.clone(), async move |_: Port| {
                // The merge takes all the buffers that it can get, and nothing revokes them. So it
                // waits until the output holds its minimum.
                context.wait_for(&output_started).await;
                merge(&context, &merging, &sender).await
            })
            .with_spillable(state)
        });
        let source = Step::new("sort output", 2 * resources.scratch_bytes(), 0, move |context| {
            let (codec, receiver) = (Arc::clone(&codec), receiver.clone());
            let started = started.guard();
            Operator::new(&context.clone(), async move |mut port: Port| {
                started.arrive();
                let mut wanted = count;
                loop {
                    let mut group = receiver.recv(&context).await;
                    for block in group.blocks.drain(..) {
                        let decode = |records: &[Record<'_>]| codec.decode(records);
                        let records = block.records().take(wanted).inspect(|_| wanted -= 1);
                        send_records(&mut port, &context, &resources, records, decode).await?;
                    }
                    if group.is_last || wanted == 0 {
                        return Ok(());
                    }
                }
            })
        });
        Ok(self.through(sink, schema, 1, source).helped_by(merger))
    }
}

async fn make_runs(
    mut port: Port,
    context: &OperatorContext,
    codec: &SortCodec,
    sorter: &Sorter,
) -> Outcome {
    let mut values = Encoded::default();
    while let Some(batch) = port.recv().await {
        let room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
        let keys = context.timed(Phase::Serialise, || {
            codec.encode_values(&batch, &mut values)?;
            codec.encode_keys(&batch)
        })?;
        drop((room, batch));
        sorter
            .push(values.len(), |row| Record { key: keys.row(row).data(), value: values.get(row) })
            .await?;
    }
    sorter.flush().await
}

/// The merge's revocable state: the runs that are still queued, and those that the merger has.
struct Merging {
    runs: Arc<PartitionQueue>,
    merger: Merger,
}

impl Spillable for Merging {
    fn revocable_bytes(&self) -> usize {
        self.runs.revocable_bytes() + self.merger.revocable_bytes()
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let freed_bytes = self.runs.spill_last(context, bytes)?;
        self.merger.spill(context, bytes.saturating_sub(freed_bytes)).await
    }
}

async fn merge(context: &OperatorContext, state: &Merging, sender: &Sender) -> Outcome {
    // The list of runs grows with the input, so it must not use up the workspace.
    let runs = std::iter::from_fn(|| state.runs.pop()).map(|(_, run)| run);
    context.side_tracker("runs").in_scope(|| state.merger.add(runs));
    sender.send_all(&state.merger, context).await
}
