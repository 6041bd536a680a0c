//! One flow that several others read: a common table expression.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memweir::spill::{Backlog, Latch, Partitioner, Phase, Record};

use crate::error::Result;
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{Encoded, RowCodec, live_bytes, make_batch, send_records};

/// Each writer's rows are dealt into this many segments, which the readers' drivers share out.
const SEGMENTS: usize = 4;

impl Flow {
    /// Runs this flow once, and gives `READERS` flows that each see all of its rows.
    ///
    /// The rows are kept as blocks in memory. When revoked they are written once, however many
    /// readers there are and wherever each has got to. They are freed when the last reader ends.
    /// The minimum is a few blocks and batches for each driver, and the largest row is as the
    /// [crate's docs](crate#memory) say.
    pub fn share<const READERS: usize>(self) -> Result<[Flow; READERS]> {
        let drivers = self.resources().drivers();
        self.share_among(drivers)
    }

    /// Each reader runs on `drivers` drivers.
    pub(crate) fn share_among<const READERS: usize>(
        self,
        drivers: usize,
    ) -> Result<[Flow; READERS]> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let codec = Arc::new(RowCodec::new(schema.fields(), 0)?);
        let (backlog, written) = (Backlog::default(), Latch::new());
        let layout = resources.layout(64, SEGMENTS);

        let sink = Step::new("cte", resources.scratch_bytes(), layout.workspace_bytes(), {
            let (codec, backlog) = (Arc::clone(&codec), backlog.clone());
            move |context| {
                let partitioner = Arc::new(Partitioner::new(&context, layout));
                let (codec, backlog, guard) =
                    (Arc::clone(&codec), backlog.clone(), written.guard());
                let state = Arc::clone(&partitioner);
                let operator = Operator::new(&context.clone(), async move |mut port: Port| {
                    let (mut rows, mut batches) = (Encoded::default(), 0);
                    while let Some(batch) = port.recv().await {
                        let room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
                        context.timed(Phase::Serialise, || {
                            codec.encode(batch.columns(), batch.num_rows(), &mut rows)
                        })?;
                        drop((room, batch));
                        // Any number will do for a hash: a whole batch goes to one segment.
                        batches += 1;
                        partitioner
                            .push(&vec![batches; rows.len()], |row| Record {
                                key: &[],
                                value: rows.get(row),
                            })
                            .await?;
                    }
                    context.wait_for(&guard.arrive()).await;
                    backlog.append(partitioner.finish()?);
                    context.drain(0).await
                });
                operator.with_spillable(state)
            }
        });
        let plan = self.end(sink);

        Ok(std::array::from_fn(|_| {
            let (codec, backlog, output) =
                (Arc::clone(&codec), backlog.clone(), Arc::clone(&schema));
            let next_segment = Arc::new(AtomicUsize::new(0));
            let source = Step::new(
                "cte scan",
                resources.scratch_bytes(),
                layout.reader_bytes(),
                move |context| {
                    let (codec, schema, next_segment) =
                        (Arc::clone(&codec), Arc::clone(&output), Arc::clone(&next_segment));
                    let backlog = Arc::new(backlog.clone());
                    let state = Arc::clone(&backlog);
                    let operator = Operator::new(&context.clone(), async move |mut port: Port| {
                        let decode = |records: &[Record<'_>]| {
                            let rows: Vec<_> = records.iter().map(|record| record.value).collect();
                            make_batch(&schema, codec.decode(&rows)?, rows.len())
                        };
                        while let Some(mut reader) = backlog.reader(
                            next_segment.fetch_add(1, Relaxed),
                            &context,
                            layout.reader_bytes(),
                        ) {
                            while let Some(block) = reader.next_block().await? {
                                send_records(
                                    &mut port,
                                    &context,
                                    &resources,
                                    block.records(),
                                    decode,
                                )
                                .await?;
                            }
                        }
                        Ok(())
                    });
                    operator.with_spillable(state)
                },
            );
            plan.source(Arc::clone(&schema), drivers, source)
        }))
    }
}
