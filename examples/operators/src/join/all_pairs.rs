//! Joins every row of one batch with every row of another.

use arrow::array::ArrayRef;
use memweir::spill::OperatorContext;

use super::bound::{BoundJoin, Condition};
use super::spec::JoinSide;
use super::tiles::{SizedColumns, Tiles};
use crate::error::Outcome;
use crate::plan::Port;
use crate::rows::{make_batch, send_pieces};

/// A batch of either side.
pub(super) struct Rows {
    /// The columns that the condition reads, in its order.
    tested: SizedColumns,
    pub(super) outputs: SizedColumns,
    pub(super) matched: Vec<bool>,
}

impl Rows {
    /// What each row takes besides its columns.
    pub(super) const LIST_BYTES: usize = 24;

    pub(super) fn new(join: &BoundJoin, side: JoinSide, carried: &[ArrayRef], rows: usize) -> Self {
        let own = if side == JoinSide::Left { &join.probe } else { &join.build };
        let tested = join.condition.iter().flat_map(|condition| &condition.columns);
        let tested = tested.filter(|&&(of, _)| of == side).map(|&(_, at)| carried[at].clone());
        Self {
            tested: SizedColumns::new(tested.collect(), rows),
            outputs: SizedColumns::new(carried[..own.output_count()].to_vec(), rows),
            matched: vec![false; rows],
        }
    }

    fn widest_bytes(&self) -> usize {
        self.tested.widest_bytes + self.outputs.widest_bytes
    }
}

/// Pairs that have met the condition, and have yet to be sent.
#[derive(Default)]
struct Met {
    probe_rows: Vec<u32>,
    build_rows: Vec<u32>,
    bytes: usize,
}

/// The pairs of the `probe_rows` of one batch, which ascend, with all rows of a build batch.
pub(super) struct AllPairs<'a> {
    pub(super) join: &'a BoundJoin,
    pub(super) context: &'a OperatorContext,
    pub(super) probe: &'a mut Rows,
    pub(super) probe_rows: &'a [u32],
    pub(super) build: &'a mut Rows,
}

impl AllPairs<'_> {
    /// Sets the match flags of both batches, and sends the pairs that are part of the result.
    pub(super) async fn run(mut self, port: &mut Port) -> Outcome {
        let Self { join, context, probe_rows, .. } = self;
        if let Some(condition) = &join.condition {
            return self.test_each(condition, port).await;
        }
        probe_rows.iter().for_each(|&row| self.probe.matched[row as usize] = true);
        self.build.matched.fill(true);
        if !join.join_type.gives_pairs() {
            return Ok(());
        }
        let step_bytes = self.step_bytes();
        let mut room = context.reserve(|| step_bytes).await?;
        let mut tiles =
            Tiles::new(&self.probe.outputs, probe_rows, &self.build.outputs, &join.resources)?;
        while let Some(tile) = tiles.next() {
            let pairs = make_batch(&join.schema, tiles.columns_of(&tile)?.concat(), tile.len())?;
            drop(room);
            send_pieces(port, pairs, &join.resources).await;
            room = context.reserve(|| step_bytes).await?;
        }
        Ok(())
    }

    /// What one tile, or one batch of output, takes.
    fn step_bytes(&self) -> usize {
        let widest_bytes = self.probe.widest_bytes() + self.build.widest_bytes();
        self.join.resources.scratch_bytes() + 2 * widest_bytes
    }

    async fn test_each(&mut self, condition: &Condition, port: &mut Port) -> Outcome {
        let (Self { join, context, .. }, step_bytes) = (&*self, self.step_bytes());
        let (join, context, resources) = (*join, *context, join.resources);
        let (probe, build, mut met) = (&mut *self.probe, &mut *self.build, Met::default());
        let outputs = [&probe.outputs, &build.outputs];
        let room = context.reserve(|| step_bytes).await?;
        let mut tiles = Tiles::new(&probe.tested, self.probe_rows, &build.tested, &resources)?;
        drop(room);
        while let Some(tile) = tiles.next() {
            // This is a safe point even if no pair is output, so a long loop can be cancelled.
            let room = context.reserve(|| step_bytes).await?;
            let mut sides = tiles.columns_of(&tile)?.map(Vec::into_iter);
            let inputs =
                condition.columns.iter().flat_map(|&(side, _)| sides[side as usize].next());
            let is_met = condition.test(inputs.collect(), tile.len())?;
            drop(room);
            for pair in is_met.values().set_indices() {
                let (probe_row, build_row) = tile.rows_of(pair);
                probe.matched[probe_row as usize] = true;
                build.matched[build_row as usize] = true;
                if !join.join_type.gives_pairs() {
                    continue;
                }
                met.probe_rows.push(probe_row);
                met.build_rows.push(build_row);
                met.bytes += outputs[0].row_bytes[probe_row as usize]
                    + outputs[1].row_bytes[build_row as usize];
                if met.probe_rows.len() == resources.batch_rows()
                    || met.bytes >= resources.batch_bytes()
                {
                    std::mem::take(&mut met).send(join, context, outputs, port).await?;
                }
            }
        }
        met.send(join, context, outputs, port).await
    }
}

impl Met {
    async fn send(
        self,
        join: &BoundJoin,
        context: &OperatorContext,
        [probe, build]: [&SizedColumns; 2],
        port: &mut Port,
    ) -> Outcome {
        let Self { probe_rows, build_rows, bytes } = self;
        let rows = probe_rows.len();
        if rows > 0 {
            let room = context.reserve(|| 2 * bytes).await?;
            let columns = [probe.take(probe_rows)?, build.take(build_rows)?].concat();
            drop(room);
            send_pieces(port, make_batch(&join.schema, columns, rows)?, &join.resources).await;
        }
        Ok(())
    }
}
