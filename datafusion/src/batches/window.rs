//! A window that stays DataFusion's. It concatenates the rows that it keeps, and reserves nothing.

use std::ops::Range;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::partition;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext, async_try_stream};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use futures::{StreamExt, TryStreamExt};
use memweir::limits::Reservation;
use memweir::{Lock, MemTracker};
use memweir_operators::batches::range_bytes;

use super::evaluate::Expr;
use super::node::Substitute;
use super::output::Scope;
use crate::Node;
use crate::nodes::PassThrough;

/// A function's result in a partition's array, and again in the array of all partitions.
const RESULT_BYTES: usize = 2 * size_of::<u128>();

/// A function's array for one partition, apart from its values.
const ARRAY_BYTES: usize = 320;

type Rooms = Lock<Vec<Option<Reservation>>>;

pub(super) struct Window {
    /// A copy of the node, over `feed`.
    copy: Node,
    feed: Feed,
}

impl Window {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let (functions, keeps_all) = match node.downcast_ref::<WindowAggExec>() {
            Some(window) => (window.window_expr(), true),
            None => (node.downcast_ref::<BoundedWindowAggExec>()?.window_expr(), false),
        };
        let (input, keys) = (*node.children().first()?, functions.first()?.partition_by().to_vec());
        let partitions = input.output_partitioning().partition_count();
        let rooms = (0..partitions).map(|_| Lock::default()).collect();
        let feed = Feed { keeps_all, keys, functions: functions.len(), rooms };
        let fed = feed.clone().over(Arc::clone(input), Arc::clone(input.properties()));
        Some(Self { copy: replace_children_if_necessary(Arc::clone(node), vec![fed]).ok()?, feed })
    }
}

impl Substitute for Window {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(shared) = self.feed.rooms.get(partition) else {
            return internal_err!(
                "there is no partition {partition} among {}",
                self.feed.rooms.len()
            );
        };
        let rooms = Arc::new(Rooms::default());
        *shared.lock() = Arc::downgrade(&rooms);
        // The node makes its last copy after its input has ended, so the rooms last until its output.
        let output = self.copy.execute(partition, context)?.inspect(move |_| rooms.lock().clear());
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.copy.schema(), output)))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.copy.metrics()
    }
}

/// Reserves for the node's next copy before it gives it a batch.
#[derive(Clone, Debug)]
struct Feed {
    /// The node keeps the batches themselves until its input ends. Otherwise it copies what it keeps
    /// with each batch, so that its own tracker has those bytes.
    keeps_all: bool,
    keys: Vec<Expr>,
    functions: usize,
    /// For each partition, the rooms of its latest execution.
    rooms: Arc<[Lock<Weak<Rooms>>]>,
}

/// What the node will take beyond the batches themselves.
#[derive(Default)]
struct Cost {
    /// Not reserved yet.
    bytes: usize,
    /// At most the rows of the last partition, which may go on in the next batch.
    open_rows: usize,
    longest_rows: usize,
}

impl Feed {
    fn add(&self, batch: &RecordBatch, cost: &mut Cost) -> Result<()> {
        let rows = batch.num_rows();
        let keys = self.keys.iter().map(|key| key.evaluate(batch)?.into_array(rows));
        let lengths = match &keys.collect::<Result<Vec<_>>>()?[..] {
            [] => vec![rows],
            keys => partition(keys)?.ranges().iter().map(Range::len).collect(),
        };
        let longest_before = cost.longest_rows;
        for (at, length) in lengths.iter().enumerate() {
            cost.open_rows = length + if at == 0 { cost.open_rows } else { 0 };
            cost.longest_rows = cost.longest_rows.max(cost.open_rows);
        }
        // One function at a time collects one partition's results as `ScalarValue`s.
        cost.bytes += (cost.longest_rows - longest_before) * size_of::<ScalarValue>()
            + self.functions * (rows * RESULT_BYTES + lengths.len() * ARRAY_BYTES)
            + batch.columns().iter().map(|column| range_bytes(column, 0..rows)).sum::<usize>();
        Ok(())
    }
}

impl PassThrough for Feed {
    const NAME: &str = "MemweirWindowFeedExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (scope, this) = (Scope::of(&context), self.clone());
        let mut batches = input.execute(partition, context)?;
        let rooms = self.rooms[partition].lock().upgrade().unwrap_or_default();
        let fed = async_try_stream(move |mut emitter| async move {
            let mut cost = Cost::default();
            while let Some(batch) = batches.try_next().await? {
                if !this.keeps_all {
                    rooms.lock().clear();
                    let bytes = scope.tracker.as_ref().map_or(0, MemTracker::used_bytes);
                    cost = Cost { bytes, ..Cost::default() };
                }
                this.add(&batch, &mut cost)?;
                let room = scope.reserve(std::mem::take(&mut cost.bytes)).await?;
                rooms.lock().push(room);
                emitter.emit(batch).await;
            }
            Ok(())
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), fed)))
    }
}
