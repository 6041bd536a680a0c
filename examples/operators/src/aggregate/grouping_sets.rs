//! What `GROUPING SETS`, `ROLLUP` and `CUBE` need before and after an aggregation.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{ArrayRef, UInt32Array, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use arrow::error::ArrowError;

use super::{Aggregate, bind_in_stages, has_distinct};
use crate::error::{OperatorError, Result, column_indices};
use crate::names::with_unique_names;
use crate::plan::{Flow, Operator, Port, Step};
use crate::rows::{cast_exactly, make_batch, nullable, send_pieces};

impl Flow {
    /// Groups by each of `sets`. It gives the columns that
    /// [`expand_grouping_sets`](Self::expand_grouping_sets) appends, and then `aggregates`.
    ///
    /// If one set has all of `keys`, rows are aggregated once, and each set merges the states of those
    /// groups. Otherwise, or with a distinct count, every row is aggregated once for each set.
    pub fn aggregate_grouping_sets(
        self,
        keys: &[&str],
        sets: Vec<Vec<bool>>,
        aggregates: &[Aggregate],
    ) -> Result<Flow> {
        // The groups of all keys together can be far more than those of all sets.
        let has_finest = sets.iter().any(|set| !set.contains(&false));
        if keys.is_empty() || !has_finest || has_distinct(aggregates) {
            let width = self.schema.fields().len();
            let copies = self.expand_grouping_sets(keys, sets)?;
            let schema = Arc::clone(&copies.schema);
            return copies.aggregate(&names(&schema.fields()[width..]), aggregates);
        }
        let (partial, finishing) = bind_in_stages(&self.schema, keys.len(), aggregates)?;
        let key_columns = column_indices(&self.schema, keys)?;
        let finest = self.aggregate_calls("finest groups", key_columns, partial)?;
        let schema = Arc::clone(&finest.schema);
        let copies = finest.expand_grouping_sets(&names(&schema.fields()[..keys.len()]), sets)?;
        let appended = (schema.fields().len()..copies.schema.fields().len()).collect();
        copies.aggregate_calls("aggregate", appended, finishing)
    }

    /// Repeats each row for each of `sets`, which says for each of `keys` whether the set has it.
    ///
    /// It appends a copy of each key, which is NULL where the set lacks it, and then the set's index,
    /// named `grouping_set`. Aggregate by those columns. A name that is taken gets `_1`, `_2` and so on.
    pub fn expand_grouping_sets(self, keys: &[&str], sets: Vec<Vec<bool>>) -> Result<Flow> {
        if sets.iter().any(|set| set.len() != keys.len()) {
            return Err(OperatorError::InvalidPlan("a grouping set must have a flag for each key"));
        }
        let (keys, resources) = (column_indices(&self.schema, keys)?, self.resources());
        let mut fields = self.schema.fields().to_vec();
        fields.extend(keys.iter().map(|&key| nullable(&self.schema.fields()[key])));
        fields.push(Arc::new(Field::new("grouping_set", DataType::UInt32, false)));
        let schema = Arc::new(Schema::new(with_unique_names(fields)));
        let shared = Arc::new((keys, sets, Arc::clone(&schema)));
        let step = Step::new("grouping sets", 2 * resources.batch_bytes(), 0, move |context| {
            let shared = Arc::clone(&shared);
            Operator::new(&context, async move |mut port: Port| {
                let (keys, sets, schema) = &*shared;
                while let Some(batch) = port.recv().await {
                    let rows = batch.num_rows();
                    for (index, set) in sets.iter().enumerate() {
                        let mut columns = batch.columns().to_vec();
                        for (&key, &is_in_set) in keys.iter().zip(set) {
                            columns.push(match batch.column(key) {
                                key if is_in_set => Arc::clone(key),
                                key => new_null_array(key.data_type(), rows),
                            });
                        }
                        columns.push(Arc::new(UInt32Array::from_value(index as u32, rows)));
                        send_pieces(&mut port, make_batch(schema, columns, rows)?, &resources)
                            .await;
                    }
                }
                Ok(())
            })
        });
        Ok(self.then(schema, step))
    }

    /// Gives the columns that `rows` makes if the flow has no rows, as an empty grouping set needs.
    /// All its columns become nullable.
    pub fn or_if_empty(
        self,
        rows: impl Fn() -> Result<Vec<ArrayRef>, ArrowError> + Send + Sync + 'static,
    ) -> Flow {
        let fields: Vec<_> = self.schema.fields().iter().map(nullable).collect();
        let schema = Arc::new(Schema::new(fields));
        // It counts the drivers that have not ended empty.
        let shared = Arc::new((rows, Arc::clone(&schema), AtomicUsize::new(self.drivers())));
        let step = Step::new("default rows", 0, 0, move |context| {
            let shared = Arc::clone(&shared);
            Operator::new(&context, async move |mut port: Port| {
                let ((rows, schema, drivers), mut is_empty) = (&*shared, true);
                while let Some(batch) = port.recv().await {
                    is_empty &= batch.num_rows() == 0;
                    port.send(make_batch(schema, batch.columns().to_vec(), batch.num_rows())?)
                        .await;
                }
                if is_empty && drivers.fetch_sub(1, Ordering::Relaxed) == 1 {
                    let columns = rows().and_then(|columns| {
                        let typed = columns.iter().zip(schema.fields());
                        typed
                            .map(|(column, field)| cast_exactly(column, field.data_type()))
                            .collect()
                    });
                    let columns: Vec<ArrayRef> = columns.map_err(OperatorError::Arrow)?;
                    let count = columns.first().map_or(0, |column| column.len());
                    port.send(make_batch(schema, columns, count)?).await;
                }
                Ok(())
            })
        });
        self.then(schema, step)
    }
}

fn names(fields: &[FieldRef]) -> Vec<&str> {
    fields.iter().map(|field| field.name().as_str()).collect()
}
