//! Window functions over sorted rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use memweir::spill::{OperatorContext, Partitioner, Phase, Record, SpillLayout};

use crate::aggregate::{Aggregate, AggregateCall, States};
use crate::error::{Outcome, Result, column_index, column_indices};
use crate::names::with_unique_names;
use crate::plan::{Flow, Operator, Port, Step};
use crate::resources::Resources;
use crate::rows::{
    Encoded, RowCodec, SortKey, canonical, live_bytes, make_batch, pick, send_pieces, send_records,
};

/// A function of a row's place in its partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WindowFunction {
    /// The row's number from one, named `row_number`. Ties are numbered in any order.
    RowNumber,
    /// The number of the first row that ties with it, named `rank`.
    Rank,
    /// The column's sum over the whole partition, named and typed as [`Aggregate::Sum`].
    Sum(String),
}

impl Flow {
    /// Gives every row with `functions` appended, computed within its partition in `order`. A
    /// name that is taken gets `_1`, `_2` and so on.
    ///
    /// It [sorts](Self::sort) by partition and order, and numbers the rows as they stream by. For a
    /// sum, the rows of a partition that spans batches wait in blocks until its end, and are
    /// written when revoked, so no partition has to fit. The minimum is the sort's and a few more
    /// blocks and batches, and the largest row is the sort's.
    pub fn window(
        self,
        partition_by: &[&str],
        order: &[SortKey],
        functions: &[WindowFunction],
    ) -> Result<Flow> {
        let window =
            Arc::new(Window::new(&self.schema, partition_by, order, functions, self.resources())?);
        let sort_order: Vec<_> = partition_by
            .iter()
            .map(|&name| SortKey::ascending(name))
            .chain(order.iter().cloned())
            .collect();
        let sorted = if sort_order.is_empty() { self.gather()? } else { self.sort(&sort_order)? };

        let (schema, resources, layout) =
            (Arc::clone(&window.schema), window.resources, window.layout);
        let minimum_bytes = 2 * resources.scratch_bytes()
            + 3 * window.sums.bytes_to_add(resources.batch_rows() + 1);
        let step = Step::new(
            "window",
            minimum_bytes,
            layout.workspace_bytes() + layout.reader_bytes(),
            move |context| {
                let backlog = Arc::new(Partitioner::new(&context, layout));
                let (window, spillable) = (Arc::clone(&window), Arc::clone(&backlog));
                Operator::new(&context.clone(), async move |port: Port| {
                    window.run(port, &context, &backlog).await
                })
                .with_spillable(spillable)
            },
        );
        Ok(sorted.then(schema, step))
    }

    /// Brings all rows to one driver, in no order.
    fn gather(self) -> Result<Flow> {
        let [gathered] = self.share_among(1)?;
        Ok(gathered)
    }
}

/// Finds where the values of some columns change, from row to row and from batch to batch.
struct Boundaries {
    columns: Vec<usize>,
    codec: RowCodec,
}

impl Boundaries {
    fn new(schema: &Schema, columns: Vec<usize>) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(&pick(schema.fields(), &columns), 0)?, columns })
    }

    /// For each row, whether it differs from the one before. `last` is that row's key, and is updated.
    fn find(&self, batch: &RecordBatch, last: &mut Option<Vec<u8>>) -> Result<Vec<bool>> {
        let (columns, mut keys) = (pick(batch.columns(), &self.columns), Encoded::default());
        self.codec.encode(
            &columns.iter().map(canonical).collect::<Result<Vec<_>>>()?,
            batch.num_rows(),
            &mut keys,
        )?;
        let mut previous = last.as_deref();
        let changes = keys.iter().map(|key| previous.replace(key) != Some(key)).collect();
        *last = previous.map(<[u8]>::to_vec);
        Ok(changes)
    }
}

struct Window {
    partitions: Boundaries,
    peers: Boundaries,
    functions: Vec<WindowFunction>,
    sums: States,
    /// The input, with each row's number and rank. Rows wait for their sums in this form.
    numbered: SchemaRef,
    codec: RowCodec,
    schema: SchemaRef,
    resources: Resources,
    layout: SpillLayout,
}

/// Where the last batch left off.
#[derive(Default)]
struct Position {
    partition_key: Option<Vec<u8>>,
    order_key: Option<Vec<u8>>,
    number: i64,
    rank: i64,
}

impl Window {
    fn new(
        input: &SchemaRef,
        partition_by: &[&str],
        order: &[SortKey],
        functions: &[WindowFunction],
        resources: Resources,
    ) -> Result<Self> {
        let counter = |name| Arc::new(Field::new(name, DataType::Int64, false));
        let (mut fields, mut sums) = (input.fields().to_vec(), Vec::new());
        let numbered = Arc::new(Schema::new(
            [fields.clone(), vec![counter("row_number"), counter("rank")]].concat(),
        ));
        for function in functions {
            fields.push(match function {
                WindowFunction::RowNumber => counter("row_number"),
                WindowFunction::Rank => counter("rank"),
                WindowFunction::Sum(column) => {
                    let call: AggregateCall = Aggregate::Sum(column.clone()).bind(input, false)?;
                    let field = call.field();
                    sums.push((call.function, call.column));
                    field
                }
            });
        }
        let order_columns =
            order.iter().map(|key| column_index(input, &key.column)).collect::<Result<_>>()?;
        Ok(Self {
            partitions: Boundaries::new(input, column_indices(input, partition_by)?)?,
            peers: Boundaries::new(input, order_columns)?,
            functions: functions.to_vec(),
            sums: States::new(sums),
            codec: RowCodec::new(numbered.fields(), 0)?,
            numbered,
            schema: Arc::new(Schema::new_with_metadata(
                with_unique_names(fields),
                input.metadata().clone(),
            )),
            resources,
            layout: resources.sequence_layout(),
        })
    }

    async fn run(
        &self,
        mut port: Port,
        context: &OperatorContext,
        backlog: &Partitioner,
    ) -> Outcome {
        let has_sums =
            self.functions.iter().any(|function| matches!(function, WindowFunction::Sum(_)));
        let (mut position, mut sums) = (Position::default(), self.sums.fresh());
        // The state of the partition whose rows are in the backlog, if any are.
        let (mut open, mut rows) = (Encoded::default(), Encoded::default());
        while let Some(batch) = port.recv().await {
            sums.resize(0)?;
            let room = context
                .reserve(|| {
                    3 * live_bytes(batch.columns()) + sums.bytes_to_add(batch.num_rows() + 1)
                })
                .await?;
            let (numbered, ids) = self.number(&batch, &mut position)?;
            let (Some(&last), true) = (ids.last(), has_sums) else {
                let output = self.output(&numbered, &[])?;
                drop(room);
                send_pieces(&mut port, output, &self.resources).await;
                continue;
            };

            // Group 0 continues the open partition, and the last group stays open.
            sums.resize(last as usize + 1)?;
            let carried: Vec<_> = open.iter().map(|value| Record { key: &[], value }).collect();
            sums.merge(&[0][..carried.len()], &carried);
            sums.update(&ids, &batch)?;
            sums.write(last as usize..last as usize + 1, &mut open);
            let closed_rows = ids.partition_point(|&id| id < last);
            let tail = numbered.slice(closed_rows, ids.len() - closed_rows);
            context.timed(Phase::Serialise, || {
                self.codec.encode(tail.columns(), tail.num_rows(), &mut rows)
            })?;
            drop(room);

            if last > 0 {
                let totals = sums.finish(0..last as usize)?;
                self.send_backlog(&mut port, context, backlog, &totals).await?;
                if closed_rows > 0 {
                    let totals = spread(&totals, ids[..closed_rows].to_vec())?;
                    let output = self.output(&numbered.slice(0, closed_rows), &totals)?;
                    send_pieces(&mut port, output, &self.resources).await;
                }
            }
            backlog
                .push(&vec![0; rows.len()], |row| Record { key: &[], value: rows.get(row) })
                .await?;
        }
        if let Some(value) = open.iter().next() {
            sums.resize(0)?;
            sums.resize(1)?;
            sums.merge(&[0], &[Record { key: &[], value }]);
            self.send_backlog(&mut port, context, backlog, &sums.finish(0..1)?).await?;
        }
        Ok(())
    }

    /// Appends each row's number and rank, and gives its partition, counted from the open one.
    fn number(
        &self,
        batch: &RecordBatch,
        position: &mut Position,
    ) -> Result<(RecordBatch, Vec<u32>)> {
        let is_first_batch = position.partition_key.is_none();
        let starts = self.partitions.find(batch, &mut position.partition_key)?;
        let steps = self.peers.find(batch, &mut position.order_key)?;
        let (mut numbers, mut ranks, mut ids, mut id) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (row, (starts_partition, ends_tie)) in starts.into_iter().zip(steps).enumerate() {
            position.number = if starts_partition { 1 } else { position.number + 1 };
            if starts_partition || ends_tie {
                position.rank = position.number;
            }
            id += u32::from(starts_partition && !(is_first_batch && row == 0));
            numbers.push(position.number);
            ranks.push(position.rank);
            ids.push(id);
        }
        let counters =
            [numbers, ranks].map(|values| Arc::new(Int64Array::from(values)) as ArrayRef);
        Ok((make_batch(&self.numbered, [batch.columns(), &counters].concat(), ids.len())?, ids))
    }

    /// Gives out the waiting rows, whose partition's sums are first in `totals`.
    async fn send_backlog(
        &self,
        port: &mut Port,
        context: &OperatorContext,
        backlog: &Partitioner,
        totals: &[ArrayRef],
    ) -> Outcome {
        let decode = |records: &[Record<'_>]| {
            let rows: Vec<_> = records.iter().map(|record| record.value).collect();
            let numbered = make_batch(&self.numbered, self.codec.decode(&rows)?, rows.len())?;
            self.output(&numbered, &spread(totals, vec![0; rows.len()])?)
        };
        for waiting in backlog.finish()? {
            let mut reader = waiting.into_reader(context, self.layout.reader_bytes());
            while let Some(block) = reader.next_block().await? {
                send_records(port, context, &self.resources, block.records(), decode).await?;
            }
        }
        Ok(())
    }

    fn output(&self, numbered: &RecordBatch, totals: &[ArrayRef]) -> Result<RecordBatch> {
        let (input, counters) = numbered.columns().split_at(numbered.num_columns() - 2);
        let mut totals = totals.iter();
        let results = self.functions.iter().filter_map(|function| match function {
            WindowFunction::RowNumber => counters.first(),
            WindowFunction::Rank => counters.last(),
            WindowFunction::Sum(_) => totals.next(),
        });
        make_batch(
            &self.schema,
            input.iter().chain(results).cloned().collect(),
            numbered.num_rows(),
        )
    }
}

/// Gives each row the totals of its partition.
fn spread(totals: &[ArrayRef], ids: Vec<u32>) -> Result<Vec<ArrayRef>> {
    let ids = UInt32Array::from(ids);
    Ok(totals.iter().map(|column| take(column, &ids, None)).collect::<Result<_, _>>()?)
}
