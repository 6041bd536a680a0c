//! Rows that go out without a partner: unmatched ones, and those of semi and mark joins.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;

use super::{JoinSide, Shape};
use crate::error::{Outcome, Result};
use crate::plan::Port;
use crate::rows::{make_batch, send_pieces};

/// One side's columns of such rows, and their marks if the join has them.
pub(super) struct Alone {
    side: JoinSide,
    columns: Vec<ArrayRef>,
    rows: usize,
}

impl Alone {
    /// The probe rows that go out, among those whose fate `is_settled` now.
    pub(super) fn of_probe(
        shape: &Shape,
        carried: &[ArrayRef],
        matched: Vec<bool>,
        is_settled: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let goes_out =
            [false, true].map(|is_matched| shape.join_type.gives_probe_alone(is_matched));
        let is_chosen = |row: usize| goes_out[usize::from(matched[row])] & is_settled(row);
        let chosen = BooleanArray::new(BooleanBuffer::collect_bool(matched.len(), is_chosen), None);
        let marks = shape.join_type.has_mark().then(|| marks(matched));
        let columns = carried[..shape.probe.shown_count()].iter().chain(&marks);
        let columns = columns.map(|column| filter(column, &chosen)).collect::<Result<_, _>>()?;
        Ok(Self { side: JoinSide::Left, columns, rows: chosen.true_count() })
    }

    pub(super) fn of_build(shape: &Shape, mut carried: Vec<ArrayRef>, matched: Vec<bool>) -> Self {
        let rows = matched.len();
        carried.truncate(shape.build.shown_count());
        carried.extend(shape.join_type.has_mark().then(|| marks(matched)));
        Self { side: JoinSide::Right, columns: carried, rows }
    }

    /// Sends the rows on with NULL in the other side's columns. Those can be far wider than these,
    /// so they are made for a few rows at a time.
    pub(super) async fn send(self, port: &mut Port, shape: &Shape) -> Outcome {
        let (fields, own_count) = (shape.schema.fields(), self.columns.len());
        let (null_fields, step) = match self.side {
            JoinSide::Left => (&fields[own_count..], shape.padded_rows[1]),
            JoinSide::Right => (&fields[..fields.len() - own_count], shape.padded_rows[0]),
        };
        for start in (0..self.rows).step_by(step) {
            let rows = step.min(self.rows - start);
            let own = self.columns.iter().map(|column| column.slice(start, rows));
            let nulls = null_fields.iter().map(|field| new_null_array(field.data_type(), rows));
            let output = match self.side {
                JoinSide::Left => own.chain(nulls).collect(),
                JoinSide::Right => nulls.chain(own).collect(),
            };
            send_pieces(port, make_batch(&shape.schema, output, rows)?, &shape.resources).await;
        }
        Ok(())
    }
}

fn marks(matched: Vec<bool>) -> ArrayRef {
    Arc::new(BooleanArray::from(matched))
}
