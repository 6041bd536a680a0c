//! The build side's sink: it partitions its rows, and leaves the indexing to the probers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memweir::spill::{LatchGuard, OperatorContext, Partitioner, Phase, Record};

use super::bound::BoundJoin;
use super::side::NULL_KEY;
use super::state::JoinState;
use crate::error::Outcome;
use crate::plan::{Operator, Port};
use crate::rows::{Encoded, live_bytes};

pub(super) fn operator(
    context: OperatorContext,
    join: Arc<BoundJoin>,
    state: Arc<JoinState>,
    built: LatchGuard,
) -> Operator {
    let partitioner = Arc::new(Partitioner::new(&context, join.layout));
    let spillable = Arc::clone(&partitioner);
    let operator = Operator::new(&context.clone(), async move |port: Port| {
        partition_input(port, &context, &join, &state, &partitioner).await?;
        partitioner.flush()?;
        context.drain(0).await?;
        // Until all are done, only this operator can be asked to spill its partitions.
        context.wait_for(&built.arrive()).await;
        state.end_build(join.join_type);
        state.queue.merge(partitioner.finish()?);
        Ok(())
    });
    operator.with_spillable(spillable)
}

async fn partition_input(
    mut port: Port,
    context: &OperatorContext,
    join: &BoundJoin,
    state: &JoinState,
    partitioner: &Partitioner,
) -> Outcome {
    let (mut keys, mut values) = (Encoded::default(), Encoded::default());
    while let Some(batch) = port.recv().await {
        let room = context.reserve(|| 2 * live_bytes(batch.columns())).await?;
        let valid = context.timed(Phase::Serialise, || {
            join.build.encode_values(&batch, &mut values)?;
            join.build.encode_keys(&batch, &mut keys)
        })?;
        drop((room, batch));
        state.build_has_rows.fetch_or(keys.len() > 0, Relaxed);
        state.build_has_null.fetch_or(valid.is_some(), Relaxed);
        let null_keys = valid.as_ref().map_or(0, |valid| valid.null_count());
        state.build_has_keys.fetch_or(keys.len() > null_keys, Relaxed);

        let (hashes, record) = (join.resources.hashes(&keys), |row, values| Record {
            key: keys.get(row),
            value: Encoded::get(values, row),
        });
        match valid {
            Some(valid) if !join.join_type.keeps_unmatched_build() => {
                let rows: Vec<usize> = valid.valid_indices().collect();
                let hashes: Vec<u64> = rows.iter().map(|&row| hashes[row]).collect();
                partitioner.push(&hashes, |at| record(rows[at], &values)).await?;
            }
            valid => {
                for row in
                    valid.map(|valid| !valid.inner()).iter().flat_map(|nulls| nulls.set_indices())
                {
                    values.get_mut(row)[0] = NULL_KEY;
                }
                partitioner.push(&hashes, |row| record(row, &values)).await?;
            }
        }
    }
    Ok(())
}
