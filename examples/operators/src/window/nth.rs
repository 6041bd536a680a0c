//! Functions that give one value of the frame.
//!
//! The rows that count are numbered within their partition. The numbers at the frame's edges give
//! the number of the wanted row, which never falls as the frame moves.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};

use super::backlog::{Backlog, Cursor, Needs};
use super::frame::{FrameId, Frames};
use super::function::{Bound, Frame};
use super::results::Results;
use crate::error::{Outcome, Result};

/// The default, and the chunks that one set of results may keep.
const MOST_ARRAYS: usize = 4;

pub(super) struct NthPass {
    argument: usize,
    frame: FrameId,
    nth: i64,
    default: ArrayRef,
    /// Once a row is found, it is the result for the rest of its partition.
    is_final: bool,
    /// At the frame's start and end. An edge has none if its row tells how many rows count.
    edges: [Option<Counter>; 2],
    wanted: Counter,
    ignores_nulls: bool,
    partition_start: u64,
}

/// A cursor that counts the values that are not NULL.
struct Counter {
    cursor: Cursor,
    row: u64,
    /// Those of the partition before `row`.
    values: u64,
}

impl Counter {
    /// Moves on until it is at `end`, or at the value that has `values` before it.
    async fn advance(
        &mut self,
        argument: usize,
        end: u64,
        values: u64,
        backlog: &mut Backlog<'_>,
    ) -> Outcome {
        while self.row < end {
            if !self.cursor.chunk.holds(self.row) {
                backlog.seek(&mut self.cursor, self.row).await?;
            }
            let chunk = &self.cursor.chunk;
            let nulls = chunk.arguments[argument].nulls();
            while self.row < end.min(chunk.rows.end) {
                let is_value = nulls.is_none_or(|nulls| nulls.is_valid(chunk.index(self.row)));
                if is_value && self.values == values {
                    return Ok(());
                }
                (self.row, self.values) = (self.row + 1, self.values + u64::from(is_value));
            }
        }
        Ok(())
    }
}

impl NthPass {
    pub(super) fn new(
        argument: &str,
        frame: &Frame,
        nth: i64,
        ignores_nulls: bool,
        default: &ArrayRef,
        frames: &mut Frames,
        needs: &mut Needs<'_>,
    ) -> Result<Self> {
        let start_moves = frame.start != Bound::Unbounded;
        let (argument, frame) = (needs.argument(argument)?, frames.add_frame(frame, needs)?);
        let mut counter = || Counter { cursor: needs.cursor(), row: 0, values: 0 };
        Ok(Self {
            argument,
            frame,
            nth,
            default: Arc::clone(default),
            is_final: nth > 0 && !start_moves,
            edges: [ignores_nulls && start_moves, ignores_nulls].map(|it| it.then(&mut counter)),
            wanted: counter(),
            ignores_nulls,
            partition_start: 0,
        })
    }

    pub(super) async fn results(
        &mut self,
        frames: &Frames,
        from: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<Results> {
        let mut arrays = vec![Arc::clone(&self.default)];
        let mut picks = Vec::with_capacity(frames.places.len() - from);
        let (mut last_chunk, mut settled_row) = (None, 0);
        for (at, place) in (from..).zip(&frames.places[from..]) {
            if arrays.len() == MOST_ARRAYS {
                break;
            }
            if place.partition_start != self.partition_start {
                self.partition_start = place.partition_start;
                for counter in self.edges.iter_mut().flatten().chain([&mut self.wanted]) {
                    (counter.row, counter.values) = (place.partition_start, 0);
                }
            }
            let frame = frames.frame(self.frame, at);
            let mut counts = [frame.start, frame.end].map(|row| row - place.partition_start);
            for (count, counter) in counts.iter_mut().zip(&mut self.edges) {
                if let Some(counter) = counter {
                    let edge = place.partition_start + *count;
                    counter.advance(self.argument, edge, u64::MAX, backlog).await?;
                    *count = counter.values;
                }
            }
            let number = match self.nth {
                1.. => counts[0].checked_add_signed(self.nth - 1),
                _ => counts[1].checked_add_signed(self.nth),
            };
            let Some(number) = number.filter(|number| (counts[0]..counts[1]).contains(number))
            else {
                picks.push((0, 0));
                continue;
            };

            let wanted = &mut self.wanted;
            match self.ignores_nulls {
                true => wanted.advance(self.argument, frame.end, number, backlog).await?,
                false => wanted.row = place.partition_start + number,
            }
            if !wanted.cursor.chunk.holds(wanted.row) {
                backlog.seek(&mut wanted.cursor, wanted.row).await?;
            }
            let chunk = &wanted.cursor.chunk;
            if last_chunk.replace(chunk.rows.start) != Some(chunk.rows.start) {
                arrays.push(Arc::clone(&chunk.arguments[self.argument]));
            }
            picks.push((arrays.len() - 1, chunk.index(wanted.row)));
            settled_row = if self.is_final { place.row } else { 0 };
        }
        for counter in self.edges.iter().flatten() {
            backlog.skip_to(&counter.cursor, counter.row);
        }
        backlog.skip_to(&self.wanted.cursor, self.wanted.row.max(settled_row));
        Ok(Results::new(arrays, picks))
    }
}
