//! One flow that several others read: a common table expression.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::RecordBatch;
use memweir::spill::{
    Backlog, BacklogReader, Block, Latch, OperatorContext, Partitioner, Phase, Record, SpillLayout,
};

use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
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
        let (backlog, encoder) = (Backlog::default(), Arc::clone(&codec));
        let plan = self.end(backlog_sink("cte", resources, &backlog, move |batch, rows| {
            encoder.encode(batch.columns(), batch.num_rows(), rows)
        }));

        Ok(std::array::from_fn(|_| {
            let (codec, backlog, output) =
                (Arc::clone(&codec), backlog.clone(), Arc::clone(&schema));
            let next_segment = Arc::new(AtomicUsize::new(0));
            let (minimum_bytes, workspace_bytes) =
                (resources.scratch_bytes(), BacklogScan::workspace_bytes(&resources));
            let source = Step::new("cte scan", minimum_bytes, workspace_bytes, move |context| {
                let (codec, schema, next_segment) =
                    (Arc::clone(&codec), Arc::clone(&output), Arc::clone(&next_segment));
                let backlog = Arc::new(backlog.clone());
                let state = Arc::clone(&backlog);
                let operator = Operator::new(&context.clone(), async move |mut port: Port| {
                    let decode = |records: &[Record<'_>]| {
                        let rows: Vec<_> = records.iter().map(|record| record.value).collect();
                        make_batch(&schema, codec.decode(&rows)?, rows.len())
                    };
                    let mut scan = BacklogScan::new(&backlog, &context, &resources, next_segment);
                    while let Some(block) = scan.next_block().await? {
                        send_records(&mut port, &context, &resources, block.records(), decode)
                            .await?;
                    }
                    Ok(())
                });
                operator.with_spillable(state)
            });
            plan.source(Arc::clone(&schema), drivers, source)
        }))
    }
}

fn layout(resources: &Resources) -> SpillLayout {
    resources.layout(64, SEGMENTS)
}

/// A sink that adds its rows to `backlog`, as the values that `encode` makes of them.
pub(crate) fn backlog_sink(
    label: &str,
    resources: Resources,
    backlog: &Backlog,
    encode: impl Fn(&RecordBatch, &mut Encoded) -> Result<()> + Send + Sync + 'static,
) -> Arc<Step> {
    let (encode, backlog, written) = (Arc::new(encode), backlog.clone(), Latch::new());
    let layout = layout(&resources);
    Step::new(label, resources.scratch_bytes(), layout.workspace_bytes(), move |context| {
        let partitioner = Arc::new(Partitioner::new(&context, layout));
        let (encode, backlog, guard) = (Arc::clone(&encode), backlog.clone(), written.guard());
        let state = Arc::clone(&partitioner);
        let operator = Operator::new(&context.clone(), async move |mut port: Port| {
            let (mut rows, mut batches) = (Encoded::default(), 0);
            while let Some(batch) = port.recv().await {
                let room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
                context.timed(Phase::Serialise, || encode(&batch, &mut rows))?;
                drop((room, batch));
                // Any number will do for a hash: a whole batch goes to one segment.
                batches += 1;
                let record_at = |row| Record { key: &[], value: rows.get(row) };
                partitioner.push(&vec![batches; rows.len()], record_at).await?;
            }
            context.wait_for(&guard.arrive()).await;
            backlog.append(partitioner.finish()?);
            context.drain(0).await
        });
        operator.with_spillable(state)
    })
}

/// Reads the segments of a backlog in order. Scans with the same `next_segment` share them out.
pub(crate) struct BacklogScan<'a> {
    backlog: &'a Backlog,
    context: &'a OperatorContext,
    buffer_bytes: usize,
    next_segment: Arc<AtomicUsize>,
    reader: Option<BacklogReader<'a>>,
}

impl<'a> BacklogScan<'a> {
    pub(crate) fn workspace_bytes(resources: &Resources) -> usize {
        layout(resources).reader_bytes()
    }

    pub(crate) fn new(
        backlog: &'a Backlog,
        context: &'a OperatorContext,
        resources: &Resources,
        next_segment: Arc<AtomicUsize>,
    ) -> Self {
        let buffer_bytes = Self::workspace_bytes(resources);
        Self { backlog, context, buffer_bytes, next_segment, reader: None }
    }

    pub(crate) async fn next_block(&mut self) -> Outcome<Option<Block>> {
        loop {
            if let Some(reader) = &mut self.reader
                && let Some(block) = reader.next_block().await?
            {
                return Ok(Some(block));
            }
            let segment = self.next_segment.fetch_add(1, Relaxed);
            self.reader = self.backlog.reader(segment, self.context, self.buffer_bytes);
            if self.reader.is_none() {
                return Ok(None);
            }
        }
    }
}
