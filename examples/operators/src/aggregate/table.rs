//! A hash table from keys to group numbers, with the states of those groups.

use std::ops::Range;

use arrow::array::RecordBatch;
use memweir::containers::KeyIds;
use memweir::spill::{OperatorContext, Record};
use memweir::{MemoryError, PodArray};

use super::bound::BoundAggregation;
use super::states::States;
use crate::error::Outcome;
use crate::plan::Port;
use crate::resources::Resources;
use crate::rows::{Encoded, send_pieces};

pub(super) struct GroupTable {
    keys: KeyIds,
    pub(super) states: States,
    ids: PodArray<u32>,
    /// Rows added since it was last empty.
    rows: usize,
}

/// A table that takes no more rows. Its states are serialised, so that any driver can merge them.
pub(super) struct SealedTable {
    keys: KeyIds,
    states: Encoded,
}

impl SealedTable {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    /// The groups in sub-table `index`.
    pub(super) fn sub_table(&self, index: usize) -> impl Iterator<Item = u32> {
        self.keys.sub_table(index)
    }

    pub(super) fn record(&self, group: u32) -> Record<'_> {
        Record { key: self.keys.key(group), value: self.states.get(group as usize) }
    }
}

impl GroupTable {
    pub(super) fn new(aggregation: &BoundAggregation) -> Self {
        Self {
            keys: KeyIds::new(),
            states: aggregation.states.fresh(),
            ids: PodArray::new(),
            rows: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether it has at least halved the rows that it was given.
    pub(super) fn is_reducing(&self) -> bool {
        self.rows >= 2 * self.len()
    }

    pub(super) fn key(&self, group: usize) -> &[u8] {
        self.keys.key(group as u32)
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.keys.allocated_bytes() + self.states.allocated_bytes() + self.ids.allocated_bytes()
    }

    /// For `rows` that are all new groups. `data_bytes` bounds the values that functions may keep.
    pub(super) fn bytes_to_add(&self, rows: usize, key_bytes: usize, data_bytes: usize) -> usize {
        let id_bytes = self.ids.bytes_to_add(rows.saturating_sub(self.ids.len()));
        self.keys.bytes_to_add(rows, key_bytes)
            + self.states.bytes_to_add(rows)
            + id_bytes
            + data_bytes
            + data_bytes / 4
    }

    pub(super) fn clear(&mut self) -> Result<(), MemoryError> {
        self.keys.clear();
        self.rows = 0;
        self.states.resize(0)
    }

    fn intern<'k>(
        &mut self,
        hashes: &[u64],
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Result<(), MemoryError> {
        self.keys.try_intern_batch(hashes, key_at, &mut self.ids)?;
        self.rows += hashes.len();
        self.states.resize(self.keys.len())
    }

    pub(super) fn add_batch(
        &mut self,
        aggregation: &BoundAggregation,
        keys: &Encoded,
        batch: &RecordBatch,
    ) -> Outcome {
        if aggregation.key_columns.is_empty() {
            self.add_only_group(aggregation)?;
            self.rows += batch.num_rows();
            self.ids.try_resize(batch.num_rows(), 0)?;
        } else {
            self.intern(&aggregation.resources.hashes(keys), |row| keys.get(row))?;
        }
        Ok(self.states.update(&self.ids, batch)?)
    }

    /// An aggregation with no keys has its one group even if there are no rows.
    pub(super) fn add_only_group(
        &mut self,
        aggregation: &BoundAggregation,
    ) -> Result<(), MemoryError> {
        self.keys.try_intern(aggregation.resources.hash(&[]), &[])?;
        self.states.resize(1)
    }

    pub(super) fn add_records(
        &mut self,
        resources: &Resources,
        records: &[Record<'_>],
    ) -> Result<(), MemoryError> {
        let hashes: Vec<u64> = records.iter().map(|record| resources.hash(record.key)).collect();
        self.intern(&hashes, |row| records[row].key)?;
        self.states.merge(&self.ids, records);
        Ok(())
    }

    /// The most that [`seal`](Self::seal) allocates.
    pub(super) fn bytes_to_seal(&self) -> usize {
        let state_bytes =
            self.len() * self.states.written_bytes() + self.states.result_bytes(0..self.len());
        // Twice, for the buffers' slack and the heap's rounding.
        self.keys.bytes_to_split() + 2 * (state_bytes + self.len() * 3 * size_of::<usize>())
    }

    pub(super) fn seal(mut self) -> Result<SealedTable, MemoryError> {
        let mut states = Encoded::default();
        self.states.write(0..self.len(), &mut states);
        self.keys.try_split()?;
        Ok(SealedTable { keys: self.keys, states })
    }

    /// The most that [`merge_sub_table`](Self::merge_sub_table) allocates.
    pub(super) fn bytes_to_merge(&self, source: &SealedTable, index: usize) -> usize {
        let (mut groups, mut key_bytes, mut state_bytes) = (0, 0, 0);
        for Record { key, value } in source.sub_table(index).map(|group| source.record(group)) {
            groups += 1;
            key_bytes += key.len();
            state_bytes += value.len();
        }
        let list_bytes = 2 * groups * (size_of::<u32>() + 2 * size_of::<Record<'_>>());
        self.bytes_to_add(groups, key_bytes, state_bytes) + list_bytes
    }

    /// Adds the groups in sub-table `index` of `source`.
    pub(super) fn merge_sub_table(
        &mut self,
        source: &SealedTable,
        index: usize,
    ) -> Result<(), MemoryError> {
        let (mut records, mut ids) = (Vec::new(), Vec::new());
        self.keys.try_merge_sub_table(&source.keys, index, |theirs, ours| {
            records.push(source.record(theirs));
            ids.push(ours);
        })?;
        self.states.resize(self.keys.len())?;
        self.states.merge(&ids, &records);
        Ok(())
    }

    /// The groups in ranges of a batch's size, each with its bytes.
    pub(super) fn ranges(&self, resources: &Resources) -> Vec<(Range<usize>, usize)> {
        let (most_bytes, state_bytes) = (resources.batch_bytes(), self.states.written_bytes());
        let most_rows = (most_bytes / state_bytes.max(1)).clamp(1, resources.batch_rows());
        let mut pending: Vec<_> = (0..self.len())
            .step_by(most_rows)
            .map(|start| start..self.len().min(start + most_rows))
            .collect();
        let mut ranges = Vec::new();
        while let Some(range) = pending.pop() {
            let key_bytes: usize = range.clone().map(|group| self.key(group).len()).sum();
            let bytes = key_bytes + self.states.result_bytes(range.clone());
            match range.start.midpoint(range.end) {
                middle if bytes > most_bytes && range.len() > 1 => {
                    pending.extend([range.start..middle, middle..range.end])
                }
                _ => ranges.push((range, bytes)),
            }
        }
        ranges
    }

    /// Gives out every group with its results.
    pub(super) async fn send(
        &self,
        port: &mut Port,
        context: &OperatorContext,
        aggregation: &BoundAggregation,
    ) -> Outcome {
        for (groups, bytes) in self.ranges(&aggregation.resources) {
            let room = context.reserve(|| 2 * bytes + aggregation.resources.batch_bytes()).await?;
            let keys: Vec<&[u8]> = groups.clone().map(|group| self.key(group)).collect();
            let batch = aggregation.output(&keys, self.states.finish(groups)?)?;
            drop((room, keys));
            send_pieces(port, batch, &aggregation.resources).await;
        }
        Ok(())
    }
}
