//! One pass of spilled probe rows over a restored table, which can stop and resume at any pair.

use arrow::array::{ArrayRef, RecordBatch};
use memweir::PodArray;
use memweir::spill::{OperatorContext, Partition, Phase, Record};

use super::bound::BoundJoin;
use super::build_rows::Position;
use super::keys::Keys;
use super::lookup::{Lookup, Tables};
use super::matcher::Matches;
use super::probe::Prober;
use super::table::JoinTable;
use super::unpaired::UnpairedRows;
use crate::error::{Outcome, Result};
use crate::rows::{batches_of, send_pieces};

/// How far some build rows have been joined. It holds however they are cut into tables, since its
/// positions number the blocks of the whole build side.
#[derive(Clone, Copy)]
pub(super) enum Progress {
    /// The probe rows before `row` have given their pairs. That row visits its key's build rows from
    /// the last to the first, and those up to `last` remain. Its batch has given no unpaired rows.
    Probing { row: usize, last: Option<Position> },
    /// All pairs are given, and so are the unpaired build rows before this position.
    Unpaired(Position),
}

impl Progress {
    pub(super) const START: Self = Self::Probing { row: 0, last: None };
}

pub(super) struct Pass {
    /// The number of the table's first block in the whole build side.
    pub(super) first_block: usize,
    pub(super) progress: Progress,
    /// No table follows, so a probe row's match flag is final after this one.
    pub(super) is_last: bool,
}

pub(super) struct ProbeSide {
    rows: Partition,
    /// Which rows have had a match in any table so far. Empty while there is only one table.
    match_flags: PodArray<u64>,
}

impl ProbeSide {
    pub(super) fn new(rows: Partition) -> Self {
        Self { rows, match_flags: PodArray::default() }
    }

    /// Prepares for more than one pass.
    pub(super) async fn keep_match_flags(
        &mut self,
        context: &OperatorContext,
        join: &BoundJoin,
    ) -> Outcome {
        if join.join_type.flags_probe_matches() && self.match_flags.is_empty() {
            let words = self.rows.rows().div_ceil(64) as usize;
            let _room = context.reserve(|| self.match_flags.bytes_to_add(words)).await?;
            self.match_flags.try_resize(words, 0)?;
        }
        Ok(())
    }

    pub(super) fn flag_bytes(&self) -> usize {
        self.match_flags.allocated_bytes()
    }

    /// Adds `matched`, which starts at `first_row`, to the flags, and the flags to it.
    fn merge_match_flags(&mut self, first_row: usize, matched: &mut [bool]) {
        for (row, is_matched) in (first_row..).zip(matched) {
            let Some(word) = self.match_flags.get_mut(row / 64) else { return };
            *word |= u64::from(*is_matched) << (row % 64);
            *is_matched = *word >> (row % 64) & 1 == 1;
        }
    }
}

/// A batch of probe rows.
struct ProbeBatch<'a> {
    first_row: usize,
    records: &'a [Record<'a>],
    columns: &'a [ArrayRef],
}

/// How far a [`ProbeBatch`] has got in one table.
enum Lookups {
    NotStarted,
    Paused(Matches),
    /// With each row's match flag, if the join needs them.
    Done(Vec<bool>),
}

impl Prober {
    /// Goes on from `pass.progress`. Returns `false` if the table was revoked before the end.
    pub(super) async fn run_pass(
        &mut self,
        pass: &mut Pass,
        probe: &mut ProbeSide,
    ) -> Outcome<bool> {
        if let Progress::Probing { row, .. } = pass.progress {
            let mut reader = probe.rows.reread(&self.context, self.join.layout.reader_bytes())?;
            let (resources, mut end_row) = (self.join.resources, 0);
            while let Some(block) = reader.next_block().await? {
                for (records, bytes) in batches_of(block.records(), &resources) {
                    let first_row = end_row;
                    end_row += records.len();
                    if end_row > row
                        && !self.probe_records(pass, probe, first_row, &records, bytes).await?
                    {
                        return Ok(false);
                    }
                }
            }
            pass.progress = Progress::Unpaired(Position::default());
        }
        let Self { port, context, join, restored, .. } = self;
        while join.join_type.flags_build_matches()
            && let Progress::Unpaired(from) = pass.progress
        {
            let estimate = || restored.with_table(|table| UnpairedRows::bytes_for(join, table));
            let room = context.reserve(|| estimate().unwrap_or(0)).await?;
            let next = |table: &_| UnpairedRows::next_of_build(join, table, pass.first_block, from);
            let Some(next) = context.timed(Phase::Recover, || restored.with_table(next)) else {
                return Ok(false);
            };
            drop(room);
            let (unpaired, rest) = next?;
            unpaired.send(port, join).await?;
            let Some(rest) = rest else { break };
            pass.progress = Progress::Unpaired(rest);
        }
        Ok(true)
    }

    /// Joins one batch of `bytes`. Returns `false` if the table was revoked before its last pair.
    async fn probe_records(
        &mut self,
        pass: &mut Pass,
        probe: &mut ProbeSide,
        first_row: usize,
        records: &[Record<'_>],
        bytes: usize,
    ) -> Outcome<bool> {
        let Self { port, context, join, restored, .. } = self;
        let estimate = || 2 * bytes + join.resources.batch_bytes();
        let room = context.reserve(estimate).await?;
        let columns = context.timed(Phase::Recover, || join.probe.decode(records))?;
        drop(room);

        let batch = ProbeBatch { first_row, records, columns: &columns };
        let mut lookups = Lookups::NotStarted;
        let mut matched = loop {
            let room = context.reserve(estimate).await?;
            let pairs =
                restored.with_table(|table| pass.next_pairs(join, table, &batch, &mut lookups));
            drop(room);
            let Some(pairs) = pairs.transpose()? else {
                if let Lookups::Paused(paused) = lookups {
                    let mut matched = paused.into_matched(join, records.len());
                    probe.keep_match_flags(context, join).await?;
                    probe.merge_match_flags(first_row, &mut matched);
                }
                return Ok(false);
            };
            if let Some(pairs) = pairs {
                send_pieces(port, pairs, &join.resources).await;
            }
            if let Lookups::Done(matched) = lookups {
                break matched;
            }
        };
        pass.progress = Progress::Probing { row: first_row + records.len(), last: None };
        probe.merge_match_flags(first_row, &mut matched);
        if join.join_type.flags_probe_matches() && pass.is_last {
            UnpairedRows::of_probe(join, &columns, matched, |_| true)?.send(port, join).await?;
        }
        Ok(true)
    }
}

impl Pass {
    /// Visits the next pairs of `batch`, and moves `lookups` and its own progress past them.
    fn next_pairs(
        &mut self,
        join: &BoundJoin,
        table: &JoinTable,
        batch: &ProbeBatch<'_>,
        lookups: &mut Lookups,
    ) -> Result<Option<RecordBatch>> {
        let tables = Tables(vec![Some(table)]);
        let mut matches = match std::mem::replace(lookups, Lookups::NotStarted) {
            Lookups::Paused(matches) => matches,
            _ => self.find(join, table, batch),
        };
        let pairs = match matches.next_lookup(join) {
            Some(_) => matches.next_pairs(join, &tables, batch.columns)?,
            None => None,
        };
        let rows = batch.records.len();
        *lookups = match matches.next_lookup(join) {
            Some(Lookup { row, link, .. }) => {
                let last = Some(self.position(table, table.index.follow(link).0));
                self.progress = Progress::Probing { row: batch.first_row + row as usize, last };
                Lookups::Paused(matches)
            }
            None if join.join_type.flags_probe_matches() => {
                Lookups::Done(matches.into_matched(join, rows))
            }
            None => Lookups::Done(Vec::new()),
        };
        Ok(pairs)
    }

    fn position(&self, table: &JoinTable, build_row: u32) -> Position {
        table.position(self.first_block, table.rows.place(build_row))
    }

    /// Looks up `batch`, without the pairs that were visited before a revocation.
    fn find(&self, join: &BoundJoin, table: &JoinTable, batch: &ProbeBatch<'_>) -> Matches {
        let (next_row, last) = match self.progress {
            Progress::Probing { row, last } => (row - batch.first_row, last),
            Progress::Unpaired(_) => (batch.records.len(), None),
        };
        let (tables, keys) = (Tables(vec![Some(table)]), Keys::of_records(join, batch.records));
        let lookups = (next_row..batch.records.len()).map(|row| Lookup::new(row, 0)).collect();
        let mut matches = Matches::find(&tables, lookups, &keys);
        if let Some(last) = last {
            matches.skip_pairs(&tables, next_row, |row| self.position(table, row) > last);
        }
        matches
    }
}
