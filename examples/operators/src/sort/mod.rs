//! External sort.

mod merge;
mod queue;
mod top_n;

use std::sync::Arc;

use memweir::spill::{Latch, OperatorContext, PartitionQueue, Phase, Record, Sorter};
use merge::Merge;

use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{Encoded, SortCodec, SortKey, live_bytes};

/// Sorting a longer run costs more time than it saves in the merge.
const LONGEST_RUN_BYTES: usize = 64 << 20;

impl Flow {
    /// Sorts the rows. Ties come in any order.
    ///
    /// Every driver makes sorted runs, which stay in memory while there is room and are written
    /// when revoked. All drivers merge them by ranges of keys, as far as memory is free for that, and
    /// one gives the batches in order. Runs that cannot each get a buffer are first merged by that one.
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
                let run_bytes = LONGEST_RUN_BYTES.min(resources.run_bytes(share, layout));
                let sorter = Sorter::new(&context, layout, run_bytes);
                let sorter = Arc::new(sorter.with_row_layout(codec.layout()));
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

        let merge = Merge::new(codec, resources);
        let helpers = std::iter::repeat_n(Arc::clone(&merge).helper(), resources.drivers() - 1);
        Ok(helpers.fold(self.through(sink, schema, 1, merge.output(runs, count)), Flow::helped_by))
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
            .push(
                values.len(),
                #[inline(always)]
                |row| Record { key: keys.get(row), value: values.get(row) },
            )
            .await?;
    }
    sorter.flush().await
}
