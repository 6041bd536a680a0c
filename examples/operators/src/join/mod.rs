//! Hybrid hash join, and a nested-loop join for when there are no keys.
//!
//! A small build side is one table. A larger one is partitioned by hash, and as many partitions as fit
//! stay in memory. Probe rows of those are joined at once. The others follow their partitions to
//! disk, and the pairs are joined afterwards.

mod all_pairs;
mod bound;
mod build;
mod build_rows;
mod chunks;
mod index;
mod keys;
mod lookup;
mod matcher;
mod nested_loop;
mod pass;
mod probe;
mod rank_index;
mod restore;
mod restored;
mod side;
mod spec;
mod state;
mod table;
mod tiles;
mod unpaired;

use std::sync::Arc;

use bound::BoundJoin;
use memweir::spill::Latch;
pub use spec::{Join, JoinSide, JoinType};
use state::JoinState;

use crate::error::Result;
use crate::plan::{Flow, Step};

/// The right side of a join, from [`Flow::build_side`].
#[derive(Debug)]
#[must_use = "give it to `Flow::probe`"]
pub struct BuildSide {
    flow: Flow,
    pipeline: usize,
}

impl BuildSide {
    /// Lets it be built beside the pipeline before it, so that small inputs leave no core idle. The
    /// plan's minimum then covers both. Its streams must not depend on that pipeline, and a runtime
    /// filter from there may come too late to drop anything. It may also be read, and fail, where the
    /// other would have shown that it is not needed.
    ///
    /// It changes nothing if its rows come through another pipeline, or with one driver.
    pub fn starting_early(self) -> Self {
        if self.flow.is_leaf && self.flow.resources().drivers() > 1 {
            self.flow.plan.start_early(self.pipeline);
        }
        self
    }
}

impl Flow {
    /// Joins this flow, the left side, with `right`.
    ///
    /// The result has the left columns, then the right ones, with `_right` added to a name that
    /// clashes. Semi, anti, mark and NOT IN joins give one side's columns alone. Keys of different
    /// integer widths, decimal scales, time units or string layouts are compared by value.
    ///
    /// It is a hybrid hash join that builds on `right`, and applies a runtime filter of its keys to
    /// the left rows where unmatched ones are not wanted. If the right side shows that no left row
    /// can matter, what has yet to run of the left side is skipped. Dense integer keys are found by
    /// their rank in a bitmap, with no hashing. A right side of up to a sixteenth of the plan's
    /// memory, and at most 16 MiB, is not partitioned.
    ///
    /// When revoked it writes whole build partitions, also in mid-probe, and keeps the rest. A
    /// partition that does not fit when it is read back is joined in two or three chunks, each against
    /// all of its probe rows, or else split again. One that splitting does not shrink, as with one hot
    /// key, takes more chunks. An unpartitioned table, or one that was read back, is revoked only as a
    /// last resort, and the join then resumes at the same pair.
    ///
    /// The minimum for each driver is an open block for each partition, 32 blocks for a chunk, and a
    /// few batches. In chunks, a join that can give left rows without a partner takes a bit for each
    /// of them besides. The largest row is as the [crate's docs](crate#memory) say.
    ///
    /// With no keys it is a block nested-loop join. The right rows are written once when revoked,
    /// and read once for each chunk of left rows. Its minimum is a few blocks and batches for each
    /// driver. One that can give right rows without a partner takes a bit for each of them besides.
    pub fn join(mut self, mut right: Flow, join: &Join) -> Result<Flow> {
        if join.may_filter_left() {
            let mut filters = Vec::new();
            for right_key in &join.keys[1] {
                let filter;
                (right, filter) = right.build_runtime_filter(right_key)?;
                filters.push(filter);
            }
            let filters: Vec<_> = join.keys[0].iter().map(String::as_str).zip(&filters).collect();
            self = self.apply_runtime_filters(&filters)?;
        }
        self.probe(right.build_side(), join)
    }

    /// Makes this flow the right side of a join that is built before any flow that is ended later.
    /// Its runtime filters are then ready before any of the left side runs, but for a build side
    /// there that [starts early](BuildSide::starting_early).
    pub fn build_side(self) -> BuildSide {
        BuildSide { pipeline: self.plan.next_pipeline(), flow: self }
    }

    /// [`join`](Self::join) with a right side whose place in the plan is fixed already. It adds no
    /// [runtime filter](Self::apply_runtime_filter), so the caller can apply one nearer to the scan.
    pub fn probe(self, right: BuildSide, join: &Join) -> Result<Flow> {
        self.require_plan(&right.flow.plan)?;
        let resources = self.resources();
        let bound = BoundJoin::new(&self.schema, &right.flow.schema, join, resources)?;
        if join.keys[0].is_empty() {
            return Ok(nested_loop::add(self, right, bound));
        }
        let (BuildSide { flow: right, pipeline }, join) = (right, Arc::new(bound));
        let (partitions, left_unwanted) = (join.layout.partitions(), Latch::new());
        let state = Arc::new(JoinState::new(partitions, self.drivers(), left_unwanted.guard()));
        self.stop_upstream_on(&left_unwanted);
        let (schema, layout) = (Arc::clone(&join.schema), join.layout);

        // Partitioning the gathered rows takes the lists of one batch.
        let workspace_bytes = layout.workspace_bytes() + resources.batch_bytes();
        let build = Step::new("hash_join build", resources.scratch_bytes(), workspace_bytes, {
            let (join, state) = (Arc::clone(&join), Arc::clone(&state));
            let latches = [Latch::new(), Latch::new()];
            move |context| {
                let guards = latches.each_ref().map(Latch::guard);
                build::operator(context, Arc::clone(&join), Arc::clone(&state), guards)
            }
        });
        let build_pipelines = right.end_in(pipeline, build);
        // What was read ahead for a chunk may still be in flight while the chunk is probed.
        let minimum_bytes = join.probe_bytes() + join.least_chunk_bytes() + layout.reader_bytes();
        let workspace_bytes = layout.workspace_bytes() + layout.reader_bytes();
        let latches = [(); 3].map(|()| Latch::new());
        let probe = Step::new("hash_join probe", minimum_bytes, workspace_bytes, move |context| {
            probe::operator(
                context,
                Arc::clone(&join),
                Arc::clone(&state),
                latches.each_ref().map(Latch::guard),
            )
        });
        Ok(self.then(schema, probe).fed_by(build_pipelines))
    }
}
