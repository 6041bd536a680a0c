//! Looks one batch of probe rows up, and builds the output.

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{filter, take};

use super::Shape;
use super::table::{END, JoinTable, Link};
use crate::error::{Outcome, Result};
use crate::plan::Port;
use crate::rows::{make_batch, send_pieces, widest_row_bytes};

const ROWS_AHEAD: usize = 64;

/// A probe row that may have a match in `table`.
#[derive(Clone, Copy)]
pub(super) struct Lookup<'a> {
    pub(super) table: &'a JoinTable,
    pub(super) hash: u64,
    pub(super) row: u32,
    link: Link,
}

impl<'a> Lookup<'a> {
    #[inline(always)]
    pub(super) fn new(table: &'a JoinTable, hash: u64, row: usize) -> Self {
        Self { table, hash, row: row as u32, link: END }
    }
}

/// The probe rows that have a match, and how far their pairs have been given out.
pub(super) struct Matches<'a> {
    found: Vec<Lookup<'a>>,
    next: usize,
}

impl<'a> Matches<'a> {
    /// Each pass prefetches what is read later, so cache misses overlap.
    #[inline(never)]
    pub(super) fn find<'k>(
        mut lookups: Vec<Lookup<'a>>,
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Self {
        let (mut kept, mut last) = (0, None);
        for at in 0..lookups.len() {
            if let Some(ahead) = lookups.get(at + ROWS_AHEAD) {
                ahead.table.prefetch_bucket(ahead.hash);
            }
            let lookup = lookups[at];
            // Rows often come clustered by key, and one hash means one table and one candidate.
            let link = match last {
                Some((hash, link)) if hash == lookup.hash => link,
                _ => lookup.table.candidate(lookup.hash),
            };
            last = Some((lookup.hash, link));
            lookups[kept] = Lookup { link, ..lookup };
            kept += usize::from(link != END);
        }
        lookups.truncate(kept);

        kept = 0;
        for at in 0..lookups.len() {
            let lookup = lookups[at];
            let link = lookup.table.confirm(lookup.link, lookup.hash, key_at(lookup.row as usize));
            lookups[kept] = Lookup { link, ..lookup };
            kept += usize::from(link != END);
        }
        lookups.truncate(kept);
        Self { found: lookups, next: 0 }
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = usize> {
        self.found.iter().map(|lookup| lookup.row as usize)
    }

    pub(super) fn has_more_pairs(&self, shape: &Shape) -> bool {
        shape.join_type.gives_pairs() && self.next < self.found.len()
    }

    /// The next batch of pairs. `columns` are the probe side's output columns.
    pub(super) fn next_pairs(
        &mut self,
        shape: &Shape,
        columns: &[ArrayRef],
    ) -> Result<RecordBatch> {
        let (most_rows, most_bytes) = (shape.resources.batch_rows(), shape.resources.batch_bytes());
        let (is_marked, has_build_columns) =
            (shape.join_type.keeps_unmatched_build(), shape.build.output_count() > 0);
        let (mut rows, mut records) = (Vec::with_capacity(most_rows), Vec::new());
        let (mut bytes, mut repeat_bytes) = (0, None);
        while let Some(lookup) =
            self.found.get_mut(self.next).filter(|_| rows.len() < most_rows && bytes < most_bytes)
        {
            let (place, link) = lookup.table.follow(lookup.link);
            rows.push(lookup.row);
            if has_build_columns {
                let record = lookup.table.record(place);
                bytes += record.key.len() + record.value.len();
                records.push(record);
            }
            if is_marked {
                lookup.table.mark(place);
            }
            lookup.link = link;
            if link == END {
                self.next += 1;
            } else {
                // The probe batch fitted once; only repeats of its rows can make it larger.
                bytes += *repeat_bytes.get_or_insert_with(|| widest_row_bytes(columns));
            }
        }

        // With no row repeated, as many rows as the batch has are the batch itself.
        let is_whole =
            repeat_bytes.is_none() && columns.iter().all(|column| column.len() == rows.len());
        let indices = UInt32Array::from(rows);
        let mut output = match is_whole {
            true => columns.to_vec(),
            false => columns
                .iter()
                .map(|column| take(column, &indices, None))
                .collect::<Result<_, _>>()?,
        };
        output.extend(shape.build.decode(&records)?);
        make_batch(&shape.schema, output, indices.len())
    }
}

/// One side's columns of rows that have no partner.
pub(super) enum Alone {
    Probe(Vec<ArrayRef>),
    Build(Vec<ArrayRef>),
}

impl Alone {
    /// The chosen probe rows, and how many they are.
    pub(super) fn chosen(columns: &[ArrayRef], chosen: Vec<bool>) -> Result<(Self, usize)> {
        let chosen = BooleanArray::from(chosen);
        let columns = columns.iter().map(|column| filter(column, &chosen));
        Ok((Self::Probe(columns.collect::<Result<_, _>>()?), chosen.true_count()))
    }

    /// Sends the rows on with NULL in the other side's columns. Those can be far wider than these,
    /// so they are made for a few rows at a time.
    pub(super) async fn send(self, rows: usize, port: &mut Port, shape: &Shape) -> Outcome {
        let (probe_fields, build_fields) =
            shape.schema.fields().split_at(shape.probe.output_count());
        let (columns, null_fields, step) = match &self {
            Self::Probe(columns) => (columns, build_fields, shape.padded_rows[1]),
            Self::Build(columns) => (columns, probe_fields, shape.padded_rows[0]),
        };
        for start in (0..rows).step_by(step) {
            let rows = step.min(rows - start);
            let own = columns.iter().map(|column| column.slice(start, rows));
            let nulls = null_fields.iter().map(|field| new_null_array(field.data_type(), rows));
            let output = match self {
                Self::Probe(_) => own.chain(nulls).collect(),
                Self::Build(_) => nulls.chain(own).collect(),
            };
            send_pieces(port, make_batch(&shape.schema, output, rows)?, &shape.resources).await;
        }
        Ok(())
    }
}
