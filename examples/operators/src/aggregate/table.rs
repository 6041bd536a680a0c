//! A hash table from keys to group numbers, with the states of those groups.

use std::ops::Range;

use arrow::array::RecordBatch;
use memweir::containers::KeyIds;
use memweir::spill::{OperatorContext, Partitioner, Phase, Record};
use memweir::{MemoryError, PodArray};

use super::batch_keys::BatchKeys;
use super::bound::BoundAggregation;
use super::states::States;
use crate::error::Outcome;
use crate::plan::Port;
use crate::resources::Resources;
use crate::rows::{Encoded, send_pieces};

pub(super) struct GroupTable {
    keys: KeyIds,
    states: States,
    ids: PodArray<u32>,
    /// Keys looked up since it was last empty.
    rows: usize,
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

    /// Whether it has at least halved the keys that it was given.
    pub(super) fn is_reducing(&self) -> bool {
        self.rows >= 2 * self.len()
    }

    #[inline(always)]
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
        aggregation: &BoundAggregation,
        rows: usize,
        key_at: impl Fn(usize) -> &'k [u8],
    ) -> Result<(), MemoryError> {
        self.keys.try_intern_batch(
            &aggregation.resources.hash_each(rows, &key_at),
            key_at,
            &mut self.ids,
        )?;
        self.rows += rows;
        self.states.resize(self.keys.len())
    }

    pub(super) fn add_batch(
        &mut self,
        aggregation: &BoundAggregation,
        keys: &BatchKeys<'_>,
        batch: &RecordBatch,
    ) -> Outcome {
        self.intern(aggregation, keys.len(), |row| keys.keys[row])?;
        keys.update(&mut self.states, &self.ids, batch)
    }

    /// An aggregation with no keys has its one group even if there are no rows.
    pub(super) fn add_only_group(
        &mut self,
        aggregation: &BoundAggregation,
    ) -> Result<(), MemoryError> {
        self.intern(aggregation, 1, |_| &[])
    }

    pub(super) fn add_records(
        &mut self,
        aggregation: &BoundAggregation,
        records: &[Record<'_>],
    ) -> Result<(), MemoryError> {
        self.intern(aggregation, records.len(), |row| records[row].key)?;
        self.states.merge(&self.ids, records);
        Ok(())
    }

    /// Its memory beyond the minimum of the operator that has it.
    pub(super) fn revocable_bytes(&self, aggregation: &BoundAggregation) -> usize {
        self.allocated_bytes().saturating_sub(aggregation.least_table_bytes())
    }

    /// Writes every group's states, as [`BoundAggregation::partition`] does. The caller then frees
    /// or reuses the table.
    pub(super) async fn partition(
        &self,
        aggregation: &BoundAggregation,
        context: &OperatorContext,
        partitioner: &Partitioner,
        inspect: impl Fn(&mut [u64]),
    ) -> Outcome {
        let _freeing = context.freeing(self.revocable_bytes(aggregation));
        let mut values = Encoded::default();
        for (groups, _) in self.ranges(&aggregation.resources) {
            context.timed(Phase::Serialise, || self.states.write(groups.clone(), &mut values));
            let record_at =
                |row| Record { key: self.key(groups.start + row), value: values.get(row) };
            aggregation.partition(partitioner, groups.len(), record_at, &inspect).await?;
        }
        Ok(())
    }

    /// The groups in ranges of a batch's size, each with its bytes.
    fn ranges(&self, resources: &Resources) -> Vec<(Range<usize>, usize)> {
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
