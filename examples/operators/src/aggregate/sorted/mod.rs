//! Sort-based aggregation, for functions whose states have sizes that nobody can predict.
//!
//! The first phase partitions records by the hash of their group. The second sorts each partition, so
//! that a group's records are neighbours, and feeds them to the functions a few groups at a time. No
//! state is ever spilled, and only one group has to fit.

mod bound;
mod feed;
mod groups;
mod pre_aggregation;
mod record;
mod search;
mod selection;
mod sink;
mod source;

use std::sync::Arc;

use bound::SortedAggregation;
use memweir::spill::{Latch, PartitionQueue};

use super::FunctionCall;
use crate::error::{Result, column_indices};
use crate::plan::{Flow, Step};

impl Flow {
    /// Groups by `keys`, and gives the keys and then the results of `calls`. With no keys it gives one
    /// row. A name that is taken gets `_1`, `_2` and so on. Of equal float keys it gives +0 and one NaN.
    ///
    /// Each driver partitions its rows by hash, once for each distinct
    /// [`InputRows`](super::InputRows) among the calls. Functions that have partial states first
    /// aggregate them in a small table, for as long as that halves the bytes. Each partition is then
    /// sorted, and its groups are aggregated in slices that are sized by measured bytes.
    ///
    /// The minimum for each driver is an open block for each partition, that table, and some batches.
    /// One group's states must fit three times over, or the query fails before it passes its limit.
    /// Those of a [`Percentile`](super::Percentile) need not, and nor need a group's distinct values.
    pub fn aggregate_with(self, keys: &[&str], calls: &[FunctionCall]) -> Result<Flow> {
        if calls.is_empty() {
            return self.aggregate(keys, &[]);
        }
        let (key_columns, resources) = (column_indices(&self.schema, keys)?, self.resources());
        let aggregation =
            Arc::new(SortedAggregation::new(&self.schema, key_columns, calls, resources)?);
        let drivers = if keys.is_empty() { 1 } else { resources.drivers() };
        let (schema, queue) =
            (Arc::clone(&aggregation.schema), Arc::new(PartitionQueue::new(drivers)));

        let workspace_bytes = aggregation.layout.workspace_bytes();
        let sink = Step::new("aggregate", sink::minimum_bytes(&aggregation), workspace_bytes, {
            let (aggregation, queue, done) =
                (Arc::clone(&aggregation), Arc::clone(&queue), Latch::new());
            move |context| {
                sink::operator(context, Arc::clone(&aggregation), Arc::clone(&queue), done.guard())
            }
        });
        let source = Step::new(
            format!("groups of {}", aggregation.growing_functions()),
            source::minimum_bytes(&aggregation),
            source::workspace_bytes(&aggregation),
            move |context| source::operator(context, Arc::clone(&aggregation), Arc::clone(&queue)),
        );
        Ok(self.through(sink, schema, drivers, source))
    }
}
