//! A join's filter as a predicate on pairs. One that builds long values gets them in slices.

use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, BooleanBuilder, RecordBatch};
use datafusion::arrow::error::ArrowError;
use datafusion::physical_plan::joins::utils::JoinFilter;
use futures::FutureExt;
use memweir::{Lock, MemTracker};
use memweir_operators::batches::{Slicer, live_bytes};

use crate::error::{to_arrow, to_datafusion};
use crate::exec::relation::ColumnMap;
use crate::exec::stateless::expansion::may_expand;
use crate::exec::stateless::{known_bytes, predicate};

/// What a slice should take. That much is left to the join's own reservation and the limit's margin.
const SLICE_BYTES: usize = 256 << 10;

pub(super) type Predicate =
    Box<dyn Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + Send + Sync>;

pub(super) fn compile(filter: &JoinFilter) -> Predicate {
    let (exprs, map) = ([Arc::clone(filter.expression())], ColumnMap::of_all(filter.schema()));
    let test: Predicate = Box::new(predicate(&exprs[0], map.clone()));
    let known = known_bytes(&exprs, map);
    if known.is_none() && !may_expand(&exprs, filter.schema()) {
        return test;
    }
    // Drivers call the predicate side by side. Each call borrows a slicer, with what that has learned.
    let idle = Lock::new(Vec::new());
    Box::new(move |pairs| {
        let Some(tracker) = MemTracker::current() else { return test(pairs) };
        let slicer = idle.lock().pop();
        let mut slicer = slicer.unwrap_or_else(|| Slicer::new(SLICE_BYTES, known.clone()));
        let met = in_slices(&test, pairs, &mut slicer, &tracker)?;
        idle.lock().push(slicer);
        Ok(met)
    })
}

fn in_slices(
    test: &Predicate,
    pairs: &RecordBatch,
    slicer: &mut Slicer,
    tracker: &MemTracker,
) -> Result<BooleanArray, ArrowError> {
    let mut met = BooleanBuilder::with_capacity(pairs.num_rows());
    slicer.start(pairs.clone());
    while let Some(slice) = slicer.next_slice(tracker) {
        // A predicate cannot wait, so a pair that needs more than is free is refused. One copy of a
        // long pair is within what the join has reserved for it.
        let covered_bytes = SLICE_BYTES.max(2 * live_bytes(slice.batch.columns()));
        let room = (slice.bytes > covered_bytes).then(|| tracker.try_reserve(slice.bytes));
        let _room = room.transpose().map_err(|refusal| to_arrow(to_datafusion(refusal)))?;
        let part = slicer.measure(&slice, tracker, async { test(&slice.batch) }).now_or_never();
        met.append_array(&part.expect("the test has no await")?);
    }
    Ok(met.finish())
}
