//! Sizes batches by bytes, for this crate's operators and for a host's own.
//!
//! A [`Slicer`] cuts the input of a computation that may multiply it, and a [`Coalescer`] joins
//! small results. Both keep the order of rows.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use memweir::{MemTracker, TrackedFutureExt};

pub use crate::coalesce::{Coalescer, compact};
pub use crate::rows::size::{cut, fit_rows, live_bytes, range_bytes};

/// A slice is at most this many times the last measured one, in rows and in each column's bytes.
/// A tracker can miss a short peak, so a measurement says little about a far larger slice.
const GROWTH: usize = 8;

/// Added to each column's bytes, so that a few bytes more in a small slice are not a large ratio.
const SMOOTHING_BYTES: usize = 256;

/// The most that a computation is taken to need for each call, as for compiling a pattern.
const MOST_OVERHEAD_BYTES: usize = 4 << 20;

/// A smaller slice is not made smaller still when memory is short.
const SMALL_SLICE_BYTES: usize = 256 << 10;

/// Whole batches that are like the last measured one are measured only once in this many.
const SAMPLING_PERIOD: usize = 8;

/// The bytes that a computation is known to take for each row of a batch, or `None` if it cannot
/// tell. It is for a size that follows from a value, such as a repeat count, which no measurement
/// of earlier rows can foresee.
pub type KnownBytes = Arc<dyn Fn(&RecordBatch) -> Option<Vec<usize>> + Send + Sync>;

/// Cuts batches into slices for which a computation allocates about a target of bytes.
///
/// The first slice is one row. Each later one is sized from the peak that the allocator measured for
/// an earlier one, temporaries included, on the assumption that the peak grows no faster than the
/// rows or the bytes of any input column. Each row is in exactly one slice.
pub struct Slicer {
    target_bytes: usize,
    known_bytes: Option<KnownBytes>,
    rest: Option<RecordBatch>,
    sample: Option<Sample>,
    /// The peak for the last single row. Slices may take twice that, or a cost for each call that is
    /// above the target would keep them at one row.
    overhead_bytes: usize,
    unmeasured_slices: usize,
}

/// A measured slice.
struct Sample {
    rows: usize,
    column_bytes: Vec<usize>,
    peak_bytes: usize,
}

impl Sample {
    /// How many times larger than the sample the first `rows` of `batch` are.
    fn scale(&self, batch: &RecordBatch, rows: usize) -> f64 {
        let sizes = column_bytes(batch, rows).zip(&self.column_bytes);
        let ratios = sizes.map(|(bytes, &sampled)| bytes as f64 / sampled as f64);
        ratios.fold(rows as f64 / self.rows as f64, f64::max)
    }
}

fn column_bytes(batch: &RecordBatch, rows: usize) -> impl Iterator<Item = usize> {
    batch.columns().iter().map(move |column| SMOOTHING_BYTES + range_bytes(column, 0..rows))
}

/// Rows for one call of the computation.
#[derive(Debug)]
pub struct Slice {
    /// The input of the call.
    pub batch: RecordBatch,
    /// What to reserve for the call.
    pub bytes: usize,
    /// More rows of its batch follow.
    is_cut: bool,
}

impl Slicer {
    /// A slicer that has measured nothing yet.
    pub fn new(target_bytes: usize, known_bytes: Option<KnownBytes>) -> Self {
        let (rest, sample, overhead_bytes, unmeasured_slices) = Default::default();
        Self { target_bytes, known_bytes, rest, sample, overhead_bytes, unmeasured_slices }
    }

    /// Starts on `batch`, once [`next_slice`](Self::next_slice) has given all of the previous one.
    pub fn start(&mut self, batch: RecordBatch) {
        self.rest = Some(batch).filter(|batch| batch.num_rows() > 0);
    }

    /// The next rows of the batch. They are fewer if `tracker` cannot reserve for the usual number.
    pub fn next_slice(&mut self, tracker: &MemTracker) -> Option<Slice> {
        let rest = self.rest.take()?;
        let most_bytes = self.target_bytes.max(2 * self.overhead_bytes);
        let (mut rows, mut bytes) = self.fit(&rest, most_bytes);
        if bytes > SMALL_SLICE_BYTES && matches!(tracker.try_reserve_optional(bytes), Ok(None)) {
            (rows, bytes) = self.fit(&rest, SMALL_SLICE_BYTES.max(most_bytes / GROWTH));
        }
        let is_cut = rows < rest.num_rows();
        self.rest = is_cut.then(|| rest.slice(rows, rest.num_rows() - rows));
        Some(Slice { batch: if is_cut { rest.slice(0, rows) } else { rest }, bytes, is_cut })
    }

    /// How many of the first rows to take, and their expected peak.
    fn fit(&self, batch: &RecordBatch, most_bytes: usize) -> (usize, usize) {
        let (rows, bytes) = match &self.sample {
            None => (1, column_bytes(batch, 1).sum()),
            Some(sample) => {
                let assumed_bytes = sample.peak_bytes.max(most_bytes / GROWTH).max(1) as f64;
                let most_rows = batch.num_rows().min(GROWTH * sample.rows);
                let (rows, bytes) = fit_rows(most_rows, most_bytes, |rows| {
                    (sample.scale(batch, rows) * assumed_bytes) as usize
                });
                (rows, (bytes as f64 * sample.peak_bytes as f64 / assumed_bytes) as usize)
            }
        };
        let known = self.known_bytes.as_ref().and_then(|known| known(&batch.slice(0, rows)));
        let Some(known) = known.filter(|known| known.len() == rows) else { return (rows, bytes) };
        let sum = |rows| known[..rows].iter().copied().fold(0, usize::saturating_add);
        let (fewer_rows, known_bytes) = fit_rows(rows, most_bytes, sum);
        (fewer_rows, known_bytes.max(bytes / rows * fewer_rows))
    }

    /// Runs `compute`, the computation on `slice`, under `tracker`, and learns from its peak.
    pub async fn measure<T>(
        &mut self,
        slice: &Slice,
        tracker: &MemTracker,
        compute: impl Future<Output = T>,
    ) -> T {
        let rows = slice.batch.num_rows();
        let is_remainder =
            !slice.is_cut && self.sample.as_ref().is_some_and(|sample| rows <= sample.rows);
        let is_routine = is_remainder && slice.bytes <= self.target_bytes / 2;
        self.unmeasured_slices = if is_routine { self.unmeasured_slices + 1 } else { 0 };
        if !self.unmeasured_slices.is_multiple_of(SAMPLING_PERIOD) {
            return compute.await;
        }
        // A tracker's peak never falls, so each measurement needs a new one.
        let meter = tracker.tracker("expressions");
        let output = compute.tracked(&meter).await;
        let peak_bytes = meter.peak_bytes();

        // The few rows at the end of a batch would make the next batch start on few rows too.
        let expected_bytes = slice.bytes.saturating_mul(2).saturating_add(self.overhead_bytes);
        if !is_remainder || peak_bytes > expected_bytes.max(self.target_bytes / GROWTH) {
            let column_bytes = column_bytes(&slice.batch, rows).collect();
            self.sample = Some(Sample { rows, column_bytes, peak_bytes });
            if rows == 1 {
                self.overhead_bytes = peak_bytes.min(MOST_OVERHEAD_BYTES);
            }
        }
        output
    }
}

impl fmt::Debug for Slicer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slicer").field("target_bytes", &self.target_bytes).finish_non_exhaustive()
    }
}
