//! The first rows of an order, without sorting the rest.

use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use memweir::spill::{OperatorContext, Record};

use crate::error::{Outcome, Result};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{Encoded, SortCodec, SortKey, live_bytes, send_records};
use memweir::Lock;

/// A key and a value, ordered by the key.
type Row = (Box<[u8]>, Box<[u8]>);

/// The best rows so far of all drivers, with the worst of them on top.
struct TopRows {
    codec: SortCodec,
    count: usize,
    rows: Lock<BinaryHeap<Row>>,
}

impl Flow {
    /// Gives the first `count` rows in `order`.
    ///
    /// It keeps only that many, in one heap for all drivers, and never spills. Its minimum is one
    /// batch for each driver; the `count` rows must fit besides. For more, use [`sort`](Self::sort).
    pub fn top_n(self, order: &[SortKey], count: usize) -> Result<Flow> {
        let (schema, resources) = (Arc::clone(&self.schema), self.resources());
        let top = Arc::new(TopRows {
            codec: SortCodec::new(&schema, order)?,
            count,
            rows: Lock::default(),
        });
        let sink = Step::new("top_n", resources.scratch_bytes(), 0, {
            let top = Arc::clone(&top);
            move |context| {
                let top = Arc::clone(&top);
                Operator::new(&context.clone(), async move |mut port: Port| {
                    while let Some(batch) = port.recv().await {
                        let _room = context.reserve(|| top.bytes_to_offer(&batch)).await?;
                        top.offer(&batch)?;
                    }
                    Ok(())
                })
            }
        });
        let source = Step::new("top_n output", resources.scratch_bytes(), 0, move |context| {
            let top = Arc::clone(&top);
            Operator::new(&context.clone(), async move |port: Port| {
                top.emit(port, &context, &resources).await
            })
        });
        Ok(self.through(sink, schema, 1, source))
    }
}

impl TopRows {
    fn bytes_to_offer(&self, batch: &RecordBatch) -> usize {
        let rows = self.rows.lock();
        let wanted = self.count.min(rows.len() + batch.num_rows());
        let growth_bytes = if wanted > rows.capacity() { 2 * wanted * size_of::<Row>() } else { 0 };
        2 * live_bytes(batch.columns()) + growth_bytes
    }

    fn offer(&self, batch: &RecordBatch) -> Result<()> {
        let keys = self.codec.encode_keys(batch)?;
        // The worst key is copied, so that drivers compare without the lock. A stale copy only lets
        // extra candidates through.
        let threshold = {
            let rows = self.rows.lock();
            (rows.len() >= self.count)
                .then(|| rows.peek().map(|(key, _)| key.clone()).unwrap_or_default())
        };
        let passes = |&row: &u32| {
            threshold.as_ref().is_none_or(|threshold| keys.row(row as usize).data() < &**threshold)
        };
        let candidates = UInt32Array::from_iter_values((0..batch.num_rows() as u32).filter(passes));
        if candidates.is_empty() {
            return Ok(());
        }
        let mut values = Encoded::default();
        self.codec.encode_values(&take_record_batch(batch, &candidates)?, &mut values)?;

        let mut rows = self.rows.lock();
        for (&row, value) in candidates.values().iter().zip(values.iter()) {
            let key = keys.row(row as usize).data();
            if rows.len() < self.count {
                rows.push((key.into(), value.into()));
            } else if let Some(mut worst) = rows.peek_mut().filter(|worst| key < &*worst.0) {
                *worst = (key.into(), value.into());
            }
        }
        Ok(())
    }

    async fn emit(
        &self,
        mut port: Port,
        context: &OperatorContext,
        resources: &Resources,
    ) -> Outcome {
        let rows = std::mem::take(&mut *self.rows.lock()).into_sorted_vec();
        let records: Vec<_> = rows.iter().map(|(key, value)| Record { key, value }).collect();
        send_records(&mut port, context, resources, records.into_iter(), |records| {
            self.codec.decode(records)
        })
        .await
    }
}
