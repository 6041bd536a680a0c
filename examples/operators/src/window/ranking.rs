//! Functions of a row's place.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, UInt64Array};

use super::backlog::Needs;
use super::frame::{EdgeId, Frames};
use super::function::{Bound, Ranking};
use super::results::Results;
use crate::error::Result;

pub(super) struct RankingPass {
    ranking: Ranking,
    /// Only functions that need these have them, since rows wait until they are found.
    partition_end: Option<EdgeId>,
    peers_end: Option<EdgeId>,
}

impl RankingPass {
    pub(super) fn new(
        ranking: Ranking,
        frames: &mut Frames,
        needs: &mut Needs<'_>,
    ) -> Result<Self> {
        let mut end = |is_needed: bool, bound| {
            is_needed.then(|| frames.add_edge(&bound, true, needs)).transpose()
        };
        let counts_rows =
            matches!(ranking, Ranking::PercentRank | Ranking::CumeDist | Ranking::Ntile(_));
        Ok(Self {
            ranking,
            partition_end: end(counts_rows, Bound::Unbounded)?,
            peers_end: end(ranking == Ranking::CumeDist, Bound::Groups(0))?,
        })
    }

    pub(super) fn results(&self, frames: &Frames, from: usize) -> Results {
        let places = (from..).zip(&frames.places[from..]);
        let rows_before = |edge: Option<EdgeId>, at: usize| {
            edge.map_or(0, |edge| frames.edge(edge, at) - frames.places[at].partition_start)
        };
        let rows = |at| rows_before(self.partition_end, at);
        let values = match self.ranking {
            Ranking::RowNumber => numbers(places.map(|(_, it)| it.row - it.partition_start)),
            Ranking::Rank => numbers(places.map(|(_, it)| it.first_peer - it.partition_start)),
            Ranking::DenseRank => numbers(places.map(|(_, it)| it.group - it.first_group)),
            Ranking::Ntile(buckets) => numbers(
                places.map(|(at, it)| bucket(it.row - it.partition_start, rows(at), buckets.get())),
            ),
            Ranking::PercentRank => shares(
                places.map(|(at, it)| (it.first_peer - it.partition_start, (rows(at) - 1).max(1))),
            ),
            Ranking::CumeDist => {
                shares(places.map(|(at, _)| (rows_before(self.peers_end, at), rows(at))))
            }
        };
        Results::of_each(vec![values])
    }
}

fn numbers(from_zero: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(UInt64Array::from_iter_values(from_zero.map(|number| number + 1)))
}

fn shares(fractions: impl Iterator<Item = (u64, u64)>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(fractions.map(|(part, all)| part as f64 / all as f64)))
}

/// The bucket of `row` among `rows`, both from zero.
fn bucket(row: u64, rows: u64, buckets: u64) -> u64 {
    let (size, larger) = (rows / buckets, rows % buckets);
    if row < larger * (size + 1) { row / (size + 1) } else { (row - larger) / size }
}
