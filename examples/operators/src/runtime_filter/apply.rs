//! Drops the rows that runtime filters reject.

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use memweir::containers::KeySieve;
use memweir::spill::{OperatorContext, Spillable};

use super::{KeyReader, Revocable, RuntimeFilter, have_equal_key_words, read_key_words};
use crate::error::{OperatorError, Outcome, Result, column_index};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{live_bytes, make_batch};

/// The most batches that pass untested after one from which the filter dropped few rows.
const LONGEST_BACKOFF: usize = 64;

/// Fewer rows say too little about the next ones.
const LEAST_SAMPLE_ROWS: usize = 32;

impl Flow {
    /// Drops most rows whose value of `column` is not in `filter`, and perhaps those where it is
    /// NULL. While it drops few rows, it tests only an occasional batch.
    pub fn apply_runtime_filter(self, column: &str, filter: &RuntimeFilter) -> Result<Flow> {
        self.apply_runtime_filters(&[(column, filter)])
    }

    /// [`apply_runtime_filter`](Self::apply_runtime_filter) for several. Each tests only the rows
    /// that those which drop more have left, and the rows are copied once.
    pub fn apply_runtime_filters(self, filters: &[(&str, &RuntimeFilter)]) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let (mut columns, mut states) = (Vec::new(), Vec::new());
        for (column, filter) in filters {
            let column = column_index(&schema, column)?;
            if have_equal_key_words(schema.field(column).data_type(), &filter.key_type) {
                columns.push(column);
                states.push(Arc::clone(&filter.state));
            }
        }
        if columns.is_empty() {
            return Ok(self);
        }
        let step = Step::new("runtime filter", 2 * resources.batch_bytes(), 0, move |context| {
            let filters = Arc::new(Filters(states.iter().cloned().map(Revocable).collect()));
            let mut tests: Vec<_> = columns.iter().enumerate().map(Test::new).collect();
            let own = Arc::clone(&filters);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(mut batch) = port.recv().await {
                    if let Some(rows) = own.select(&mut tests, &batch, &resources) {
                        batch = keep(batch, rows, &context).await?;
                    }
                    if batch.num_rows() > 0 {
                        port.send(batch).await;
                    }
                }
                Ok(())
            })
            .with_spillable(filters)
            .with_last_resort()
        });
        Ok(self.then(schema, step))
    }

    /// Like [`apply_runtime_filter`](Self::apply_runtime_filter), but it drops all rows with a
    /// given value or none of them, so that no group of an aggregation further on is left with a
    /// part of its rows.
    ///
    /// A filter that it has begun to use cannot be revoked, so one that is larger than two batches
    /// is not used.
    pub fn apply_runtime_filter_to_whole_keys(
        self,
        column: &str,
        filter: &RuntimeFilter,
    ) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let column = column_index(&schema, column)?;
        if !have_equal_key_words(schema.field(column).data_type(), &filter.key_type) {
            return Ok(self);
        }
        let most_bytes = 2 * resources.batch_bytes();
        let (state, pinned) = (Arc::clone(&filter.state), Arc::new(OnceLock::new()));
        let step = Step::new("runtime filter", 2 * most_bytes, 0, move |context| {
            let (revocable, pinned) =
                (Arc::new(Revocable(Arc::clone(&state))), Arc::clone(&pinned));
            let own = Arc::clone(&revocable);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(mut batch) = port.recv().await {
                    let filter = pinned.get_or_init(|| {
                        own.0
                            .lock()
                            .complete()
                            .filter(|filter| filter.allocated_bytes() <= most_bytes)
                    });
                    if let Some(filter) = filter {
                        let mut rows = Vec::from_iter(0..batch.num_rows() as u32);
                        retain_members(&mut rows, filter, batch.column(column), &resources);
                        batch = keep(batch, rows, &context).await?;
                    }
                    if batch.num_rows() > 0 {
                        port.send(batch).await;
                    }
                }
                Ok(())
            })
            .with_spillable(revocable)
            .with_last_resort()
        });
        Ok(self.then(schema, step))
    }
}

struct Filters(Vec<Revocable>);

/// One driver's use of a filter.
#[derive(Default)]
struct Test {
    filter: usize,
    column: usize,
    /// How many of 256 rows it kept when it was last sampled.
    kept_share: usize,
    backoff: usize,
    batches_to_pass: usize,
}

impl Test {
    fn new((filter, &column): (usize, &usize)) -> Self {
        Self { filter, column, ..Self::default() }
    }
}

impl Filters {
    /// The rows to keep, or `None` for all. No filter is held afterwards, so a revocation frees it.
    fn select(
        &self,
        tests: &mut [Test],
        batch: &RecordBatch,
        resources: &Resources,
    ) -> Option<Vec<u32>> {
        let mut rows: Option<Vec<u32>> = None;
        tests.sort_by_key(|test| test.kept_share);
        for test in tests {
            if let Some(batches) = test.batches_to_pass.checked_sub(1) {
                test.batches_to_pass = batches;
                continue;
            }
            let Some(filter) = self.0[test.filter].0.lock().complete() else { continue };
            let copies_anyway = rows.is_some();
            let mut kept = rows.take().unwrap_or_else(|| (0..batch.num_rows() as u32).collect());
            let tested = kept.len();
            retain_members(&mut kept, &filter, batch.column(test.column), resources);
            if tested >= LEAST_SAMPLE_ROWS {
                test.kept_share = 256 * kept.len() / tested;
                // Copying the kept rows would cost more than the join spends on so few dropped ones.
                if test.kept_share > 256 / 8 * 7 {
                    test.backoff = (2 * test.backoff + 1).min(LONGEST_BACKOFF);
                    test.batches_to_pass = test.backoff;
                    rows = copies_anyway.then_some(kept);
                    continue;
                }
            }
            if kept.is_empty() {
                return Some(kept);
            }
            (test.backoff, rows) = (0, Some(kept));
        }
        rows
    }
}

impl Spillable for Filters {
    fn revocable_bytes(&self) -> usize {
        self.0.iter().map(Revocable::revocable_bytes).sum()
    }

    async fn spill(&self, context: &OperatorContext, mut bytes: usize) -> Outcome {
        while let Some(largest) = self.0.iter().max_by_key(|filter| filter.revocable_bytes())
            && largest.revocable_bytes().min(bytes) > 0
        {
            bytes = bytes.saturating_sub(largest.revocable_bytes());
            largest.spill(context, bytes).await?;
        }
        Ok(())
    }
}

struct Sifter<'a> {
    filter: &'a KeySieve,
    rows: &'a mut Vec<u32>,
}

impl KeyReader for Sifter<'_> {
    fn read(self, word_of: impl Fn(u32) -> u64) {
        self.filter.retain(self.rows, word_of);
    }
}

/// Keeps the `rows` that are not NULL, and whose value may be in `filter`.
fn retain_members(
    rows: &mut Vec<u32>,
    filter: &KeySieve,
    column: &ArrayRef,
    resources: &Resources,
) {
    read_key_words(column, resources, Sifter { filter, rows });
    if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
        rows.retain(|&row| nulls.is_valid(row as usize));
    }
}

async fn keep(
    batch: RecordBatch,
    rows: Vec<u32>,
    context: &OperatorContext,
) -> Outcome<RecordBatch> {
    if rows.len() == batch.num_rows() || rows.is_empty() {
        return Ok(batch.slice(0, rows.len()));
    }
    let _room = context.reserve(|| live_bytes(batch.columns())).await?;
    let rows = UInt32Array::from(rows);
    let columns = take_arrays(batch.columns(), &rows, None).map_err(OperatorError::Arrow)?;
    Ok(make_batch(batch.schema_ref(), columns, rows.len())?)
}
