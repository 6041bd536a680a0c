//! Visits the pairs of one batch of probe rows, and builds the output.

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter, take, take_arrays};
use memweir::spill::Record;

use super::bound::BoundJoin;
use super::build_rows::{BuildRows, Decoded};
use super::keys::Keys;
use super::lookup::{Lookup, STRIDE, Tables};
use super::rank_index::END;
use super::spec::JoinSide;
use crate::error::Result;
use crate::rows::{make_batch, widest_row_bytes};

/// The probe rows whose keys are in a table, and how far their pairs have been visited. It borrows no
/// table, so those can be revoked while pairs go downstream.
pub(super) struct Matches {
    found: Vec<Lookup>,
    next: usize,
    /// Some pairs of the next row have been visited.
    is_in_mid_row: bool,
    /// For each probe row, whether a pair of it has met the join's condition.
    matched: Vec<bool>,
}

/// A batch of pairs with equal keys.
#[derive(Default)]
struct Pairs<'a> {
    rows: Vec<u32>,
    /// For each pair, its build row among the decoded columns, or else among `records`.
    picks: Vec<u32>,
    /// The build rows, if their columns are needed and not decoded. Neighbouring pairs share one.
    records: Vec<Record<'a>>,
    /// Each pair with its build row as the link, where a match flag depends on the condition.
    unflagged: Vec<Lookup>,
    repeats_a_row: bool,
}

impl Matches {
    pub(super) fn find(tables: &Tables<'_>, mut lookups: Vec<Lookup>, keys: &Keys<'_>) -> Self {
        tables.find(&mut lookups, keys);
        Self { found: lookups, next: 0, is_in_mid_row: false, matched: Vec::new() }
    }

    /// Which of the batch's `rows` are known to have a match. It is final once all pairs are visited.
    pub(super) fn into_matched(mut self, join: &BoundJoin, rows: usize) -> Vec<bool> {
        self.matched.resize(rows, false);
        if join.condition.is_none() {
            self.found.iter().for_each(|lookup| self.matched[lookup.row as usize] = true);
        }
        self.matched
    }

    /// Takes out the rows still to visit whose tables are gone. The row in progress must have its own.
    pub(super) fn defer(&mut self, tables: &Tables<'_>) -> Vec<u32> {
        tables.defer(&mut self.found, self.next)
    }

    /// The lookup of the next pair to visit.
    pub(super) fn next_lookup(&self, join: &BoundJoin) -> Option<Lookup> {
        self.found.get(self.next).copied().filter(|_| join.visits_pairs())
    }

    pub(super) fn is_in_mid_row(&self) -> bool {
        self.is_in_mid_row
    }

    /// Passes over the leading pairs of `row` whose build rows `was_visited`. No earlier row may be here.
    pub(super) fn skip_pairs(
        &mut self,
        tables: &Tables<'_>,
        row: usize,
        was_visited: impl Fn(u32) -> bool,
    ) {
        let Some(lookup) = self.found.first_mut().filter(|lookup| lookup.row as usize == row)
        else {
            return;
        };
        while lookup.link != END {
            let (build_row, link) = tables.of(lookup).index.follow(lookup.link);
            if !was_visited(build_row) {
                return;
            }
            lookup.link = link;
        }
        self.next = 1;
    }

    /// Visits the next batch of pairs, and returns those that are part of the result. `columns` are
    /// the ones that the probe side carries.
    pub(super) fn next_pairs(
        &mut self,
        join: &BoundJoin,
        tables: &Tables<'_>,
        columns: &[ArrayRef],
    ) -> Result<Option<RecordBatch>> {
        let gives_pairs = join.join_type.gives_pairs();
        if !gives_pairs && join.condition.is_none() {
            self.flag_all(tables);
            return Ok(None);
        }
        // Only a build side that is one table is decoded. Another prober may do that at any time.
        let first = tables.0[0].map(|table| &table.rows);
        let decoded = first.and_then(BuildRows::decoded);
        let Pairs { rows, picks, records, unflagged, repeats_a_row } = self
            .gather_unique(join, tables, decoded)
            .unwrap_or_else(|| self.gather(join, tables, decoded, columns));
        if let (Some(first), None) = (first, decoded) {
            first.count_reads(picks.len());
        }
        let mut build = match decoded {
            Some(decoded) => take_arrays(decoded.columns, &UInt32Array::from(picks), None)?,
            None if records.len() == picks.len() => join.build.decode(&records)?,
            None if records.len() > picks.len() / 2 => {
                join.build.decode_each(picks.len(), |pair| records[picks[pair] as usize])?
            }
            None => take_arrays(&join.build.decode(&records)?, &UInt32Array::from(picks), None)?,
        };
        let mut rows = UInt32Array::from(rows);
        if let Some(condition) = &join.condition {
            let inputs = condition.columns.iter().map(|&(side, at)| match side {
                JoinSide::Left => take(&columns[at], &rows, None),
                JoinSide::Right => Ok(build[at].clone()),
            });
            let met = condition.test(inputs.collect::<Result<_, _>>()?, rows.len())?;
            self.flag_matches(tables, &met, rows.values(), &unflagged);
            if !gives_pairs {
                return Ok(None);
            }
            rows =
                met.values().set_indices().map(|pair| rows.value(pair)).collect::<Vec<_>>().into();
            let outputs = build[..join.build.output_count()].iter();
            build = outputs.map(|column| filter(column, &met)).collect::<Result<_, _>>()?;
        }

        // Rows rise, so with none repeated and none left out they are a slice of the batch.
        let outputs = &columns[..join.probe.output_count()];
        let mut output = match rows.values()[..] {
            [first, .., last] if !repeats_a_row && (last - first) as usize == rows.len() - 1 => {
                outputs.iter().map(|column| column.slice(first as usize, rows.len())).collect()
            }
            _ => take_arrays(outputs, &rows, None)?,
        };
        output.extend(build);
        make_batch(&join.schema, output, rows.len()).map(Some)
    }

    /// Sets the match flag of every build row whose key was found.
    fn flag_all(&mut self, tables: &Tables<'_>) {
        for lookup in &self.found[self.next..] {
            let (table, mut link) = (tables.of(lookup), lookup.link);
            // The prober that flags a key's first row flags the rest, so a hot key is walked once.
            if !table.is_matched(table.index.follow(link).0) {
                while link != END {
                    let build_row;
                    (build_row, link) = table.index.follow(link);
                    table.set_matched(build_row);
                }
            }
        }
        self.next = self.found.len();
    }

    /// The next pairs, if each lookup is one and no record has to be read.
    fn gather_unique<'a>(
        &mut self,
        join: &BoundJoin,
        tables: &Tables<'a>,
        decoded: Option<Decoded<'_>>,
    ) -> Option<Pairs<'a>> {
        let rest = &self.found[self.next..];
        if join.join_type.flags_build_matches()
            || join.build.carries_columns() && decoded.is_none()
            || tables.resident().any(|table| table.index.has_duplicates())
        {
            return None;
        }
        let (mut rest, mut picks) =
            (&rest[..rest.len().min(join.resources.batch_rows())], Vec::new());
        if let Some(Decoded { row_bytes, .. }) = decoded {
            let (mut bytes, most_bytes) = (0, join.resources.batch_bytes());
            let fills = |lookup: &Lookup| {
                bytes += row_bytes[lookup.link as usize] as usize;
                bytes >= most_bytes
            };
            rest = rest.iter().position(fills).map_or(rest, |last| &rest[..=last]);
            picks = rest.iter().map(|lookup| lookup.link).collect();
        }
        self.next += rest.len();
        let rows = rest.iter().map(|lookup| lookup.row).collect();
        Some(Pairs { rows, picks, ..Pairs::default() })
    }

    #[inline(never)]
    fn gather<'a>(
        &mut self,
        join: &BoundJoin,
        tables: &Tables<'a>,
        decoded: Option<Decoded<'_>>,
        columns: &[ArrayRef],
    ) -> Pairs<'a> {
        let (most_rows, most_bytes) = (join.resources.batch_rows(), join.resources.batch_bytes());
        let (has_flags, has_condition) =
            (join.join_type.flags_build_matches(), join.condition.is_some());
        let has_columns = join.build.carries_columns();
        let needs_one_pair = !has_flags && !join.join_type.gives_pairs();
        let list = |is_used: bool| if is_used { most_rows } else { 0 };
        let (mut rows, mut picks) =
            (Vec::with_capacity(most_rows), Vec::with_capacity(list(has_columns)));
        let mut records = Vec::with_capacity(list(has_columns && decoded.is_none()));
        let (mut unflagged, mut bytes, mut repeat_bytes) = (Vec::new(), 0, None);
        let (found, mut next) = (&mut self.found[..], self.next);
        let (mut previous, mut row_bytes) = ((0, END), 0);
        while rows.len() < most_rows
            && bytes < most_bytes
            && let Some(&lookup) = found.get(next)
        {
            if needs_one_pair && self.matched.get(lookup.row as usize) == Some(&true) {
                (next, self.is_in_mid_row) = (next + 1, false);
                continue;
            }
            let table = tables.of(&lookup);
            let (build_row, link) = table.index.follow(lookup.link);
            rows.push(lookup.row);
            if let Some(decoded) = decoded {
                bytes += decoded.row_bytes[build_row as usize] as usize;
                picks.push(build_row);
            } else if has_columns {
                if previous != (lookup.partition, build_row) {
                    previous = (lookup.partition, build_row);
                    if let Some(ahead) = found.get(next + STRIDE) {
                        let table = tables.of(ahead);
                        table.index.prefetch_link(&table.rows, ahead.link);
                    }
                    let record = table.rows.record(build_row);
                    row_bytes = record.key.len() + record.value.len();
                    records.push(record);
                }
                bytes += row_bytes;
                picks.push(records.len() as u32 - 1);
            }
            match (has_flags, has_condition) {
                (true, true) => unflagged.push(Lookup { link: build_row, ..lookup }),
                (true, false) => table.set_matched(build_row),
                (false, _) => {}
            }
            self.is_in_mid_row = link != END;
            if link == END {
                next += 1;
            } else {
                found[next].link = link;
                // The probe batch fitted once; only repeats of its rows can make it larger.
                bytes += *repeat_bytes.get_or_insert_with(|| widest_row_bytes(columns));
            }
        }
        self.next = next;
        Pairs { rows, picks, records, unflagged, repeats_a_row: repeat_bytes.is_some() }
    }

    fn flag_matches(
        &mut self,
        tables: &Tables<'_>,
        met: &BooleanArray,
        rows: &[u32],
        unflagged: &[Lookup],
    ) {
        // Rows are visited in order, so the last is the highest.
        let seen_rows = rows.last().map_or(0, |&row| row as usize + 1);
        self.matched.resize(self.matched.len().max(seen_rows), false);
        for pair in met.values().set_indices() {
            self.matched[rows[pair] as usize] = true;
            if let Some(pair) = unflagged.get(pair) {
                tables.of(pair).set_matched(pair.link);
            }
        }
    }
}
