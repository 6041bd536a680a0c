//! Output rows that come from one side: unmatched rows, and the rows of semi and mark joins.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter;
use memweir::spill::Record;

use super::bound::BoundJoin;
use super::build_rows::Position;
use super::spec::JoinSide;
use super::table::JoinTable;
use crate::error::{Outcome, Result};
use crate::plan::Port;
use crate::rows::{batches_of, make_batch, send_pieces};

/// One side's columns of such rows, and their marks if the join has them.
pub(super) struct UnpairedRows {
    side: JoinSide,
    columns: Vec<ArrayRef>,
    rows: usize,
}

impl UnpairedRows {
    /// The probe rows that are output unpaired, among those whose match flag `is_final`.
    pub(super) fn of_probe(
        join: &BoundJoin,
        carried: &[ArrayRef],
        matched: Vec<bool>,
        is_final: impl Fn(usize) -> bool,
    ) -> Result<Self> {
        let is_output =
            [false, true].map(|is_matched| join.join_type.gives_unpaired_probe(is_matched));
        let is_chosen = |row: usize| is_output[usize::from(matched[row])] & is_final(row);
        let chosen = BooleanArray::new(BooleanBuffer::collect_bool(matched.len(), is_chosen), None);
        let marks = join.join_type.has_mark().then(|| marks(matched));
        let columns = carried[..join.probe.output_count()].iter().chain(&marks);
        let columns = columns.map(|column| filter(column, &chosen)).collect::<Result<_, _>>()?;
        Ok(Self { side: JoinSide::Left, columns, rows: chosen.true_count() })
    }

    /// The most that [`next_of_build`](Self::next_of_build) allocates.
    pub(super) fn bytes_for(join: &BoundJoin, table: &JoinTable) -> usize {
        2 * (join.resources.batch_bytes() + table.rows.largest_block_bytes)
    }

    /// A batch of the build rows that are output unpaired, starting at `from`, and where the next
    /// batch starts. `first_block` is the number of the table's first block.
    pub(super) fn next_of_build(
        join: &BoundJoin,
        table: &JoinTable,
        first_block: usize,
        from: Position,
    ) -> Result<(Self, Option<Position>)> {
        let is_output = [false, true].map(|flag| join.join_type.gives_unpaired_build(flag));
        let mut chosen =
            table.match_flags(first_block, from).filter(|&(.., flag)| is_output[usize::from(flag)]);
        let mut matched = Vec::new();
        let records = chosen.by_ref().map(|(_, record, flag)| {
            matched.push(flag);
            record
        });
        let (records, _) = batches_of(records, &join.resources).next().unwrap_or_default();
        let rest = chosen.next().map(|(place, ..)| table.position(first_block, place));
        Ok((Self::of_build(join, &records, matched)?, rest))
    }

    /// Build rows that are all output unpaired, with their match flags.
    pub(super) fn of_build(
        join: &BoundJoin,
        records: &[Record<'_>],
        matched: Vec<bool>,
    ) -> Result<Self> {
        let mut columns = join.build.decode(records)?;
        columns.truncate(join.build.output_count());
        columns.extend(join.join_type.has_mark().then(|| marks(matched)));
        Ok(Self { side: JoinSide::Right, columns, rows: records.len() })
    }

    /// Sends the rows on with NULL in the other side's columns. Those can be far wider than these,
    /// so they are made for a few rows at a time.
    pub(super) async fn send(self, port: &mut Port, join: &BoundJoin) -> Outcome {
        let (fields, own_count) = (join.schema.fields(), self.columns.len());
        let (null_fields, step) = match self.side {
            JoinSide::Left => (&fields[own_count..], join.padded_rows[1]),
            JoinSide::Right => (&fields[..fields.len() - own_count], join.padded_rows[0]),
        };
        for start in (0..self.rows).step_by(step) {
            let rows = step.min(self.rows - start);
            let own = self.columns.iter().map(|column| column.slice(start, rows));
            let nulls = null_fields.iter().map(|field| new_null_array(field.data_type(), rows));
            let output = match self.side {
                JoinSide::Left => own.chain(nulls).collect(),
                JoinSide::Right => nulls.chain(own).collect(),
            };
            send_pieces(port, make_batch(&join.schema, output, rows)?, &join.resources).await;
        }
        Ok(())
    }
}

fn marks(matched: Vec<bool>) -> ArrayRef {
    Arc::new(BooleanArray::from(matched))
}
