//! Distinct counts, as two aggregations.
//!
//! The first groups by the keys and the distinct columns, and carries the other functions as
//! states. The second groups by the keys alone, and counts. With several distinct columns, each row
//! is first copied once for each, with the others set to NULL; only the first copy keeps the inputs
//! of the other functions.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, new_null_array};
use arrow::datatypes::{DataType, Field, Schema};

use super::accumulator::Count;
use super::{Aggregate, AggregateCall};
use crate::error::{Result, column_index};
use crate::plan::Flow;
use crate::rows::{make_batch, nullable, pick};

impl Flow {
    pub(super) fn aggregate_with_distinct(
        self,
        key_columns: Vec<usize>,
        aggregates: &[Aggregate],
    ) -> Result<Flow> {
        let input = Arc::clone(&self.schema);
        let mut distinct_columns = Vec::new();
        for aggregate in aggregates {
            if let Aggregate::CountDistinct(name) = aggregate {
                let column = column_index(&input, name)?;
                distinct_columns
                    .extend(Some(column).filter(|column| !distinct_columns.contains(column)));
            }
        }
        // The copies have the keys, the distinct columns, a column for each other function, and a
        // marker that `count(*)` counts in place of rows.
        let (keys, group_columns) = (key_columns.len(), key_columns.len() + distinct_columns.len());
        let (mut other_columns, mut partial, mut finishing) = (Vec::new(), Vec::new(), Vec::new());
        for aggregate in aggregates {
            let mut call = aggregate.bind(&input, true)?;
            if let Aggregate::CountDistinct(_) = aggregate {
                let position =
                    distinct_columns.iter().position(|&column| Some(column) == call.column);
                finishing.push(AggregateCall {
                    column: position.map(|position| keys + position),
                    ..call
                });
                continue;
            }
            other_columns.extend(call.column);
            if call.column.is_none() {
                call.function = Box::new(Count::values());
            }
            call.column = Some(group_columns + call.column.map_or(0, |_| other_columns.len()));
            let (first, second) = call.in_stages(group_columns + partial.len());
            partial.push(first);
            finishing.push(second);
        }

        let mut fields = pick(input.fields(), &key_columns);
        fields.extend(pick(input.fields(), &distinct_columns).iter().map(nullable));
        fields.push(Arc::new(Field::new("marker", DataType::Boolean, true)));
        fields.extend(pick(input.fields(), &other_columns).iter().map(nullable));
        let schema = Arc::new(Schema::new(fields));
        let copies = self.transform("distinct copies", Arc::clone(&schema), move |batch| {
            let rows = batch.num_rows();
            let mut full = pick(batch.columns(), &[&key_columns[..], &distinct_columns].concat());
            full.push(Arc::new(BooleanArray::from(vec![true; rows])));
            full.extend(pick(batch.columns(), &other_columns));
            let copy = |kept_distinct: usize| {
                let is_kept = |at| {
                    at < keys
                        || at == kept_distinct
                        || (at >= group_columns && kept_distinct == keys)
                };
                let column = |(at, column): (usize, &ArrayRef)| match is_kept(at) {
                    true => Arc::clone(column),
                    false => new_null_array(column.data_type(), rows),
                };
                make_batch(&schema, full.iter().enumerate().map(column).collect(), rows)
            };
            (keys..group_columns).map(copy).collect()
        });
        let pairs = copies.aggregate_calls("distinct", (0..group_columns).collect(), partial)?;
        pairs.aggregate_calls("aggregate", (0..keys).collect(), finishing)
    }
}
