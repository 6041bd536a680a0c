//! Aggregation: by hash for the built-in [`Aggregate`]s, and by sorting for any [`AggregateFunction`].

pub(crate) mod accumulator;
mod batch_keys;
mod bound;
mod distinct;
mod function;
mod grouping_sets;
mod keys;
mod limit;
mod repeats;
mod sink;
mod sketch;
mod sorted;
mod source;
mod states;
mod streaming;
mod table;
mod unmerged;

use std::sync::Arc;

use accumulator::{Accumulator, Count, FromStates, SumAs, ToStates, extreme, sum};
use arrow::datatypes::Schema;
pub(crate) use bound::AggregateCall;
use bound::BoundAggregation;
pub use function::{AggregateFunction, FunctionCall, GroupsAccumulator, InputRows, Percentile};
use memweir::spill::{Latch, Merger, PartitionQueue, Sorter};

use crate::error::{OperatorError, Result, column_index, column_indices};
use crate::plan::{Flow, Operator, Port, Step};

/// An aggregate function and its column. All but [`CountRows`](Self::CountRows) skip NULLs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Aggregate {
    /// `count(*)`, named `count`.
    CountRows,
    /// Named `count_COLUMN`.
    Count(String),
    /// Named `count_distinct_COLUMN`.
    CountDistinct(String),
    /// Named `sum_COLUMN`. Integers and decimals give a 38-digit decimal, and its overflow is an
    /// error. Floats give a double.
    Sum(String),
    /// As [`Sum`](Self::Sum), but integers and decimals give a 76-digit decimal, which cannot overflow.
    WideSum(String),
    /// Named `min_COLUMN`.
    Min(String),
    /// Named `max_COLUMN`.
    Max(String),
    /// Named `avg_COLUMN`. It is a double.
    Avg(String),
}

impl Aggregate {
    /// The column that it reads.
    pub fn column(&self) -> Option<&str> {
        self.parts().1
    }

    /// The name of its result.
    pub fn name(&self) -> String {
        match self.parts() {
            (function, Some(column)) => format!("{function}_{column}"),
            (function, None) => function.to_owned(),
        }
    }

    fn parts(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::CountRows => ("count", None),
            Self::Count(column) => ("count", Some(column)),
            Self::CountDistinct(column) => ("count_distinct", Some(column)),
            Self::Sum(column) | Self::WideSum(column) => ("sum", Some(column)),
            Self::Min(column) => ("min", Some(column)),
            Self::Max(column) => ("max", Some(column)),
            Self::Avg(column) => ("avg", Some(column)),
        }
    }

    /// With `may_lack_rows`, a group can be empty even if the column has no NULLs.
    pub(crate) fn bind(&self, schema: &Schema, may_lack_rows: bool) -> Result<AggregateCall> {
        let column = self.column().map(|name| column_index(schema, name)).transpose()?;
        let function: Box<dyn Accumulator> = match column.map(|column| schema.field(column)) {
            None => Box::new(Count::rows()),
            Some(field) => {
                let may_be_empty = may_lack_rows || field.is_nullable();
                match self {
                    Self::Sum(_) => sum(field, SumAs::Narrow, may_be_empty)?,
                    Self::WideSum(_) => sum(field, SumAs::Wide, may_be_empty)?,
                    Self::Avg(_) => sum(field, SumAs::Average, may_be_empty)?,
                    Self::Min(_) => extreme(field, false, may_be_empty)?,
                    Self::Max(_) => extreme(field, true, may_be_empty)?,
                    // By the time that it is counted, a distinct column has each value once.
                    Self::CountRows | Self::Count(_) | Self::CountDistinct(_) => {
                        Box::new(Count::values())
                    }
                }
            }
        };
        let metadata = match (self, column) {
            (Self::Min(_) | Self::Max(_), Some(column)) => schema.field(column).metadata().clone(),
            _ => Default::default(),
        };
        Ok(AggregateCall { name: self.name(), function, column, metadata })
    }
}

impl Flow {
    /// Groups by `keys`, and gives the keys and then `aggregates`. With no keys it gives one row.
    /// A name that is taken gets `_1`, `_2` and so on.
    ///
    /// Each driver aggregates in a table, and partitions the partial states by hash. When revoked
    /// it writes partitions. Each partition is then aggregated on its own, and split again if its
    /// groups do not fit. When splitting stops helping, it is sorted by key and merged as a stream.
    /// A distinct count groups by its column as well, and counts in a second aggregation, so one
    /// group's distinct values need not fit either.
    ///
    /// The minimum for each driver is an open block for each partition, a table for one batch, and
    /// a few batches. The largest row is as the [crate's docs](crate#memory) say.
    pub fn aggregate(self, keys: &[&str], aggregates: &[Aggregate]) -> Result<Flow> {
        let key_columns = column_indices(&self.schema, keys)?;
        if has_distinct(aggregates) {
            return self.aggregate_with_distinct(key_columns, aggregates);
        }
        let calls =
            aggregates.iter().map(|aggregate| aggregate.bind(&self.schema, keys.is_empty()));
        let calls = calls.collect::<Result<_>>()?;
        self.aggregate_calls("aggregate", key_columns, calls)
    }

    /// The same result as [`aggregate`](Self::aggregate), in two stages, for a host that moves rows
    /// between them: `exchange` is given the flow of keys and partial states.
    ///
    /// The first stage is a streaming pre-aggregation. It never spills and holds only its minimum,
    /// a table for a few batches. When that is full it gives the groups out, and while rows do not
    /// reduce it passes them through. A distinct count has no partial state, and is refused.
    pub fn aggregate_in_stages(
        self,
        keys: &[&str],
        aggregates: &[Aggregate],
        exchange: impl FnOnce(Flow) -> Result<Flow>,
    ) -> Result<Flow> {
        if has_distinct(aggregates) {
            return Err(OperatorError::InvalidPlan("a distinct count cannot be pre-aggregated"));
        }
        let (partial, finishing) = bind_in_stages(&self.schema, keys.len(), aggregates)?;
        let resources = self.resources();
        let aggregation = Arc::new(BoundAggregation::new(
            &self.schema,
            column_indices(&self.schema, keys)?,
            partial,
            resources,
        )?);
        let schema = Arc::clone(&aggregation.schema);
        let step = Step::new(
            "pre-aggregate",
            2 * resources.scratch_bytes()
                + streaming::table_bytes(&aggregation)
                + 2 * aggregation.most_row_states_bytes(),
            0,
            move |context| {
                let aggregation = Arc::clone(&aggregation);
                Operator::new(&context.clone(), |port: Port| {
                    streaming::run(port, context, aggregation)
                })
            },
        );
        let exchanged = exchange(self.then(Arc::clone(&schema), step))?;
        if exchanged.schema != schema {
            return Err(OperatorError::InvalidPlan(
                "an exchange between the stages of an aggregation changed the schema",
            ));
        }
        exchanged.aggregate_calls("aggregate", (0..keys.len()).collect(), finishing)
    }

    pub(crate) fn aggregate_calls(
        self,
        label: &str,
        key_columns: Vec<usize>,
        calls: Vec<AggregateCall>,
    ) -> Result<Flow> {
        let resources = self.resources();
        let drivers = if key_columns.is_empty() { 1 } else { resources.drivers() };
        let aggregation =
            Arc::new(BoundAggregation::new(&self.schema, key_columns, calls, resources)?);
        let (schema, layout, queue) = (
            Arc::clone(&aggregation.schema),
            aggregation.layout,
            Arc::new(PartitionQueue::new(drivers)),
        );
        let minimum_bytes = resources.scratch_bytes() + aggregation.least_table_bytes();
        // Emptying a table takes a batch of states besides the partitions' blocks.
        let workspace_bytes = layout.workspace_bytes() + 3 * resources.batch_bytes();

        // Rows that skip the table reserve their states while those of the last batch are kept.
        let sink_bytes = minimum_bytes + 2 * aggregation.most_row_states_bytes();
        let sink = Step::new(label, sink_bytes, workspace_bytes, {
            let (aggregation, queue) = (Arc::clone(&aggregation), Arc::clone(&queue));
            let (last_tables, latches) = (Arc::default(), [(); 3].map(|()| Latch::new()));
            move |context| {
                let (aggregation, queue) = (Arc::clone(&aggregation), Arc::clone(&queue));
                let guards = latches.each_ref().map(Latch::guard);
                sink::operator(context, aggregation, queue, Arc::clone(&last_tables), guards)
            }
        });
        let runs = source::run_layout(&aggregation);
        let minimum_bytes =
            minimum_bytes.max(resources.scratch_bytes() + Sorter::minimum_bytes(runs));
        let workspace_bytes =
            workspace_bytes.max(2 * Merger::workspace_bytes(runs)) + layout.reader_bytes();
        let source =
            Step::new(format!("{label} merge"), minimum_bytes, workspace_bytes, move |context| {
                source::operator(context, Arc::clone(&aggregation), Arc::clone(&queue))
            });
        Ok(self.through(sink, schema, drivers, source))
    }
}

fn has_distinct(aggregates: &[Aggregate]) -> bool {
    aggregates.iter().any(|aggregate| matches!(aggregate, Aggregate::CountDistinct(_)))
}

/// The calls that give partial states after `keys` key columns, and those that finish them.
fn bind_in_stages(
    input: &Schema,
    keys: usize,
    aggregates: &[Aggregate],
) -> Result<(Vec<AggregateCall>, Vec<AggregateCall>)> {
    let stages = |(position, aggregate): (usize, &Aggregate)| {
        Ok(aggregate.bind(input, keys == 0)?.in_stages(keys + position))
    };
    aggregates.iter().enumerate().map(stages).collect()
}

impl AggregateCall {
    /// Splits the call into a partial one that outputs states, and a final one that reads them from
    /// `state_column` of the partial result.
    fn in_stages(self, state_column: usize) -> (Self, Self) {
        let finishing = Box::new(FromStates(self.function.fresh()));
        let first = Self {
            name: self.name.clone(),
            function: Box::new(ToStates(self.function)),
            column: self.column,
            metadata: Default::default(),
        };
        (first, Self { function: finishing, column: Some(state_column), ..self })
    }
}
