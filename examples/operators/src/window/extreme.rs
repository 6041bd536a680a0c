//! The least or greatest value of a moving frame.
//!
//! The candidates are a monotonic queue: the rows of the frame that no later row beats. Sorted values
//! would all be in it. So a chunk in the middle of the frame keeps only its best row, and gets the
//! others back when the frame's start reaches it.

use std::collections::VecDeque;

use arrow::array::new_null_array;
use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use arrow::row::{OwnedRow, RowConverter, Rows, SortField};
use memweir::spill::OperatorContext;

use super::backlog::{Backlog, Cursor, Needs};
use super::chunk::Chunk;
use super::frame::{FrameId, Frames};
use super::function::Frame;
use super::results::Results;
use crate::error::{OperatorError, Outcome, Result};
use crate::rows::{cast_exactly, live_bytes};

/// What a candidate takes besides its value, in a queue that doubles.
const CANDIDATE_BYTES: usize = 2 * size_of::<(u64, OwnedRow)>() + 16;

pub(super) struct ExtremePass {
    frame: FrameId,
    keys: Keys,
    candidates: VecDeque<(u64, OwnedRow)>,
    start: Cursor,
    end: Cursor,
    /// The keys of the chunk of `end`.
    end_keys: Rows,
    /// The next row to enter the frame.
    next_row: u64,
}

impl ExtremePass {
    pub(super) fn new(
        argument: &str,
        frame: &Frame,
        descending: bool,
        data_type: &DataType,
        frames: &mut Frames,
        needs: &mut Needs<'_>,
    ) -> Result<Self> {
        let options = SortOptions { descending, nulls_first: false };
        let converter =
            RowConverter::new(vec![SortField::new_with_options(data_type.clone(), options)])?;
        Ok(Self {
            frame: frames.add_frame(frame, needs)?,
            end_keys: converter.empty_rows(0, 0),
            keys: Keys {
                argument: needs.argument(argument)?,
                data_type: data_type.clone(),
                converter,
            },
            candidates: VecDeque::new(),
            start: needs.cursor(),
            end: needs.cursor(),
            next_row: 0,
        })
    }

    pub(super) async fn results(
        &mut self,
        frames: &Frames,
        from: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<Results> {
        let (mut best, mut last_best, mut bytes) = (Vec::new(), None, 0);
        let mut picks = Vec::with_capacity(frames.places.len() - from);
        let mut first_row = 0;
        for at in from..frames.places.len() {
            if bytes >= backlog.resources.batch_bytes() {
                break;
            }
            let frame = frames.frame(self.frame, at);
            (first_row, self.next_row) = (frame.start, self.next_row.max(frame.start));
            while self.candidates.front().is_some_and(|(row, _)| *row < frame.start) {
                self.candidates.pop_front();
            }
            if !frame.is_empty() && !self.start.chunk.holds(frame.start) {
                self.move_start(frame.start, backlog).await?;
            }
            while self.next_row < frame.end {
                if !self.end.chunk.holds(self.next_row) {
                    self.move_end(backlog).await?;
                }
                let key = self.end_keys.row(self.end.chunk.index(self.next_row));
                while self.candidates.back().is_some_and(|(_, earlier)| earlier.row() >= key) {
                    self.candidates.pop_back();
                }
                self.candidates.push_back((self.next_row, key.owned()));
                self.next_row += 1;
            }
            let Some((row, key)) = self.candidates.front() else {
                picks.push((0, 0));
                continue;
            };
            if last_best.replace(*row) != Some(*row) {
                bytes += key.as_ref().len();
                best.push(key.clone());
            }
            picks.push((1, best.len() - 1));
        }
        backlog.skip_to(&self.start, first_row);
        backlog.skip_to(&self.end, self.next_row);

        let _room = backlog.context.reserve(|| 2 * bytes).await?;
        let mut arrays = vec![new_null_array(&self.keys.data_type, 1)];
        let values = self.keys.converter.convert_rows(best.iter().map(OwnedRow::row));
        arrays.extend(values.map_err(OperatorError::Arrow)?);
        Ok(Results::new(arrays, picks))
    }

    /// Gives back its candidates to the chunk of `row`, if the frame's end has left that.
    async fn move_start(&mut self, row: u64, backlog: &mut Backlog<'_>) -> Outcome {
        backlog.seek(&mut self.start, row).await?;
        let end = self.start.chunk.rows.end;
        if self.end.chunk.rows.start < end {
            return Ok(());
        }
        let keys = self.keys.of(&self.start.chunk, backlog.context).await?;
        self.candidates.drain(..self.candidates.partition_point(|(row, _)| *row < end));
        for row in (row..end).rev() {
            let key = keys.row(self.start.chunk.index(row));
            if self.candidates.front().is_none_or(|(_, later)| key < later.row()) {
                self.candidates.push_front((row, key.owned()));
            }
        }
        Ok(())
    }

    /// Keeps only the best row of the chunk that the end leaves, unless the start is in it.
    async fn move_end(&mut self, backlog: &mut Backlog<'_>) -> Outcome {
        let left = self.end.chunk.rows.start;
        if left >= self.start.chunk.rows.end {
            self.candidates.truncate(self.candidates.partition_point(|(row, _)| *row < left) + 1);
        }
        backlog.seek(&mut self.end, self.next_row).await?;
        self.end_keys = self.keys.of(&self.end.chunk, backlog.context).await?;
        Ok(())
    }
}

/// Turns values into keys, of which the smallest is the best. NULL is the worst.
struct Keys {
    argument: usize,
    data_type: DataType,
    converter: RowConverter,
}

impl Keys {
    /// The keys of `chunk`. There is room for them all to become candidates.
    async fn of(&self, chunk: &Chunk, context: &OperatorContext) -> Outcome<Rows> {
        let values = &chunk.arguments[self.argument..][..1];
        let _room =
            context.reserve(|| 3 * live_bytes(values) + CANDIDATE_BYTES * chunk.len()).await?;
        let keys = cast_exactly(&values[0], &self.data_type)
            .and_then(|values| self.converter.convert_columns(&[values]));
        Ok(keys.map_err(OperatorError::Arrow)?)
    }
}
