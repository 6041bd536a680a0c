//! A sort-based aggregation bound to its input schema. Its instances share it, and never change it.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use memweir::spill::SpillLayout;

use super::feed::{BoundCall, Feed};
use crate::aggregate::function::FunctionCall;
use crate::aggregate::keys::GroupKeys;
use crate::error::Result;
use crate::names::with_unique_names;
use crate::resources::Resources;
use crate::rows::{make_batch, pick};

pub(super) struct SortedAggregation {
    pub(super) keys: GroupKeys,
    pub(super) feeds: Vec<Feed>,
    pub(super) schema: SchemaRef,
    pub(super) resources: Resources,
    pub(super) layout: SpillLayout,
}

impl SortedAggregation {
    pub(super) fn new(
        input: &SchemaRef,
        key_columns: Vec<usize>,
        calls: &[FunctionCall],
        resources: Resources,
    ) -> Result<Self> {
        let feeds = Feed::for_calls(input, calls)?;
        let results = feeds.iter().flat_map(|feed| &feed.calls);
        let results = in_output_order(results.map(|call| (call, Arc::clone(&call.field))));
        let fields = [pick(input.fields(), &key_columns), results].concat();
        Ok(Self {
            layout: resources.layout(24, if key_columns.is_empty() { 1 } else { 128 }),
            keys: GroupKeys::new(input, key_columns)?,
            feeds,
            schema: Arc::new(Schema::new(with_unique_names(fields))),
            resources,
        })
    }

    /// The calls, feed by feed.
    pub(super) fn calls(&self) -> impl Iterator<Item = &BoundCall> {
        self.feeds.iter().flat_map(|feed| &feed.calls)
    }

    /// The functions to blame for a group that does not fit: those without partial states, or else
    /// all. A result is usually named by its call, whose arguments are left out.
    pub(super) fn growing_functions(&self) -> String {
        let grows = |call: &BoundCall| call.state_fields.is_none() && call.percentile_of.is_none();
        let is_known = self.calls().any(grows);
        let calls = self.calls().filter(|call| !is_known || grows(call));
        let names = calls.filter_map(|call| call.field.name().split('(').next());
        Vec::from_iter(BTreeSet::from_iter(names)).join(", ")
    }

    /// `results` are in the order of [`calls`](Self::calls).
    pub(super) fn output(&self, keys: &[&[u8]], results: Vec<ArrayRef>) -> Result<RecordBatch> {
        let mut columns = self.keys.decode(keys)?;
        columns.extend(in_output_order(self.calls().zip(results)));
        make_batch(&self.schema, columns, keys.len())
    }
}

fn in_output_order<'a, T>(items: impl Iterator<Item = (&'a BoundCall, T)>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_by_key(|(call, _)| call.position);
    items.into_iter().map(|(_, item)| item).collect()
}
