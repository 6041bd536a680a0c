//! Shows a host's evaluator the rows of each partition, as far ahead as it needs them.

use std::collections::VecDeque;

use arrow::array::{Array, ArrayRef};

use super::backlog::{Backlog, Cursor, Needs};
use super::function::PartitionEvaluator;
use super::marks::PARTITION;
use super::results::Results;
use crate::error::{OperatorError, Outcome, Result};
use crate::rows::live_bytes;

const MISCOUNT: OperatorError =
    OperatorError::InvalidPlan("a window function must give one result for each row");

pub(super) struct CustomPass {
    arguments: Vec<usize>,
    row_bytes: usize,
    evaluator: Box<dyn PartitionEvaluator>,
    cursor: Cursor,
    /// The next row to show.
    row: u64,
    /// The evaluator has rows of a partition that it has not finished.
    is_open: bool,
    /// The rows and bytes of each piece that the evaluator still holds some of, and their sums.
    held: VecDeque<(usize, usize)>,
    held_rows: usize,
    held_bytes: usize,
    /// The rows that the evaluator has yet to give results for.
    owed_rows: usize,
    /// Results that have not been given out.
    ready: Option<ArrayRef>,
}

impl CustomPass {
    pub(super) fn new(
        arguments: &[String],
        row_bytes: usize,
        evaluator: Box<dyn PartitionEvaluator>,
        needs: &mut Needs<'_>,
    ) -> Result<Self> {
        Ok(Self {
            arguments: needs.arguments(arguments)?,
            row_bytes,
            evaluator,
            cursor: needs.cursor(),
            row: 0,
            is_open: false,
            held: VecDeque::new(),
            held_rows: 0,
            held_bytes: 0,
            owed_rows: 0,
            ready: None,
        })
    }

    /// The results of the next rows, at most `rows` of them.
    pub(super) async fn results(
        &mut self,
        mut rows: usize,
        backlog: &mut Backlog<'_>,
    ) -> Outcome<Results> {
        let (mut arrays, mut bytes) = (Vec::new(), 0);
        while rows > 0 && bytes < backlog.resources.batch_bytes() {
            let Some(values) = self.ready.take().filter(|values| !values.is_empty()) else {
                self.ready = self.step(backlog).await?;
                continue;
            };
            let taken = rows.min(values.len());
            self.ready = Some(values.slice(taken, values.len() - taken));
            arrays.push(values.slice(0, taken));
            (rows, bytes) = (rows - taken, bytes + values.get_array_memory_size());
        }
        Ok(Results::of_each(arrays))
    }

    /// Shows the evaluator the partition's rows in one chunk, or ends the partition.
    async fn step(&mut self, backlog: &mut Backlog<'_>) -> Outcome<Option<ArrayRef>> {
        let has_row =
            self.cursor.chunk.holds(self.row) || backlog.seek(&mut self.cursor, self.row).await?;
        let chunk = &self.cursor.chunk;
        let marks = if has_row { &chunk.marks[chunk.index(self.row)..] } else { &[] };
        let ends_partition = self.is_open && marks.first().is_none_or(|&mark| mark == PARTITION);
        let piece = match marks {
            _ if ends_partition => None,
            [] => return Err(MISCOUNT.into()),
            [_, rest @ ..] => {
                let rows = 1 + rest.iter().take_while(|&&mark| mark != PARTITION).count();
                let slice = |&at: &usize| chunk.arguments[at].slice(chunk.index(self.row), rows);
                let arguments: Vec<_> = self.arguments.iter().map(slice).collect();
                let bytes = live_bytes(&arguments);
                self.held.push_back((rows, bytes));
                (self.held_rows, self.held_bytes) =
                    (self.held_rows + rows, self.held_bytes + bytes);
                (self.row, self.owed_rows) = (self.row + rows as u64, self.owed_rows + rows);
                Some((arguments, rows))
            }
        };
        self.is_open = piece.is_some();

        let bytes = 2 * self.held_bytes + self.row_bytes * self.held_rows;
        let _room = backlog.context.reserve(|| bytes).await?;
        let results = match piece {
            Some((arguments, rows)) => self.evaluator.push(arguments, rows)?,
            None => self.evaluator.finish()?,
        };
        let owed_rows = self.owed_rows.checked_sub(results.as_ref().map_or(0, |it| it.len()));
        self.owed_rows = owed_rows.filter(|&rows| self.is_open || rows == 0).ok_or(MISCOUNT)?;
        let kept_rows = self.evaluator.held_rows();
        while let Some(&(rows, bytes)) = self.held.front()
            && self.held_rows - rows >= kept_rows
        {
            (self.held_rows, self.held_bytes) = (self.held_rows - rows, self.held_bytes - bytes);
            self.held.pop_front();
        }
        Ok(results)
    }
}
