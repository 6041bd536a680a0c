//! `UnnestExec`, on input that is cut by the bytes that it will become.
//!
//! DataFusion repeats a row's other columns for each element, and unnests at least a whole row at
//! once. The result's size follows from the lengths of the lists, so nothing is measured here.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, LargeListArray, RecordBatch};
use datafusion::arrow::buffer::OffsetBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::length::length;
use datafusion::arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, async_try_stream};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::unnest::{ListUnnest, UnnestExec};
use futures::TryStreamExt;
use memweir_operators::batches::{fit_rows, range_bytes};

use super::node::Substitute;
use super::output::Scope;
use crate::Node;
use crate::nodes::PassThrough;

/// DataFusion's two indices for each row of the result.
const INDEX_BYTES: usize = 16;

/// A copy of the node, over a [`Feed`].
pub(super) struct Unnest(Node);

impl Unnest {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let unnest = node.downcast_ref::<UnnestExec>()?;
        let (lists, input) = (unnest.list_column_indices(), unnest.input());
        if lists.is_empty() {
            return None;
        }
        let feed = Feed(lists.into()).over(Arc::clone(input), Arc::clone(input.properties()));
        replace_children_if_necessary(Arc::clone(node), vec![feed]).ok().map(Self)
    }
}

impl Substitute for Unnest {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.0.execute(partition, context)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.0.metrics()
    }
}

#[derive(Clone, Debug)]
struct Feed(Arc<[ListUnnest]>);

impl PassThrough for Feed {
    const NAME: &str = "MemweirUnnestFeedExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (this, scope) = (self.clone(), Scope::of(&context));
        let mut batches = input.execute(partition, context)?;
        let pieces = async_try_stream(move |mut emitter| async move {
            while let Some(batch) = batches.try_next().await? {
                let (counts, mut start, mut guess) = (this.counts(&batch)?, 0, batch.num_rows());
                while start < batch.num_rows() {
                    let most_rows = guess.min(batch.num_rows() - start);
                    let (rows, bytes) = fit_rows(most_rows, scope.batch_bytes, |rows| {
                        this.result_bytes(&batch, &counts, start..start + rows)
                    });
                    let piece = batch.slice(start, rows);
                    (start, guess) = (start + rows, 2 * rows);
                    if bytes <= scope.batch_bytes || !this.can_divide_rows() {
                        let _room = scope.reserve(bytes).await?;
                        emitter.emit(piece).await;
                        continue;
                    }
                    let mut parts = RowParts::new(&this, piece)?;
                    while let Some((part, bytes)) = parts.next(scope.batch_bytes)? {
                        let _room = scope.reserve(bytes).await?;
                        emitter.emit(part).await;
                    }
                }
            }
            Ok(())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), pieces)))
    }
}

impl Feed {
    fn is_list(&self, column: usize) -> bool {
        self.0.iter().any(|list| list.index_in_input_schema == column)
    }

    /// Lists of several depths multiply each other, so their elements cannot be taken apart.
    fn can_divide_rows(&self) -> bool {
        self.0.iter().all(|list| list.depth == self.0[0].depth)
    }

    /// About how many rows each row becomes.
    fn counts(&self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let mut counts = vec![1; batch.num_rows()];
        let mut depths: Vec<_> = self.0.iter().map(|list| list.depth).collect();
        depths.sort_unstable();
        depths.dedup();
        for depth in depths {
            let mut longest = vec![1; batch.num_rows()];
            for list in self.0.iter().filter(|list| list.depth == depth) {
                let lengths = element_counts(batch.column(list.index_in_input_schema), depth)?;
                longest.iter_mut().zip(lengths).for_each(|(most, own)| *most = own.max(*most));
            }
            counts.iter_mut().zip(longest).for_each(|(all, own)| *all = own.saturating_mul(*all));
        }
        Ok(counts)
    }

    fn result_bytes(&self, batch: &RecordBatch, counts: &[usize], rows: Range<usize>) -> usize {
        let longest = counts[rows.clone()].iter().copied().max().unwrap_or(0);
        let columns = batch.columns().iter().enumerate().map(|(at, column)| {
            range_bytes(column, rows.clone()).saturating_mul(if self.is_list(at) {
                1
            } else {
                longest
            })
        });
        columns.fold(longest.saturating_mul(INDEX_BYTES * rows.len()), usize::saturating_add)
    }
}

/// For each row of `lists`, its number of elements at `depth`.
fn element_counts(lists: &ArrayRef, depth: usize) -> Result<Vec<usize>> {
    if depth <= 1 {
        let lengths = cast(&length(lists)?, &DataType::Int64)?;
        let lengths = lengths.as_primitive::<Int64Type>().iter();
        return Ok(lengths.map(|length| length.unwrap_or(0) as usize).collect());
    }
    let count = |row| {
        let inner = element_counts(&elements(lists, row)?, depth - 1)?;
        Ok(inner.into_iter().map(|count| count.max(1)).sum())
    };
    (0..lists.len()).map(count).collect()
}

fn elements(lists: &ArrayRef, row: usize) -> Result<ArrayRef> {
    let values = match lists.data_type() {
        DataType::List(_) => lists.as_list::<i32>().value(row),
        DataType::LargeList(_) => lists.as_list::<i64>().value(row),
        DataType::ListView(_) => lists.as_list_view::<i32>().value(row),
        DataType::LargeListView(_) => lists.as_list_view::<i64>().value(row),
        DataType::FixedSizeList(..) => lists.as_fixed_size_list().value(row),
        other => return internal_err!("{other} cannot be unnested"),
    };
    Ok(if lists.is_null(row) { values.slice(0, 0) } else { values })
}

/// Divides one row into rows with the same range of each of its lists.
struct RowParts<'a> {
    feed: &'a Feed,
    row: RecordBatch,
    /// The position and the elements of each list.
    lists: Vec<(usize, ArrayRef)>,
    rest: Option<Range<usize>>,
    guess: usize,
}

impl<'a> RowParts<'a> {
    fn new(feed: &'a Feed, row: RecordBatch) -> Result<Self> {
        let lists = feed.0.iter().map(|list| list.index_in_input_schema);
        let lists = lists.map(|at| Ok((at, elements(row.column(at), 0)?)));
        let lists: Vec<_> = lists.collect::<Result<_>>()?;
        let longest = lists.iter().map(|(_, values)| values.len()).max().unwrap_or(0);
        Ok(Self { feed, row, lists, rest: Some(0..longest), guess: longest })
    }

    /// The next part, and the bytes of its result.
    fn next(&mut self, most_bytes: usize) -> Result<Option<(RecordBatch, usize)>> {
        let Some(Range { start, end }) = self.rest.take() else { return Ok(None) };
        let mut last = Ok(self.row.clone());
        let (length, bytes) = fit_rows(self.guess.min(end - start), most_bytes, |length| {
            last = self.part(start..start + length);
            let bytes =
                |part| Some(self.feed.result_bytes(part, &self.feed.counts(part).ok()?, 0..1));
            last.as_ref().ok().and_then(bytes).unwrap_or(0)
        });
        self.rest = Some(start + length..end).filter(|rest| !rest.is_empty());
        self.guess = 2 * length;
        Ok(Some((last?, bytes)))
    }

    /// A list of fixed size changes its type here. DataFusion goes by the type of each array.
    fn part(&self, range: Range<usize>) -> Result<RecordBatch> {
        // Whether a row with no elements is kept depends on its NULLs.
        if range.is_empty() {
            return Ok(self.row.clone());
        }
        let (schema, mut columns, _) = self.row.clone().into_parts();
        let mut fields = schema.fields().to_vec();
        for (at, values) in &self.lists {
            let start = range.start.min(values.len());
            let values = values.slice(start, range.end.min(values.len()) - start);
            let item = Arc::new(Field::new_list_field(values.data_type().clone(), true));
            let offsets = OffsetBuffer::from_lengths([values.len()]);
            columns[*at] = Arc::new(LargeListArray::try_new(item, offsets, values, None)?);
            fields[*at] = Arc::new(Field::new("", columns[*at].data_type().clone(), true));
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
    }
}
