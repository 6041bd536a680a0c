//! Small tables that thin out a feed's rows before they are partitioned.
//!
//! Nothing can revoke them, so they stay within the operator's minimum. A table is emptied when it is
//! full, and given up if it has not halved what it was given.

use memweir::containers::KeyIds;
use memweir::spill::{OperatorContext, Record};
use memweir::{MemTracker, PodArray};

use super::feed::Feed;
use super::groups::{Groups, Numbered, Pace, Portion};
use super::record::{Entry, Kind, OVERHEAD_BYTES, RecordWriter, Tag};
use crate::error::Outcome;
use crate::resources::Resources;
use crate::rows::{Encoded, live_bytes};

/// Aggregates rows into partial states.
pub(super) struct PreAggregation<'a> {
    feed: &'a Feed,
    context: &'a OperatorContext,
    tracker: &'a MemTracker,
    resources: Resources,
    full_bytes: usize,
    keys: KeyIds,
    groups: Groups<'a>,
    pace: Pace,
    /// What the rows in the table would have taken as records.
    input_bytes: usize,
    is_given_up: bool,
}

impl<'a> PreAggregation<'a> {
    pub(super) fn new(
        feed: &'a Feed,
        context: &'a OperatorContext,
        tracker: &'a MemTracker,
        resources: Resources,
        full_bytes: usize,
    ) -> Self {
        Self {
            feed,
            context,
            tracker,
            resources,
            full_bytes,
            keys: KeyIds::new(),
            groups: Groups::new(std::slice::from_ref(feed), context, tracker),
            pace: Pace::new(&resources),
            input_bytes: 0,
            is_given_up: false,
        }
    }

    /// Takes the first rows of a batch, and returns how many. That is all unless it is given up.
    pub(super) async fn add(
        &mut self,
        hashes: &[u64],
        keys: &Encoded,
        values: &Encoded,
        writer: &mut RecordWriter<'_>,
    ) -> Outcome<usize> {
        let (context, mut taken, mut ids) = (self.context, 0, PodArray::new());
        while taken < hashes.len() && !self.is_given_up {
            let bytes = self.keys.bytes_to_add(hashes.len() - taken, keys.total_bytes());
            let room = context.reserve(|| bytes).await?;
            self.keys.try_intern_batch(&hashes[taken..], |row| keys.get(taken + row), &mut ids)?;
            drop(room);
            let mut rest = &ids[..];
            while !rest.is_empty() {
                // Groups are numbered in the order of their first rows.
                let most_groups = self.groups.count() + self.pace.groups();
                let (now, later) = rest.split_at(
                    rest.iter().position(|&id| id as usize >= most_groups).unwrap_or(rest.len()),
                );
                let rows = taken..taken + now.len();
                let row_bytes = |row| OVERHEAD_BYTES + keys.get(row).len() + values.get(row).len();
                self.input_bytes += rows.clone().map(row_bytes).sum::<usize>();
                let records = rows.map(|row| Record { key: &[], value: values.get(row) }).collect();
                let groups = now.iter().map(|&id| id as usize).collect();
                let portions =
                    [Portion { rows: Numbered { records, groups }, ..Portion::default() }];
                let count = most_groups.min(self.keys.len());
                self.groups.add(&portions, count, &self.pace, &mut |_, _| false).await?;
                self.pace.observe(count, self.groups.allocated_bytes());
                (taken, rest) = (taken + now.len(), later);
                if self.keys.allocated_bytes() + self.groups.allocated_bytes() > self.full_bytes {
                    self.flush(writer).await?;
                    break;
                }
            }
        }
        Ok(taken)
    }

    /// Empties the table into records.
    pub(super) async fn flush(&mut self, writer: &mut RecordWriter<'_>) -> Outcome {
        let (feed, context, resources) = (self.feed, self.context, self.resources);
        let fresh = Groups::new(std::slice::from_ref(feed), context, self.tracker);
        let mut groups = std::mem::replace(&mut self.groups, fresh);
        let keys = std::mem::replace(&mut self.keys, KeyIds::new());
        let tag = Tag { kind: Kind::States, ..feed.tag };
        // A state can be much larger as a column, as when a sparse sketch is made dense.
        let (mut pace, mut values) = (Pace::new(&resources), Encoded::default());
        let (mut first, mut output_bytes) = (0, 0);
        while groups.count() > 0 {
            let count = pace.groups().min(groups.count()).min(resources.batch_rows());
            let states = groups.take_states(count, &pace).await?;
            let key = |row| keys.key((first + row) as u32);
            let key_bytes: usize = (0..count).map(|row| key(row).len()).sum();
            let state_bytes = live_bytes(&states);
            pace.observe(count, key_bytes + state_bytes);
            let room = context.reserve(|| 2 * state_bytes).await?;
            feed.encode_states(&states, count, &mut values)?;
            drop((room, states));
            let hashes: Vec<u64> = (0..count).map(|row| resources.hash(key(row))).collect();
            let row = |row| Record { key: &[], value: values.get(row) };
            writer.write(&hashes, |at| Entry { group: key(at), tag, row: row(at) }).await?;
            output_bytes += count * OVERHEAD_BYTES + key_bytes + values.total_bytes();
            first += count;
        }
        self.is_given_up |= 2 * output_bytes > std::mem::take(&mut self.input_bytes);
        Ok(())
    }
}

/// Drops distinct rows that it has seen lately. The sort brings the other duplicates together.
pub(super) struct DuplicateFilter {
    resources: Resources,
    full_bytes: usize,
    seen: KeyIds,
    /// Rows that it was given since it was last empty.
    rows: usize,
    is_given_up: bool,
}

impl DuplicateFilter {
    pub(super) fn new(resources: Resources, full_bytes: usize) -> Self {
        Self { resources, full_bytes, seen: KeyIds::new(), rows: 0, is_given_up: false }
    }

    /// Those of `rows` rows that it has not seen, or `None` if it is given up.
    pub(super) async fn new_rows<'e>(
        &mut self,
        context: &OperatorContext,
        rows: usize,
        entry_at: impl Fn(usize) -> Entry<'e>,
    ) -> Outcome<Option<Vec<usize>>> {
        if self.is_given_up {
            return Ok(None);
        }
        // Sort keys are prefix-free, so no two pairs give the same bytes.
        let pair_bytes = |row| entry_at(row).row.key.len() + entry_at(row).group.len();
        let key_bytes: usize = (0..rows).map(pair_bytes).sum();
        let bytes = key_bytes + self.seen.bytes_to_add(rows, key_bytes);
        let _room = context.reserve(|| bytes).await?;
        let (mut pairs, mut ids) = (Encoded::default(), PodArray::new());
        pairs.begin((0..rows).map(pair_bytes), 0);
        for row in 0..rows {
            pairs.push(row, entry_at(row).row.key);
            pairs.push(row, entry_at(row).group);
        }
        let (known, mut new) = (self.seen.len(), Vec::new());
        self.seen.try_intern_batch(
            &self.resources.hashes(&pairs),
            |row| pairs.get(row),
            &mut ids,
        )?;
        for (row, &id) in ids.iter().enumerate() {
            new.extend((id as usize == known + new.len()).then_some(row));
        }
        self.rows += rows;
        if self.seen.allocated_bytes() > self.full_bytes {
            self.is_given_up = 2 * self.seen.len() > self.rows;
            (self.seen, self.rows) = (KeyIds::new(), 0);
        }
        Ok(Some(new))
    }
}
