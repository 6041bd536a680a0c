//! The rows that a recursion with `UNION` has given so far, as keys in Arrow's row format.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use memweir::TrackedFutureExt;
use memweir::spill::{OperatorContext, Record};
use memweir_operators::row_bytes;

use super::keys::Keys;
use crate::error::to_datafusion;
use crate::exec::restore;
use crate::nodes::most_held_bytes;
use crate::version::normalize_floats;

/// The hash table takes at most 1/N of the ceiling.
const TABLE_SHARE: usize = 8;

/// A batch is encoded in pieces of about this size.
const PIECE_BYTES: usize = 256 << 10;

pub(super) struct SeenRows {
    schema: SchemaRef,
    converter: RowConverter,
    batch_rows: usize,
    keys: Keys,
    /// Deferred rows that were found to be new.
    new_rows: VecDeque<RecordBatch>,
}

impl SeenRows {
    pub(super) fn converter(schema: &Schema) -> Result<RowConverter> {
        let fields = schema.fields().iter().map(|field| SortField::new(field.data_type().clone()));
        Ok(RowConverter::new(fields.collect())?)
    }

    pub(super) fn new(
        schema: SchemaRef,
        operator: OperatorContext,
        context: &TaskContext,
    ) -> Result<Self> {
        Ok(Self {
            converter: Self::converter(&schema)?,
            schema,
            batch_rows: context.session_config().batch_size(),
            keys: Keys::new(operator, most_held_bytes(context, TABLE_SHARE)),
            new_rows: VecDeque::new(),
        })
    }

    /// Adds the rows of `batch`, and returns those that are known to be new.
    pub(super) async fn insert(&mut self, batch: RecordBatch) -> Result<RecordBatch> {
        let (mut is_new, mut bytes) = (Vec::with_capacity(batch.num_rows()), 0);
        for (row, more_bytes) in
            row_bytes(batch.columns(), batch.num_rows()).into_iter().enumerate()
        {
            bytes += more_bytes;
            if bytes >= PIECE_BYTES || row + 1 == batch.num_rows() {
                let piece = batch.slice(is_new.len(), row + 1 - is_new.len());
                is_new.extend(self.insert_piece(&piece, std::mem::take(&mut bytes)).await?);
            }
        }
        Ok(filter_record_batch(&batch, &BooleanArray::from(is_new))?)
    }

    async fn insert_piece(&mut self, piece: &RecordBatch, bytes: usize) -> Result<Vec<bool>> {
        let tracker = self.keys.context.tracker().clone();
        let room = tracker.reserve(3 * bytes).await.map_err(to_datafusion)?;
        let (keys, originals) = tracker.in_scope(|| self.encode(piece))?;
        drop(room);
        let records = keys.iter().enumerate().map(|(row, key)| Record {
            key: key.data(),
            value: originals.as_ref().map_or(&[], |rows| rows.row(row).data()),
        });
        let records: Vec<_> = records.collect();
        self.keys.insert(&records).tracked(&tracker).await.map_err(to_datafusion)
    }

    /// The rows as keys, and as they are if that differs: -0 equals +0, but the first to come is given.
    fn encode(&self, batch: &RecordBatch) -> Result<(Rows, Option<Rows>)> {
        let keys: Vec<_> = batch.columns().iter().map(normalize_floats).collect();
        let differs = keys.iter().zip(batch.columns()).any(|(key, own)| !Arc::ptr_eq(key, own));
        let originals = differs.then(|| self.converter.convert_columns(batch.columns()));
        Ok((self.converter.convert_columns(&keys)?, originals.transpose()?))
    }

    /// After a round's last batch: the next of its deferred rows that are new.
    pub(super) async fn next_deferred(&mut self) -> Result<Option<RecordBatch>> {
        let tracker = self.keys.context.tracker().clone();
        while self.new_rows.is_empty() {
            let chunk = self.keys.next_chunk().tracked(&tracker).await.map_err(to_datafusion)?;
            let Some(chunk) = chunk else { break };
            let new = self.keys.resolve(&chunk).tracked(&tracker).await.map_err(to_datafusion)?;
            for records in new.iter().flat_map(|block| block.chunks(self.batch_rows)) {
                let bytes: usize = records.iter().map(Record::max_stored_bytes).sum();
                let _room = tracker.reserve(2 * bytes).await.map_err(to_datafusion)?;
                self.new_rows.extend(tracker.in_scope(|| self.decode(records))?);
            }
        }
        Ok(self.new_rows.pop_front())
    }

    fn decode(&self, records: &[Record<'_>]) -> Result<Vec<RecordBatch>> {
        let parser = self.converter.parser();
        let rows = records.iter().map(|it| if it.value.is_empty() { it.key } else { it.value });
        let columns = self.converter.convert_rows(rows.map(|row| parser.parse(row)))?;
        // The row format expands dictionaries.
        restore::batches(&self.schema, &columns, records.len())
    }
}
