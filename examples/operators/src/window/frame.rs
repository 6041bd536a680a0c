//! Finds the partition, the peers and the frames of each row of the current chunk.
//!
//! Each bound is an *edge*: the first row of a frame, or the row after its last. An edge never moves
//! back, also from one partition to the next, so one cursor finds it for all rows.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, DynComparator, make_comparator};

use super::backlog::{Backlog, Cursor, Needs};
use super::chunk::Chunk;
use super::function::{Bound, Frame};
use super::marks::{PARTITION, PEER};
use crate::error::{OperatorError, Outcome, Result};

/// Where a row is. Peer groups are numbered through the whole input, from one.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) row: u64,
    pub(super) first_peer: u64,
    pub(super) partition_start: u64,
    pub(super) group: u64,
    /// The partition's first group.
    pub(super) first_group: u64,
}

#[derive(Clone, Copy)]
pub(super) struct EdgeId(usize);

#[derive(Clone, Copy)]
pub(super) struct FrameId {
    start: EdgeId,
    end: EdgeId,
}

/// The places and frames of the current chunk's rows. Functions with equal bounds share an edge.
#[derive(Default)]
pub(super) struct Frames {
    pub(super) places: Vec<Place>,
    edges: Vec<Edge>,
}

impl Frames {
    pub(super) fn add_frame(&mut self, frame: &Frame, needs: &mut Needs<'_>) -> Result<FrameId> {
        let start = self.add_edge(&frame.start, false, needs)?;
        Ok(FrameId { start, end: self.add_edge(&frame.end, true, needs)? })
    }

    pub(super) fn add_edge(
        &mut self,
        bound: &Bound,
        is_end: bool,
        needs: &mut Needs<'_>,
    ) -> Result<EdgeId> {
        // An end at an offset is the start at the next one.
        let (bound, is_end) = match *bound {
            Bound::Rows(offset) => (Bound::Rows(offset.saturating_add(is_end.into())), false),
            Bound::Groups(offset) => (Bound::Groups(offset.saturating_add(is_end.into())), false),
            _ => (bound.clone(), is_end),
        };
        let is_same = |edge: &Edge| edge.bound == bound && edge.is_end == is_end;
        if let Some(index) = self.edges.iter().position(is_same) {
            return Ok(EdgeId(index));
        }
        let key = match &bound {
            Bound::Range(offset) => Some(needs.argument(&offset.key)?),
            _ => None,
        };
        let follows_from_place =
            !is_end && matches!(bound, Bound::Unbounded | Bound::Rows(..=1) | Bound::Groups(0));
        let cursor = (!follows_from_place).then(|| needs.cursor());
        self.edges.push(Edge { bound, is_end, key, cursor, row: 0, groups: 0, found: Vec::new() });
        Ok(EdgeId(self.edges.len() - 1))
    }

    /// Moves on to `chunk`, which follows the last one.
    pub(super) async fn advance(&mut self, chunk: &Chunk, backlog: &mut Backlog<'_>) -> Outcome {
        let mut place = self.places.last().copied().unwrap_or_default();
        self.places.clear();
        self.places.reserve_exact(chunk.len());
        self.places.extend(chunk.rows.clone().zip(&chunk.marks[..]).map(|(row, &mark)| {
            place.row = row;
            if mark != PEER {
                (place.first_peer, place.group) = (row, place.group + 1);
            }
            if mark == PARTITION {
                (place.partition_start, place.first_group) = (row, place.group);
            }
            place
        }));
        for edge in &mut self.edges {
            edge.find(chunk, &self.places, backlog).await?;
        }
        Ok(())
    }

    /// The edge of the chunk's row `at`.
    #[inline]
    pub(super) fn edge(&self, edge: EdgeId, at: usize) -> u64 {
        self.edges[edge.0].found[at]
    }

    #[inline]
    pub(super) fn frame(&self, frame: FrameId, at: usize) -> Range<u64> {
        let end = self.edge(frame.end, at);
        self.edge(frame.start, at).min(end)..end
    }
}

struct Edge {
    bound: Bound,
    is_end: bool,
    /// The argument that is the key of a `RANGE` bound.
    key: Option<usize>,
    cursor: Option<Cursor>,
    /// Where the cursor is.
    row: u64,
    /// How many peer groups start before that.
    groups: u64,
    /// The edge of each row of the current chunk.
    found: Vec<u64>,
}

impl Edge {
    async fn find(
        &mut self,
        chunk: &Chunk,
        places: &[Place],
        backlog: &mut Backlog<'_>,
    ) -> Outcome {
        let Self { bound, is_end, key, cursor, row, groups, found } = self;
        found.clear();
        found.reserve_exact(places.len());
        let Some(cursor) = cursor else {
            found.extend(places.iter().map(|place| match *bound {
                Bound::Rows(offset) => {
                    place.row.saturating_add_signed(offset).max(place.partition_start)
                }
                Bound::Groups(_) => place.first_peer,
                _ => place.partition_start,
            }));
            return Ok(());
        };
        // The current rows' keys, and the value of the bound for each.
        let values: Option<(usize, &ArrayRef, ArrayRef)> = match (&*bound, *key) {
            (Bound::Range(offset), Some(key)) => {
                Some((key, &chunk.arguments[key], (offset.shift)(&chunk.arguments[key])?))
            }
            _ => None,
        };
        let comparator = |cursor: &Cursor| -> Result<Option<DynComparator>> {
            let (Bound::Range(offset), Some((key, _, goals))) = (&*bound, &values) else {
                return Ok(None);
            };
            let keys = cursor.chunk.arguments.get(*key);
            let comparator = keys.map(|keys| make_comparator(keys, goals, offset.options));
            comparator.transpose().map_err(OperatorError::Arrow)
        };
        let mut compare = comparator(cursor)?;

        for (at, place) in places.iter().enumerate() {
            let overflows = values
                .as_ref()
                .is_some_and(|(_, keys, goals)| goals.is_null(at) && keys.is_valid(at));
            loop {
                if !cursor.chunk.holds(*row) {
                    if !backlog.seek(cursor, *row).await? {
                        break;
                    }
                    compare = comparator(cursor)?;
                }
                let index = cursor.chunk.index(*row);
                let mark = cursor.chunk.marks[index];
                let group = *groups + u64::from(mark != PEER);
                let has_arrived = || match (&*bound, &compare) {
                    (Bound::Rows(offset), _) => *row >= place.row.saturating_add_signed(*offset),
                    (Bound::Groups(offset), _) => {
                        group >= place.group.saturating_add_signed(*offset)
                    }
                    (Bound::Range(offset), _) if overflows => !offset.follows,
                    (_, Some(compare)) if *is_end => compare(index, at).is_gt(),
                    (_, Some(compare)) => compare(index, at).is_ge(),
                    _ => false,
                };
                let ends_partition = mark == PARTITION && *row > place.row;
                if ends_partition || *row >= place.partition_start && has_arrived() {
                    break;
                }
                (*row, *groups) = (*row + 1, group);
            }
            found.push(*row);
        }
        Ok(())
    }
}
