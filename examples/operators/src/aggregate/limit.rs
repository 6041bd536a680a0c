//! `DISTINCT` under a `LIMIT`, which need not read all of its input.
//!
//! Ahead of the aggregation, each driver notes the keys that it sees, in a small table. The first to
//! have enough publishes them as the result, and stops the input. If the keys outgrow the tables, the
//! aggregation runs to its end as usual.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use memweir::containers::KeyIds;
use memweir::spill::{Latch, LatchGuard, OperatorContext, Record};
use memweir::{Lock, PodArray};

use super::keys::{GroupKeys, batch_keys_bytes, small_table_bytes};
use crate::error::{Outcome, Result, column_indices};
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{Encoded, live_bytes, make_batch, send_records};

struct FirstKeys {
    keys: GroupKeys,
    count: usize,
    resources: Resources,
    /// Stops the input. Whoever takes it publishes the result.
    stop: Lock<Option<LatchGuard>>,
    is_published: AtomicBool,
    /// The driver that gives it out takes it.
    result: Lock<Option<KeyIds>>,
}

impl Flow {
    /// Gives at least `count` distinct values of `keys`, or all that there are. If so many fit in a
    /// small table, it stops its input once it has seen them. Otherwise it is an
    /// [`aggregate`](Self::aggregate) with no functions.
    pub fn distinct_at_least(self, keys: &[&str], count: usize) -> Result<Flow> {
        if keys.is_empty() {
            return self.select_indices(Vec::new())?.distinct();
        }
        let (input, resources, stop) = (Arc::clone(&self.schema), self.resources(), Latch::new());
        let first = Arc::new(FirstKeys {
            keys: GroupKeys::new(&input, column_indices(&input, keys)?)?,
            count,
            resources,
            stop: Lock::new(Some(stop.guard())),
            is_published: AtomicBool::new(false),
            result: Lock::default(),
        });
        // A table that grows holds its old buckets and its new ones at once.
        let table_bytes = 3 * small_table_bytes(&resources) + batch_keys_bytes(&resources);
        let watch = Step::new("first keys", resources.scratch_bytes() + table_bytes, 0, {
            let first = Arc::clone(&first);
            move |context| {
                let first = Arc::clone(&first);
                Operator::new(&context.clone(), async move |port: Port| {
                    first.watch(port, &context).await
                })
            }
        });
        let all = self.then(input, watch).aggregate(keys, &[])?;
        all.stop_upstream_on(&stop);

        let (schema, output) = (Arc::clone(&all.schema), Arc::clone(&all.schema));
        let choose = Step::new("first keys output", resources.scratch_bytes(), 0, move |context| {
            let (first, schema) = (Arc::clone(&first), Arc::clone(&output));
            Operator::new(&context.clone(), async move |mut port: Port| {
                if !first.is_published.load(Ordering::Acquire) {
                    while let Some(batch) = port.recv().await {
                        port.send(batch).await;
                    }
                }
                let Some(result) = first.result.lock().take() else { return Ok(()) };
                let records =
                    (0..count).map(|id| Record { key: result.key(id as u32), value: &[] });
                send_records(&mut port, &context, &resources, records, |records| {
                    let keys: Vec<_> = records.iter().map(|record| record.key).collect();
                    make_batch(&schema, first.keys.decode(&keys)?, keys.len())
                })
                .await
            })
        });
        Ok(all.then(schema, choose))
    }
}

impl FirstKeys {
    async fn watch(&self, mut port: Port, context: &OperatorContext) -> Outcome {
        let mut seen = Some((KeyIds::new(), Encoded::default(), PodArray::new()));
        while let Some(batch) = port.recv().await {
            if let Some((mut table, mut keys, mut ids)) = seen.take() {
                let (rows, data_bytes) = (batch.num_rows(), live_bytes(batch.columns()));
                let bytes = 2 * data_bytes + table.bytes_to_add(rows, data_bytes);
                let _room = context.reserve(|| bytes).await?;
                self.keys.encode(&batch, &mut keys)?;
                table.try_intern_batch(
                    &self.resources.hashes(&keys),
                    |row| keys.get(row),
                    &mut ids,
                )?;
                if table.len() >= self.count {
                    self.publish(table);
                } else if table.allocated_bytes() <= small_table_bytes(&self.resources) {
                    seen = Some((table, keys, ids));
                }
            }
            port.send(batch).await;
        }
        Ok(())
    }

    /// Only the first table counts. A driver that runs on after the stop may have partial input.
    fn publish(&self, table: KeyIds) {
        let Some(stop) = self.stop.lock().take() else { return };
        *self.result.lock() = Some(table);
        self.is_published.store(true, Ordering::Release);
        drop(stop);
    }
}
