//! An aggregation bound to its input schema. Its instances share it, and never change it.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use memweir::spill::{Partitioner, Record, RowLayout, SpillLayout};

use super::accumulator::{Accumulator, extreme};
use super::batch_keys::KeyFormat;
use super::states::States;
use crate::error::{Outcome, Result};
use crate::names::with_unique_names;
use crate::resources::Resources;
use crate::rows::{make_batch, pick};
use crate::version::Metadata;

/// One function, the column that it reads, and the name of its result.
pub(crate) struct AggregateCall {
    pub(crate) name: String,
    pub(crate) function: Box<dyn Accumulator>,
    pub(crate) column: Option<usize>,
    /// The input column's metadata, if the result is one of that column's values.
    pub(crate) metadata: Metadata,
}

impl AggregateCall {
    pub(crate) fn field(&self) -> FieldRef {
        let (data_type, is_nullable) = self.function.output();
        Arc::new(
            Field::new(&self.name, data_type, is_nullable).with_metadata(self.metadata.clone()),
        )
    }
}

pub(super) struct BoundAggregation {
    pub(super) key_columns: Vec<usize>,
    pub(super) keys: KeyFormat,
    /// The float keys. A canonical zero or NaN may not occur in the input, so a hidden `max`, after
    /// the other functions, keeps an input value for each.
    float_keys: Vec<usize>,
    /// Always empty. Each table starts from a fresh copy.
    pub(super) states: States,
    pub(super) schema: SchemaRef,
    pub(super) resources: Resources,
    pub(super) layout: SpillLayout,
    least_table_bytes: usize,
}

impl BoundAggregation {
    pub(super) fn new(
        input: &SchemaRef,
        key_columns: Vec<usize>,
        calls: Vec<AggregateCall>,
        resources: Resources,
    ) -> Result<Self> {
        let key_fields = pick(input.fields(), &key_columns);
        let fields: Vec<_> =
            key_fields.iter().cloned().chain(calls.iter().map(AggregateCall::field)).collect();
        let mut functions: Vec<_> =
            calls.into_iter().map(|call| (call.function, call.column)).collect();
        let float_keys: Vec<usize> = (0..key_fields.len())
            .filter(|&key| key_fields[key].data_type().is_floating())
            .collect();
        for &key in &float_keys {
            functions.push((extreme(&key_fields[key], true, true)?, Some(key_columns[key])));
        }
        let mut aggregation = Self {
            least_table_bytes: 0,
            keys: KeyFormat::new(&key_fields)?,
            layout: if key_columns.is_empty() {
                resources.layout(1024, 1)
            } else {
                resources.layout(5, 256)
            },
            key_columns,
            float_keys,
            states: States::new(functions),
            schema: Arc::new(Schema::new(with_unique_names(fields))),
            resources,
        };
        let batch_bytes = resources.batch_bytes();
        aggregation.least_table_bytes = super::table::GroupTable::new(&aggregation).bytes_to_add(
            resources.batch_rows(),
            if aggregation.key_columns.is_empty() { 0 } else { batch_bytes },
            aggregation.states.kept_bytes(batch_bytes),
        );
        Ok(aggregation)
    }

    /// How many groups a table may have while it is meant to stay in cache.
    pub(super) fn cached_groups(&self) -> usize {
        4 * self.resources.batch_rows()
    }

    /// What a table needs to take one batch of new groups.
    pub(super) fn least_table_bytes(&self) -> usize {
        self.least_table_bytes
    }

    /// What it takes to give each row of a batch states of its own, and to write them.
    pub(super) fn row_states_bytes(&self, rows: usize, data_bytes: usize) -> usize {
        self.states.bytes_to_add(rows)
            + rows * self.states.written_bytes()
            + 2 * self.states.kept_bytes(data_bytes)
    }

    /// [`row_states_bytes`](Self::row_states_bytes) for the largest batch.
    pub(super) fn most_row_states_bytes(&self) -> usize {
        self.row_states_bytes(self.resources.batch_rows(), self.resources.batch_bytes())
    }

    /// Partitions records by the hashes of their keys, which `inspect` sees first and may change.
    pub(super) async fn partition<'r>(
        &self,
        partitioner: &Partitioner,
        rows: usize,
        record_at: impl Fn(usize) -> Record<'r>,
        inspect: impl FnOnce(&mut [u64]),
    ) -> Outcome {
        let mut hashes = self.resources.hash_each(rows, |row| record_at(row).key);
        inspect(&mut hashes);
        let layout = RowLayout::new(self.keys.width(), self.states.is_empty().then_some(0));
        partitioner.push_as(layout, &hashes, record_at).await
    }

    pub(super) fn output(&self, keys: &[&[u8]], mut results: Vec<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = self.keys.decode(keys)?;
        let real_floats = results.split_off(results.len() - self.float_keys.len());
        self.float_keys.iter().zip(real_floats).for_each(|(&key, values)| columns[key] = values);
        columns.extend(results);
        make_batch(&self.schema, columns, keys.len())
    }
}
