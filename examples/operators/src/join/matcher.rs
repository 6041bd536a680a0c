//! Looks one batch of probe rows up, and builds the output.

use std::ops::Range;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter, take};
use memweir::spill::Record;

use super::bound::BoundJoin;
use super::spec::JoinSide;
use super::table::{END, JoinTable, Link};
use crate::error::Result;
use crate::rows::{make_batch, widest_row_bytes};

/// The prefetch distance, in rows.
const STRIDE: usize = 32;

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

/// The probe rows whose keys are in a table, and how far their pairs have been visited.
pub(super) struct Matches<'a> {
    found: Vec<Lookup<'a>>,
    next: usize,
    /// For each probe row, whether a pair of it has met the join's condition.
    matched: Vec<bool>,
}

/// [`Matches`] without their tables, so that those can be revoked while pairs go downstream.
pub(super) struct Paused {
    /// The hash, row and link of each lookup that has pairs left. Only the first may have given some.
    rest: Vec<(u64, u32, Link)>,
    matched: Vec<bool>,
}

impl Paused {
    /// The hash of the row in progress, whose table must stay in memory.
    pub(super) fn next_hash(&self) -> Option<u64> {
        self.rest.first().map(|&(hash, ..)| hash)
    }

    /// Which rows are known to have a match so far. Empty unless the join flags probe matches.
    pub(super) fn into_matched(self) -> Vec<bool> {
        self.matched
    }

    /// Resumes in the remaining tables. Each row whose table is gone goes to `defer`, with its hash.
    pub(super) fn resume<'a>(
        self,
        table_of: impl Fn(u64) -> Option<&'a JoinTable>,
        mut defer: impl FnMut(usize, u64),
    ) -> Matches<'a> {
        let lookup = |(hash, row, link)| match table_of(hash) {
            Some(table) => Some(Lookup { table, hash, row, link }),
            None => {
                defer(row as usize, hash);
                None
            }
        };
        Matches {
            found: self.rest.into_iter().filter_map(lookup).collect(),
            next: 0,
            matched: self.matched,
        }
    }
}

/// A batch of pairs with equal keys.
#[derive(Default)]
struct Pairs<'a> {
    rows: Vec<u32>,
    /// Empty if the build side carries no columns.
    records: Vec<Record<'a>>,
    /// Filled only where a build row's match flag depends on the condition.
    places: Vec<(&'a JoinTable, u32)>,
    repeats_a_row: bool,
}

/// Moves those of `rows` that have a link down to follow the first `kept`, and returns the new count.
#[inline(always)]
fn keep_found(lookups: &mut [Lookup<'_>], mut kept: usize, rows: Range<usize>) -> usize {
    if kept == rows.start
        && lookups[rows.clone()].iter().fold(true, |all, lookup| all & (lookup.link != END))
    {
        return rows.end;
    }
    for at in rows {
        lookups[kept] = lookups[at];
        kept += usize::from(lookups[at].link != END);
    }
    kept
}

impl<'a> Matches<'a> {
    /// Each pass is short and prefetches what the next one reads, so cache misses overlap.
    #[inline(never)]
    pub(super) fn find<'k>(
        mut lookups: Vec<Lookup<'a>>,
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Self {
        let mut kept = 0;
        for start in (0..lookups.len()).step_by(STRIDE) {
            let end = lookups.len().min(start + STRIDE);
            for ahead in lookups[end..].iter().take(STRIDE) {
                ahead.table.prefetch_bucket(ahead.hash);
            }
            for lookup in &mut lookups[start..end] {
                lookup.link = lookup.table.candidate(lookup.hash);
            }
            kept = keep_found(&mut lookups, kept, start..end);
        }
        lookups.truncate(kept);

        kept = 0;
        for start in (0..lookups.len()).step_by(STRIDE) {
            let end = lookups.len().min(start + STRIDE);
            for ahead in lookups[end..].iter().take(STRIDE) {
                ahead.table.prefetch_link(ahead.link);
            }
            for lookup in &mut lookups[start..end] {
                lookup.link =
                    lookup.table.confirm(lookup.link, lookup.hash, key_at(lookup.row as usize));
            }
            kept = keep_found(&mut lookups, kept, start..end);
        }
        lookups.truncate(kept);
        Self { found: lookups, next: 0, matched: Vec::new() }
    }

    /// Whether each of the batch's `rows` has a match. Ask once all pairs have been visited.
    pub(super) fn into_matched(mut self, join: &BoundJoin, rows: usize) -> Vec<bool> {
        self.matched.resize(rows, false);
        if join.condition.is_none() {
            self.found.iter().for_each(|lookup| self.matched[lookup.row as usize] = true);
        }
        self.matched
    }

    pub(super) fn pause(mut self, join: &BoundJoin, rows: usize) -> Paused {
        let rest =
            self.found.drain(self.next..).map(|lookup| (lookup.hash, lookup.row, lookup.link));
        let rest = rest.collect();
        let matched = if join.join_type.flags_probe_matches() {
            self.into_matched(join, rows)
        } else {
            Vec::new()
        };
        Paused { rest, matched }
    }

    pub(super) fn has_more_pairs(&self, join: &BoundJoin) -> bool {
        join.visits_pairs() && self.next < self.found.len()
    }

    /// The probe row and the build row's place of the next pair to visit.
    pub(super) fn next_pair(&self, join: &BoundJoin) -> Option<(usize, u32)> {
        let lookup = self.found.get(self.next).filter(|_| join.visits_pairs())?;
        Some((lookup.row as usize, lookup.table.follow(lookup.link).0))
    }

    /// Passes over the leading pairs of `row` whose places `was_visited`. No earlier row may be here.
    pub(super) fn skip_pairs(&mut self, row: usize, was_visited: impl Fn(u32) -> bool) {
        let Some(lookup) = self.found.first_mut().filter(|lookup| lookup.row as usize == row)
        else {
            return;
        };
        while lookup.link != END {
            let (place, link) = lookup.table.follow(lookup.link);
            if !was_visited(place) {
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
        columns: &[ArrayRef],
    ) -> Result<Option<RecordBatch>> {
        let gives_pairs = join.join_type.gives_pairs();
        if !gives_pairs && join.condition.is_none() {
            self.flag_all();
            return Ok(None);
        }
        let Pairs { rows, records, places, repeats_a_row } = self.gather(join, columns);
        let (mut rows, mut build) = (UInt32Array::from(rows), join.build.decode(&records)?);
        if let Some(condition) = &join.condition {
            let inputs = condition.columns.iter().map(|&(side, at)| match side {
                JoinSide::Left => take(&columns[at], &rows, None),
                JoinSide::Right => Ok(build[at].clone()),
            });
            let met = condition.test(inputs.collect::<Result<_, _>>()?, rows.len())?;
            self.flag_matches(&met, rows.values(), &places);
            if !gives_pairs {
                return Ok(None);
            }
            rows =
                met.values().set_indices().map(|pair| rows.value(pair)).collect::<Vec<_>>().into();
            let outputs = build[..join.build.output_count()].iter();
            build = outputs.map(|column| filter(column, &met)).collect::<Result<_, _>>()?;
        }

        // With no row repeated, as many rows as the batch has are the batch itself.
        let outputs = &columns[..join.probe.output_count()];
        let is_whole = !repeats_a_row && outputs.iter().all(|column| column.len() == rows.len());
        let mut output = match is_whole {
            true => outputs.to_vec(),
            false => {
                outputs.iter().map(|column| take(column, &rows, None)).collect::<Result<_, _>>()?
            }
        };
        output.extend(build);
        make_batch(&join.schema, output, rows.len()).map(Some)
    }

    /// Sets the match flag of every build row whose key was found.
    fn flag_all(&mut self) {
        for &Lookup { table, mut link, .. } in &self.found[self.next..] {
            // The prober that flags a key's first row flags the rest, so a hot key is walked once.
            if !table.is_matched(table.follow(link).0) {
                while link != END {
                    let place;
                    (place, link) = table.follow(link);
                    table.set_matched(place);
                }
            }
        }
        self.next = self.found.len();
    }

    fn gather(&mut self, join: &BoundJoin, columns: &[ArrayRef]) -> Pairs<'a> {
        let (most_rows, most_bytes) = (join.resources.batch_rows(), join.resources.batch_bytes());
        let (has_flags, has_condition) =
            (join.join_type.flags_build_matches(), join.condition.is_some());
        let has_records = join.build.carries_columns();
        let needs_one_pair = !has_flags && !join.join_type.gives_pairs();
        let mut pairs = Pairs { rows: Vec::with_capacity(most_rows), ..Pairs::default() };
        let (mut bytes, mut repeat_bytes) = (0, None);
        while pairs.rows.len() < most_rows
            && bytes < most_bytes
            && let Some(lookup) = self.found.get_mut(self.next)
        {
            if needs_one_pair && self.matched.get(lookup.row as usize) == Some(&true) {
                self.next += 1;
                continue;
            }
            let (place, link) = lookup.table.follow(lookup.link);
            pairs.rows.push(lookup.row);
            if has_records {
                let record = lookup.table.record(place);
                bytes += record.key.len() + record.value.len();
                pairs.records.push(record);
            }
            match (has_flags, has_condition) {
                (true, true) => pairs.places.push((lookup.table, place)),
                (true, false) => lookup.table.set_matched(place),
                (false, _) => {}
            }
            lookup.link = link;
            if link == END {
                self.next += 1;
            } else {
                // The probe batch fitted once; only repeats of its rows can make it larger.
                bytes += *repeat_bytes.get_or_insert_with(|| widest_row_bytes(columns));
            }
        }
        Pairs { repeats_a_row: repeat_bytes.is_some(), ..pairs }
    }

    fn flag_matches(&mut self, met: &BooleanArray, rows: &[u32], places: &[(&JoinTable, u32)]) {
        // Rows are visited in order, so the last is the highest.
        let seen_rows = rows.last().map_or(0, |&row| row as usize + 1);
        self.matched.resize(self.matched.len().max(seen_rows), false);
        for pair in met.values().set_indices() {
            self.matched[rows[pair] as usize] = true;
            if let Some(&(table, place)) = places.get(pair) {
                table.set_matched(place);
            }
        }
    }
}
