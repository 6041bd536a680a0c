//! A host's own window function, evaluated by DataFusion's expression for it.
//!
//! One that supports bounded execution holds only the rows that it may still read. Any other gets
//! its whole partition at once.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, NullArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::logical_expr::window_state::PartitionBatchState;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::window::{
    PartitionBatches, PartitionWindowAggStates, StandardWindowExpr, WindowEvalContext,
};
use datafusion::physical_plan::WindowExpr;
use memweir::Error;
use memweir_operators::cast_exactly;
use memweir_operators::window::PartitionEvaluator;

use crate::error::to_memweir;

/// A function with the columns that it reads.
#[derive(Clone)]
pub(super) struct HostFunction {
    function: Arc<dyn WindowExpr>,
    pub(super) columns: Vec<usize>,
    /// The input's, in which the other columns are empty. Expressions find theirs by position.
    schema: SchemaRef,
    is_bounded: bool,
}

impl HostFunction {
    pub(super) fn new(function: &Arc<dyn WindowExpr>, input: &Schema) -> Self {
        let read = function.all_expressions();
        let read = read.args.iter().chain(&read.order_by_exprs).flat_map(collect_columns);
        let read: Vec<_> = read.map(|column| column.index()).collect();
        // An expression of the host's own type may read more than it lists.
        let is_read =
            |at: &usize| read.contains(at) || !function.as_any().is::<StandardWindowExpr>();
        let fields = input.fields().iter().enumerate().map(|(at, field)| match is_read(&at) {
            true => Arc::clone(field),
            false => Arc::new(Field::new(field.name(), DataType::Null, true)),
        });
        Self {
            function: Arc::clone(function),
            columns: (0..input.fields().len()).filter(is_read).collect(),
            schema: Arc::new(Schema::new(fields.collect::<Vec<_>>())),
            is_bounded: function.uses_bounded_memory(),
        }
    }

    /// What DataFusion allocates for each row: at worst its frame, its result as a scalar, and that
    /// in an array. A function that makes its array by itself takes only the last.
    pub(super) fn row_bytes(&self) -> usize {
        let standard = self.function.as_any().downcast_ref::<StandardWindowExpr>();
        let evaluator = standard.and_then(|it| it.get_standard_func_expr().create_evaluator().ok());
        let makes_array =
            evaluator.is_some_and(|it| !it.uses_window_frame() && !it.supports_bounded_execution());
        if makes_array { 32 } else { 96 }
    }

    pub(super) fn evaluator(&self) -> Box<dyn PartitionEvaluator> {
        let host = self.clone();
        match self.is_bounded {
            true => {
                Box::new(Bounded { host, rows: Default::default(), states: Default::default() })
            }
            false => Box::new(Whole { host, batches: Vec::new(), rows: 0 }),
        }
    }

    fn batch(&self, arguments: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        let mut columns =
            vec![Arc::new(NullArray::new(rows)) as ArrayRef; self.schema.fields().len()];
        for (&at, column) in self.columns.iter().zip(arguments) {
            columns[at] = cast_exactly(&column, self.schema.field(at).data_type())?;
        }
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options)?)
    }
}

struct Whole {
    host: HostFunction,
    batches: Vec<RecordBatch>,
    rows: usize,
}

impl PartitionEvaluator for Whole {
    fn push(&mut self, arguments: Vec<ArrayRef>, rows: usize) -> Result<Option<ArrayRef>, Error> {
        self.batches.push(self.host.batch(arguments, rows).map_err(to_memweir)?);
        self.rows += rows;
        Ok(None)
    }

    fn finish(&mut self) -> Result<Option<ArrayRef>, Error> {
        self.rows = 0;
        let partition = concat_batches(&self.host.schema, &std::mem::take(&mut self.batches));
        let results = partition.map_err(Into::into).and_then(|it| self.host.function.evaluate(&it));
        results.map(Some).map_err(to_memweir)
    }

    fn held_rows(&self) -> usize {
        self.rows
    }
}

/// Both maps have one entry, for the open partition.
struct Bounded {
    host: HostFunction,
    rows: PartitionBatches,
    states: PartitionWindowAggStates,
}

impl Bounded {
    fn open(&mut self) -> &mut PartitionBatchState {
        let empty = || PartitionBatchState::new(Arc::clone(&self.host.schema));
        self.rows.entry(Vec::new()).or_insert_with(empty)
    }

    fn evaluate(&mut self) -> Result<Option<ArrayRef>> {
        let context = WindowEvalContext::default();
        self.host.function.evaluate_stateful(&self.rows, &mut self.states, &context)?;
        Ok(self.states.values_mut().next().map(|window| {
            let none = window.state.out_col.slice(0, 0);
            std::mem::replace(&mut window.state.out_col, none)
        }))
    }

    /// Drops the rows that are behind both the frame and the next result.
    fn prune(&mut self) -> Result<()> {
        for (window, rows) in self.states.values_mut().zip(self.rows.values_mut()) {
            let (state, batch) = (&mut window.state, &rows.record_batch);
            let passed = state.window_frame_range.start.min(state.last_calculated_index);
            if passed == 0 {
                continue;
            }
            state.prune_state(passed);
            let kept = batch.slice(passed, batch.num_rows() - passed);
            let columns = kept.columns().iter().map(without_dead_views).collect();
            let options = RecordBatchOptions::new().with_row_count(Some(kept.num_rows()));
            rows.record_batch =
                RecordBatch::try_new_with_options(kept.schema(), columns, &options)?;
        }
        Ok(())
    }
}

/// Concatenated views keep the buffers of all their parts, and so would keep the whole partition.
fn without_dead_views(column: &ArrayRef) -> ArrayRef {
    match column.data_type() {
        DataType::Utf8View => Arc::new(column.as_string_view().gc()),
        DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
        _ => Arc::clone(column),
    }
}

impl PartitionEvaluator for Bounded {
    fn push(&mut self, arguments: Vec<ArrayRef>, rows: usize) -> Result<Option<ArrayRef>, Error> {
        let push = || {
            let batch = self.host.batch(arguments, rows)?;
            self.open().extend(&batch)?;
            let results = self.evaluate()?;
            self.prune().map(|()| results)
        };
        push().map_err(to_memweir)
    }

    fn finish(&mut self) -> Result<Option<ArrayRef>, Error> {
        self.open().is_end = true;
        let results = self.evaluate();
        self.rows.clear();
        self.states.clear();
        results.map_err(to_memweir)
    }

    fn held_rows(&self) -> usize {
        self.rows.values().map(|rows| rows.record_batch.num_rows()).sum()
    }
}
