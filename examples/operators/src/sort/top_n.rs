//! The first rows of an order: a filter by a tightening cutoff, in front of a sort.
//!
//! The cutoff comes from a histogram of the rows that have passed. The histogram is small whatever the
//! count and the rows, and the sort holds everything else. Most rows are dropped by their first key
//! column alone, before anything is encoded.

use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{filter_record_batch, take_record_batch};
use arrow::error::ArrowError;
use memweir::Lock;
use memweir::spill::Record;

use crate::error::{OperatorError, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{SortCodec, SortKey, live_bytes};

/// A bucket takes at most one part in this many of the count.
const BUCKETS: usize = 1024;

/// Holds over a hundred keys of 200 bytes. Each join of buckets loosens the cutoff, and with fewer
/// they are joined so often that a fifth more rows pass.
const LEAST_HISTOGRAM_BYTES: usize = 32 << 10;

impl Flow {
    /// Gives the first `count` rows in `order`, for any count and any size of row.
    ///
    /// It drops the rows that `count` earlier ones are known to precede, and [sorts](Self::sort) the rest.
    pub fn top_n(self, order: &[SortKey], count: usize) -> Result<Flow> {
        self.top_n_with_cutoffs(order, count, |_| Ok(()))
    }

    /// As [`top_n`](Self::top_n), and tells `report` what a scan may skip. It is given one cutoff at a
    /// time, as a value for each key, each at least as early as the last. Only rows before it are wanted.
    pub fn top_n_with_cutoffs(
        self,
        order: &[SortKey],
        count: usize,
        report: impl Fn(&[ArrayRef]) -> Result<(), ArrowError> + Send + Sync + 'static,
    ) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let histogram_bytes = resources.batch_bytes().max(LEAST_HISTOGRAM_BYTES);
        let filter = Arc::new(CutoffFilter {
            codec: SortCodec::new(&schema, order)?,
            count,
            histogram: Lock::new(Histogram::new(count, histogram_bytes)),
            first_cutoff: Lock::new(None),
            report,
        });
        let minimum_bytes = resources.scratch_bytes() + resources.batch_bytes() + histogram_bytes;
        let step = Step::new("top_n", minimum_bytes, 0, move |context| {
            let filter = Arc::clone(&filter);
            Operator::new(&context.clone(), async move |mut port: Port| {
                while let Some(batch) = port.recv().await {
                    let room = context.reserve(|| 3 * live_bytes(batch.columns())).await?;
                    let passed = filter.apply(&batch)?;
                    drop((room, batch));
                    if passed.num_rows() > 0 {
                        port.send(passed).await;
                    }
                }
                Ok(())
            })
        });
        self.then(schema, step).sort_first(order, count)
    }
}

struct CutoffFilter<F> {
    codec: SortCodec,
    count: usize,
    /// Shared by all drivers.
    histogram: Lock<Histogram>,
    /// The first column of the histogram's cutoff.
    first_cutoff: Lock<Option<ArrayRef>>,
    report: F,
}

impl<F: Fn(&[ArrayRef]) -> Result<(), ArrowError>> CutoffFilter<F> {
    fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let batch = &self.drop_by_first_key(batch)?;
        if batch.num_rows() == 0 {
            return Ok(batch.clone());
        }
        let keys = self.codec.encode_keys(batch)?;
        // Drivers compare without the lock. A stale cutoff only lets more rows through.
        let cutoff = self.histogram.lock().cutoff().map(<[u8]>::to_vec);
        let mut passed: Vec<(&[u8], u32)> = (0..batch.num_rows())
            .map(|row| (keys.get(row), row as u32))
            .filter(|&(key, _)| cutoff.as_deref().is_none_or(|cutoff| key < cutoff))
            .collect();
        if passed.len() > self.count {
            passed.select_nth_unstable(self.count);
            passed.truncate(self.count);
        }
        if !passed.is_empty() {
            passed.sort_unstable();
            let histogram = &mut *self.histogram.lock();
            // A few rows lie far apart, and would all count as the last of them.
            let bucket_rows = self.count.div_ceil(BUCKETS).min(passed.len().div_ceil(32));
            for rows in passed.chunks(bucket_rows) {
                histogram.add(rows[rows.len() - 1].0, rows.len());
            }
            if let Some(new) = histogram.cutoff().filter(|&new| Some(new) != cutoff.as_deref()) {
                passed.truncate(passed.partition_point(|&(key, _)| key <= new));
                // Under the lock, so that reports come in order.
                let values = self.codec.decode_keys(&[Record { key: new, value: &[] }])?;
                (self.report)(&values).map_err(OperatorError::Arrow)?;
                *self.first_cutoff.lock() = values.into_iter().next();
            }
        }
        let rows = UInt32Array::from_iter_values(passed.into_iter().map(|(_, row)| row));
        Ok(take_record_batch(batch, &rows)?)
    }

    fn drop_by_first_key(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let Some(cutoff) = self.first_cutoff.lock().clone() else { return Ok(batch.clone()) };
        Ok(match self.codec.first_key_not_after(batch, &cutoff)? {
            // Copying most of the rows would cost more than encoding the others.
            Some(kept) if kept.true_count() <= kept.len() / 2 => filter_record_batch(batch, &kept)?,
            _ => batch.clone(),
        })
    }
}

/// So many rows have passed whose keys are at most `key`. No row is in two buckets.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Bucket {
    key: Box<[u8]>,
    rows: usize,
}

/// The fewest buckets, by lowest key, that hold `count` rows. Until there are so many, all of them.
struct Histogram {
    buckets: BinaryHeap<Bucket>,
    count: usize,
    rows: usize,
    bytes: usize,
    most_bytes: usize,
}

impl Bucket {
    fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.key.len()
    }
}

impl Histogram {
    fn new(count: usize, most_bytes: usize) -> Self {
        Self { buckets: BinaryHeap::new(), count, rows: 0, bytes: 0, most_bytes }
    }

    /// A key that `count` rows do not exceed.
    fn cutoff(&self) -> Option<&[u8]> {
        self.buckets.peek().filter(|_| self.rows >= self.count).map(|last| &*last.key)
    }

    fn add(&mut self, key: &[u8], rows: usize) {
        if self.cutoff().is_some_and(|cutoff| key >= cutoff) {
            return;
        }
        self.push(Bucket { key: key.into(), rows });
        while let Some(last) =
            self.buckets.peek().filter(|last| self.rows - last.rows >= self.count)
        {
            (self.rows, self.bytes) = (self.rows - last.rows, self.bytes - last.bytes());
            self.buckets.pop();
        }
        while self.bytes > self.most_bytes && self.buckets.len() > 2 {
            self.join_neighbours();
        }
    }

    fn push(&mut self, bucket: Bucket) {
        (self.rows, self.bytes) = (self.rows + bucket.rows, self.bytes + bucket.bytes());
        self.buckets.push(bucket);
    }

    /// About halves the buckets. Large ones are spared, since only a whole bucket can be dropped.
    fn join_neighbours(&mut self) {
        let old = std::mem::replace(self, Self::new(self.count, self.most_bytes));
        let (least_rows, mut rows) = (2 * old.rows.div_ceil(old.buckets.len()), 0);
        let mut buckets = old.buckets.into_sorted_vec().into_iter().peekable();
        while let Some(bucket) = buckets.next() {
            rows += bucket.rows;
            if rows >= least_rows || buckets.peek().is_none() {
                self.push(Bucket { rows: std::mem::take(&mut rows), ..bucket });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cutoff_is_safe_and_tight_in_a_small_histogram() {
        let mut rng = memweir_testing::seeded_rng();
        let (count, mut keys) = (2000, Vec::from_iter(0..100_000u32));
        rng.shuffle(&mut keys);
        let mut histogram = Histogram::new(count, 8 << 10);
        for key in keys {
            histogram.add(&key.to_be_bytes(), 1);
            assert!(histogram.bytes <= 8 << 10);
        }
        let cutoff = u32::from_be_bytes(histogram.cutoff().unwrap().try_into().unwrap());
        assert!((1999..4000).contains(&cutoff), "{cutoff}");
    }
}
