//! Window functions over sorted rows.
//!
//! The input is a *backlog* of numbered rows, which several *cursors* read, each forward only: one
//! at the current row, one for each bound of a frame, and those of the functions. The foremost
//! cursor pulls the input, and rows behind the last are dropped. So rows wait only while some
//! function needs them, and what waits can be revoked. No partition, peer group or frame has to fit
//! in memory, and one batch may hold any number of them.

mod aggregate;
mod backlog;
mod blocks;
mod chunk;
mod custom;
mod extreme;
mod frame;
mod function;
mod marks;
mod named;
mod nth;
mod passes;
mod ranking;
mod results;

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use backlog::Backlog;
use blocks::Blocks;
use chunk::ChunkCodec;
pub use function::{
    Bound, Factory, Frame, FrameAccumulator, Function, PartitionEvaluator, RangeOffset, Ranking,
    WindowCall,
};
use marks::Marker;
use memweir::spill::OperatorContext;
pub use named::WindowFunction;
use passes::Passes;

use crate::error::{Outcome, Result, column_indices};
use crate::map::expanded;
use crate::names::with_unique_names;
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{make_batch, send_pieces};

impl Flow {
    /// Gives every row with the results of `calls` appended, in the order that the rows came. A name
    /// that is taken gets `_1`, `_2` and so on.
    ///
    /// The flow must be in window order already, as after a [sort](Self::sort). A partition is a
    /// stretch of rows that are equal in `partition_by`, and its *peers* are equal in `order_by` too.
    /// A flow with several drivers has no order, and is first gathered on one.
    ///
    /// A row is given out as soon as its results are known. The rows between it and the bounds of its
    /// frames wait in blocks, which are written when revoked. The minimum is a few batches for each
    /// function, and the largest row must fit once for each cursor. What a [`FrameAccumulator`] or a
    /// [`PartitionEvaluator`] holds cannot be revoked: it is reserved for, and may be refused.
    pub fn window_in_order(
        self,
        partition_by: &[impl AsRef<str>],
        order_by: &[impl AsRef<str>],
        mut calls: Vec<WindowCall>,
    ) -> Result<Flow> {
        let (input, resources) = (Arc::clone(&self.schema), self.resources());
        calls.iter_mut().for_each(|call| call.field = expanded(&call.field));
        let (_, needs) = Passes::bind(&input, &calls)?;
        let fields = input.fields().iter().chain(calls.iter().map(|call| &call.field));
        let fields = with_unique_names(fields.cloned().collect());
        let schema = Arc::new(Schema::new_with_metadata(fields, input.metadata().clone()));

        // Each cursor holds a batch, and each function its results and the batches that they are in.
        let batches = needs.cursors + 4 * calls.len();
        let minimum_bytes = 3 * resources.scratch_bytes() + batches * resources.batch_bytes();
        let workspace_bytes = (needs.cursors + 1) * backlog::reader_bytes(&resources);
        let window = Arc::new(Window {
            marker: Marker::new(
                &input,
                column_indices(&input, partition_by)?,
                column_indices(&input, order_by)?,
            )?,
            codec: ChunkCodec::new(&input, needs.columns)?,
            input,
            calls,
            schema: Arc::clone(&schema),
            resources,
        });
        let step = Step::new("window", minimum_bytes, workspace_bytes, move |context| {
            let (window, blocks) = (Arc::clone(&window), Arc::new(Blocks::default()));
            let spillable = Arc::clone(&blocks);
            Operator::new(&context.clone(), async move |port: Port| {
                window.run(port, &context, &blocks).await
            })
            .with_spillable(spillable)
        });
        let [gathered] = if self.drivers() > 1 { self.share_among(1)? } else { [self] };
        Ok(gathered.then(schema, step))
    }
}

struct Window {
    input: SchemaRef,
    calls: Vec<WindowCall>,
    marker: Marker,
    codec: ChunkCodec,
    schema: SchemaRef,
    resources: Resources,
}

impl Window {
    async fn run(&self, port: Port, context: &OperatorContext, blocks: &Blocks) -> Outcome {
        let Self { marker, codec, resources, .. } = self;
        let (mut passes, needs) = Passes::bind(&self.input, &self.calls)?;
        let mut backlog =
            Backlog::new(port, context, blocks, marker, codec, *resources, needs.cursors);
        while let Some(chunk) = passes.next_chunk(&mut backlog).await? {
            let input = make_batch(&self.input, codec.input_of(&chunk), chunk.len())?;
            let mut done = 0;
            while done < chunk.len() {
                let (rows, results) = passes.results_from(done, &mut backlog).await?;
                let columns = [input.slice(done, rows).columns(), &results].concat();
                drop(results);
                let output = make_batch(&self.schema, columns, rows)?;
                send_pieces(&mut backlog.port, output, resources).await;
                done += rows;
            }
        }
        Ok(())
    }
}
