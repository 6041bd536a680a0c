//! Moves a host's accumulator along the frames.

use std::ops::Range;

use arrow::array::ArrayRef;
use memweir::limits::Reservation;

use super::backlog::{Backlog, Cursor, Needs};
use super::frame::{FrameId, Frames};
use super::function::{Bound, Frame, FrameAccumulator};
use super::results::Results;
use crate::error::{Outcome, Result};
use crate::rows::{live_bytes, pick};

/// What a state that keeps its values may take for each, besides its data.
const VALUE_BYTES: usize = 64;

pub(super) struct AggregatePass {
    arguments: Vec<usize>,
    frame: FrameId,
    accumulator: Box<dyn FrameAccumulator>,
    entering: Reader,
    /// `None` if no row ever leaves the frame.
    leaving: Option<Reader>,
    partition_start: Option<u64>,
    /// The frame that the accumulator holds.
    held: Range<u64>,
    /// The result of that frame, if it was the last of an earlier set of results.
    last_result: Option<ArrayRef>,
    /// The state when it was last measured, and the most that it has grown by since.
    state_bytes: usize,
    added_bytes: usize,
    room: Option<Reservation>,
}

/// A cursor, and the function's arguments in its chunk.
struct Reader {
    cursor: Cursor,
    arguments: Vec<ArrayRef>,
}

impl Reader {
    async fn seek(&mut self, row: u64, arguments: &[usize], backlog: &mut Backlog<'_>) -> Outcome {
        self.arguments.clear();
        backlog.seek(&mut self.cursor, row).await?;
        self.arguments = pick(&self.cursor.chunk.arguments, arguments);
        Ok(())
    }

    /// Takes the part that is in the chunk off the front of `rows`.
    fn take(&self, rows: &mut Range<u64>) -> Range<usize> {
        let (chunk, start) = (&self.cursor.chunk, rows.start);
        rows.start = rows.end.min(chunk.rows.end);
        chunk.index(start)..chunk.index(rows.start)
    }
}

impl AggregatePass {
    pub(super) fn new(
        arguments: &[String],
        frame: &Frame,
        accumulator: Box<dyn FrameAccumulator>,
        frames: &mut Frames,
        needs: &mut Needs<'_>,
    ) -> Result<Self> {
        let mut reader = || Reader { cursor: needs.cursor(), arguments: Vec::new() };
        Ok(Self {
            entering: reader(),
            leaving: (frame.start != Bound::Unbounded).then(reader),
            arguments: needs.arguments(arguments)?,
            frame: frames.add_frame(frame, needs)?,
            accumulator,
            partition_start: None,
            held: 0..0,
            last_result: None,
            state_bytes: 0,
            added_bytes: 0,
            room: None,
        })
    }

    pub(super) async fn results(
        &mut self,
        frames: &Frames,
        from: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<Results> {
        let mut arrays = Vec::from_iter(self.last_result.clone());
        let mut picks = Vec::with_capacity(frames.places.len() - from);
        let (mut last_pick, mut count, mut bytes) = ((0, 0), 0, 0);
        for (at, place) in (from..).zip(&frames.places[from..]) {
            let frame = frames.frame(self.frame, at);
            let starts_partition = self.partition_start != Some(place.partition_start);
            if starts_partition || frame != self.held {
                if bytes >= backlog.resources.batch_bytes() {
                    break;
                }
                if count == 0 {
                    self.reserve(backlog).await?;
                }
                if starts_partition {
                    self.accumulator.reset()?;
                    self.partition_start = Some(place.partition_start);
                    self.held = place.partition_start..place.partition_start;
                }
                self.move_to(frame, backlog).await?;
                bytes += self.accumulator.evaluate(self.held.is_empty())?;
                (last_pick, count) = ((arrays.len(), count), count + 1);
            }
            picks.push(last_pick);
        }
        if count > 0 {
            let values = self.accumulator.take_results()?;
            self.last_result = Some(values.slice(count - 1, 1));
            arrays.push(values);
        }
        self.room = None;
        backlog.skip_to(&self.entering.cursor, self.held.end);
        if let Some(leaving) = &self.leaving {
            backlog.skip_to(&leaving.cursor, self.held.start);
        }
        Ok(Results::new(arrays, picks))
    }

    async fn move_to(&mut self, frame: Range<u64>, backlog: &mut Backlog<'_>) -> Outcome {
        let (mut entering, mut leaving) = match frame.is_empty() {
            true => (0..0, self.held.clone()),
            false => (self.held.end..frame.end, self.held.start..frame.start),
        };
        self.held = frame;
        while !entering.is_empty() {
            if !self.entering.cursor.chunk.holds(entering.start) {
                self.room = None;
                self.entering.seek(entering.start, &self.arguments, backlog).await?;
                self.expect_chunk();
                self.reserve(backlog).await?;
            }
            self.accumulator.add(&self.entering.arguments, self.entering.take(&mut entering))?;
        }
        while let Some(reader) = self.leaving.as_mut().filter(|_| !leaving.is_empty()) {
            if !reader.cursor.chunk.holds(leaving.start) {
                reader.seek(leaving.start, &self.arguments, backlog).await?;
            }
            self.accumulator.retract(&reader.arguments, reader.take(&mut leaving))?;
        }
        Ok(())
    }

    /// Allows for a state that keeps all of the entering chunk. Measuring can take as long as the
    /// state is large, so it is done each time that the state may have grown by a quarter.
    fn expect_chunk(&mut self) {
        if 4 * self.added_bytes >= self.state_bytes {
            (self.state_bytes, self.added_bytes) = (self.accumulator.state_bytes(), 0);
        }
        let Reader { cursor, arguments } = &self.entering;
        self.added_bytes += live_bytes(arguments) + VALUE_BYTES * cursor.chunk.len();
    }

    /// Reserves for a state that doubles or is copied into its result, and for a batch of results.
    async fn reserve(&mut self, backlog: &mut Backlog<'_>) -> Outcome {
        let bytes = 2 * (self.state_bytes + self.added_bytes + backlog.resources.batch_bytes());
        self.room = Some(backlog.context.reserve(|| bytes).await?);
        Ok(())
    }
}
