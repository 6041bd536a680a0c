//! Exact percentiles of one group whose values need not fit in memory.
//!
//! The values wait in blocks, which can spill. At the group's end, a few passes over them serve the
//! [`Search`] of every percentile.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use memweir::Lock;
use memweir::spill::{Backlog, OperatorContext, Partitioner, Record, SpillLayout, Spillable};

use super::feed::BoundCall;
use super::search::Search;
use crate::error::Outcome;
use crate::rows::fixed_values;

/// Values are stored this many bytes to a record. It is a multiple of every width, and fits any block.
const RECORD_BYTES: usize = 992;

/// The open group's values: in a partitioner while they are written, then in a backlog.
#[derive(Default)]
pub(super) struct ValueStore {
    writing: Lock<Option<Arc<Partitioner>>>,
    reading: Lock<Option<Arc<Backlog>>>,
}

impl Spillable for ValueStore {
    fn revocable_bytes(&self) -> usize {
        self.writing.lock().as_ref().map_or(0, |values| values.revocable_bytes())
            + self.reading.lock().as_ref().map_or(0, |values| values.revocable_bytes())
    }

    async fn spill(&self, context: &OperatorContext, bytes: usize) -> Outcome {
        let (writing, reading) = (self.writing.lock().clone(), self.reading.lock().clone());
        match (writing, reading) {
            (Some(values), _) => values.spill(context, bytes).await,
            (_, Some(values)) => values.spill(context, bytes).await,
            _ => Ok(()),
        }
    }
}

/// Gathers the values of all percentiles, one group after another.
pub(super) struct Selection<'a> {
    context: &'a OperatorContext,
    store: &'a ValueStore,
    layout: SpillLayout,
    /// By the position of each call, its number of values.
    counts: Vec<u64>,
    /// Values that are not in the store yet, each with the position of their call.
    staged: Vec<(usize, Vec<u8>)>,
}

impl<'a> Selection<'a> {
    pub(super) fn new(
        context: &'a OperatorContext,
        store: &'a ValueStore,
        layout: SpillLayout,
        calls: usize,
    ) -> Self {
        Self { context, store, layout, counts: vec![0; calls], staged: Vec::new() }
    }

    /// Copies the values of `call` if it is a percentile, and says whether it is.
    pub(super) fn stage(&mut self, call: &BoundCall, arguments: &[ArrayRef]) -> bool {
        let Some(width) = call.percentile_of.as_ref().and_then(DataType::primitive_width) else {
            return false;
        };
        // The copy is no part of the group's states.
        let _entered = self.context.tracker().enter();
        let all = fixed_values(&arguments[0], width);
        let valid = match arguments[0].nulls() {
            Some(nulls) => {
                let slices =
                    nulls.valid_slices().map(|(start, end)| &all[start * width..end * width]);
                slices.collect::<Vec<_>>().concat()
            }
            None => all.to_vec(),
        };
        self.counts[call.position] += (valid.len() / width) as u64;
        self.staged.push((call.position, valid));
        true
    }

    /// Moves the staged values to the store.
    pub(super) async fn store(&mut self) -> Outcome {
        for (position, values) in std::mem::take(&mut self.staged) {
            // A partitioner that was revoked goes on writing, so each group has a new one.
            let new = || Arc::new(Partitioner::new(self.context, self.layout));
            let partitioner = Arc::clone(self.store.writing.lock().get_or_insert_with(new));
            let (key, records) =
                (position.to_le_bytes(), Vec::from_iter(values.chunks(RECORD_BYTES)));
            let record_at = |at: usize| Record { key: &key, value: records[at] };
            partitioner.push(&vec![0; records.len()], record_at).await?;
        }
        Ok(())
    }

    /// Ends the group, and puts the result of each percentile that has values in its place in `results`.
    pub(super) async fn finish(
        &mut self,
        calls: &[&BoundCall],
        results: &mut [ArrayRef],
    ) -> Outcome {
        let Some(partitioner) = self.store.writing.lock().take() else { return Ok(()) };
        let backlog = Arc::new(Backlog::default());
        backlog.append(partitioner.finish()?);
        *self.store.reading.lock() = Some(Arc::clone(&backlog));
        self.context.drain(0).await?;

        let mut searches: Vec<Option<Search>> = calls.iter().map(|_| None).collect();
        for call in calls {
            let count = std::mem::take(&mut self.counts[call.position]);
            searches[call.position] = Search::new(call, count)?;
        }
        while searches.iter().flatten().any(|search| !search.is_done()) {
            let Some(mut reader) = backlog.reader(0, self.context, self.layout.reader_bytes())
            else {
                break;
            };
            while let Some(block) = reader.next_block().await? {
                for Record { key, value } in block.records() {
                    let position = key.first_chunk().map_or(0, |&key| usize::from_le_bytes(key));
                    searches[position].iter_mut().for_each(|search| search.count(value));
                }
            }
            searches.iter_mut().flatten().for_each(Search::narrow);
        }
        *self.store.reading.lock() = None;
        for (call, result) in calls.iter().zip(results) {
            if let Some(search) = &searches[call.position] {
                *result = search.result(call)?;
            }
        }
        Ok(())
    }
}
