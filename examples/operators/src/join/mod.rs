//! Hybrid hash join.
//!
//! The build side is partitioned by hash, and as many partitions as fit stay in memory. Probe rows
//! of those are joined at once. The others follow their partitions to disk, and the pairs are
//! joined afterwards.

mod alone;
mod build;
mod matcher;
mod probe;
mod restore;
mod shape;
mod side;
mod spec;
mod state;
mod table;

use std::sync::Arc;

use memweir::spill::Latch;
use shape::Shape;
pub use spec::{Join, JoinSide, JoinType};
use state::JoinState;

use crate::error::Result;
use crate::plan::{Flow, Step};

/// The right side of a join, from [`Flow::build_side`].
#[derive(Debug)]
#[must_use = "give it to `Flow::probe`"]
pub struct BuildSide {
    flow: Flow,
    turn: usize,
}

impl Flow {
    /// Joins this flow, the left side, with `right`.
    ///
    /// The result has the left columns, then the right ones, with `_right` added to a name that
    /// clashes. Semi, anti, mark and NOT IN joins give one side's columns alone. Keys of different
    /// integer widths, decimal scales, time units or string layouts are compared by value.
    ///
    /// It is a hybrid hash join that builds on `right`, and sifts the left rows by its keys where
    /// those without a match are not wanted. If the right side shows that no left row can matter,
    /// what has yet to run of the left side is skipped. When revoked it writes whole build
    /// partitions, also in mid-probe, and keeps the rest. A partition that does not fit when it is
    /// read back is split again. One that splitting does not shrink, as with one hot key, is joined
    /// in chunks, each against all of its probe rows. The minimum for each driver is an open block
    /// for each partition, 32 blocks for a chunk, and a few batches. In chunks, a join that can give
    /// left rows without a partner takes a bit for each of them besides. The largest row is as the
    /// [crate's docs](crate#memory) say.
    pub fn join(mut self, mut right: Flow, join: &Join) -> Result<Flow> {
        if join.may_sift_left() {
            for (left_key, right_key) in join.keys[0].iter().zip(&join.keys[1]) {
                let sieve;
                (right, sieve) = right.gather_keys(right_key)?;
                self = self.sift(left_key, &sieve)?;
            }
        }
        self.probe(right.build_side(), join)
    }

    /// Makes this flow the right side of a join that is built before any flow that is ended later.
    /// So what its rows reveal can narrow all of the left side's work.
    pub fn build_side(self) -> BuildSide {
        BuildSide { turn: self.plan.next_turn(), flow: self }
    }

    /// [`join`](Self::join) with a right side whose turn is fixed already. It adds no
    /// [`sift`](Self::sift), which its caller can put further down.
    pub fn probe(self, right: BuildSide, join: &Join) -> Result<Flow> {
        let BuildSide { flow: right, turn } = right;
        self.require_plan(&right.plan)?;
        let resources = self.resources();
        let shape = Arc::new(Shape::new(&self.schema, &right.schema, join, resources)?);
        let (partitions, left_unwanted) = (shape.layout.partitions(), Latch::new());
        let state = Arc::new(JoinState::new(partitions, self.drivers(), left_unwanted.guard()));
        self.stop_upstream_on(&left_unwanted);
        let (schema, layout) = (Arc::clone(&shape.schema), shape.layout);

        let build_turns = right.end_in(
            turn,
            Step::new("hash_join build", resources.scratch_bytes(), layout.workspace_bytes(), {
                let (shape, state, built) = (Arc::clone(&shape), Arc::clone(&state), Latch::new());
                move |context| {
                    build::operator(context, Arc::clone(&shape), Arc::clone(&state), built.guard())
                }
            }),
        );
        // The reader of a chunked build side stays open from one chunk to the next.
        let minimum_bytes = shape.probe_bytes() + shape.least_chunk_bytes() + layout.reader_bytes();
        let workspace_bytes = layout.workspace_bytes() + layout.reader_bytes();
        let latches = [Latch::new(), Latch::new()];
        let probe = Step::new("hash_join probe", minimum_bytes, workspace_bytes, move |context| {
            probe::operator(
                context,
                Arc::clone(&shape),
                Arc::clone(&state),
                latches.each_ref().map(Latch::guard),
            )
        });
        Ok(self.then(schema, probe).fed_by(build_turns))
    }
}
