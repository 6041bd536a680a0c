//! Pre-aggregation that never spills: what does not fit, or does not reduce, passes through.

use std::sync::Arc;

use memweir::spill::OperatorContext;

use super::bound::BoundAggregation;
use super::repeats::RepeatFinder;
use super::sink::SKIP_FACTOR;
use super::table::GroupTable;
use crate::error::Outcome;
use crate::plan::Port;
use crate::rows::{Encoded, live_bytes, pick, send_pieces};

pub(super) async fn run(
    mut port: Port,
    context: OperatorContext,
    aggregation: Arc<BoundAggregation>,
) -> Outcome {
    let (mut table, mut row_states) = (GroupTable::new(&aggregation), aggregation.states.fresh());
    let (mut repeats, mut encoded) = (RepeatFinder::default(), Encoded::default());
    let mut rows_to_skip = 0usize;
    while let Some(batch) = port.recv().await {
        let (rows, data_bytes) = (batch.num_rows(), live_bytes(batch.columns()));
        let room = context
            .reserve(|| aggregation.row_states_bytes(rows, data_bytes) + 2 * data_bytes)
            .await?;
        let columns = repeats.collapse(pick(batch.columns(), &aggregation.key_columns))?;
        let keys = aggregation.keys.encode(&columns, &mut encoded)?;
        if rows_to_skip > 0 {
            rows_to_skip = rows_to_skip.saturating_sub(keys.len());
            keys.load(&mut row_states, &batch)?;
            let output = aggregation.output(&keys.keys, row_states.finish(0..keys.len())?)?;
            row_states.resize(0)?;
            drop(keys);
            drop((room, columns, batch));
            send_pieces(&mut port, output, &aggregation.resources).await;
            continue;
        }
        drop(room);

        // Nothing can revoke the table, so it stays within the operator's minimum.
        let kept_bytes = aggregation.states.kept_bytes(data_bytes);
        let key_bytes = keys.total_bytes();
        let estimate = |table: &GroupTable| table.bytes_to_add(keys.len(), key_bytes, kept_bytes);
        if table.allocated_bytes() + estimate(&table) > table_bytes(&aggregation)
            && !table.is_empty()
        {
            // With no keys, even a table that one huge row filled goes on to reduce.
            let reduces = table.is_reducing() || aggregation.key_columns.is_empty();
            rows_to_skip = if reduces { 0 } else { SKIP_FACTOR * table.len() };
            table.send(&mut port, &context, &aggregation).await?;
            table = GroupTable::new(&aggregation);
        }
        let _room = context.reserve(|| estimate(&table)).await?;
        table.add_batch(&aggregation, &keys, &batch)?;
    }
    table.send(&mut port, &context, &aggregation).await
}

pub(super) fn table_bytes(aggregation: &BoundAggregation) -> usize {
    2 * aggregation.least_table_bytes()
}
