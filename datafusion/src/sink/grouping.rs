//! Brings the rows of each partition of a write together, in the order that they came.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt64Array};
use datafusion::arrow::compute::partition;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::utils::get_row_at_idx;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::expressions::Column;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, PhysicalExpr, PlanProperties,
};
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::Node;
use crate::exec::sort::Sort;
use crate::exec::{MemweirExec, Placement};
use crate::nodes::PassThrough;

/// A stable sort of `input`, which has one partition. The plan may rely on an order by columns that
/// it has projected away, so rows are numbered.
pub(super) fn sorted_by(input: Node, keys: &[usize], replaces_nodes: bool) -> Result<Node> {
    let (schema, width) = (input.schema(), input.schema().fields().len());
    let number = Arc::new(Field::new("row number", DataType::UInt64, false));
    let fields: Vec<_> = schema.fields().iter().cloned().chain([number]).collect();
    let column = |at: usize| Arc::new(Column::new(fields[at].name(), at)) as Arc<dyn PhysicalExpr>;
    let order = keys.iter().chain([&width]).map(|&at| PhysicalSortExpr::new_default(column(at)));
    let Some(order) = LexOrdering::new(order) else { return Ok(input) };

    let properties = PlanProperties::new(
        EquivalenceProperties::new(Arc::new(Schema::new(fields.clone()))),
        Partitioning::UnknownPartitioning(1),
        input.pipeline_behavior(),
        input.boundedness(),
    );
    let numbered = Numbering(Arc::clone(properties.eq_properties.schema()));
    let numbered = numbered.over(input, Arc::new(properties));
    let theirs = SortExec::new(order.clone(), Arc::clone(&numbered));
    let (sort, properties) = (Arc::new(Sort::by(&order)), Arc::clone(theirs.properties()));
    let ours = MemweirExec::new(sort, vec![numbered], Placement::Combined, properties);
    let sorted: Node =
        if replaces_nodes && ours.can_run() { Arc::new(ours) } else { Arc::new(theirs) };
    let columns = (0..width).map(|at| (column(at), fields[at].name().clone()));
    Ok(Arc::new(ProjectionExec::try_new_with_schema_metadata(columns, sorted, &schema)?))
}

/// Appends each row's number. It holds the schema with that column.
#[derive(Clone, Debug)]
struct Numbering(Arc<Schema>);

impl PassThrough for Numbering {
    const NAME: &str = "MemweirRowNumberExec";

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Node,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (schema, mut next) = (Arc::clone(&self.0), 0);
        let batches = input.execute(partition, context)?.map(move |batch| {
            let (_, mut columns, rows) = batch?.into_parts();
            columns.push(Arc::new(UInt64Array::from_iter_values(next..next + rows as u64)));
            next += rows as u64;
            Ok(RecordBatch::try_new(Arc::clone(&schema), columns)?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches)))
    }
}

/// Divides a stream into runs of equal keys.
pub(super) struct Groups {
    input: stream::Fuse<SendableRecordBatchStream>,
    keys: Vec<usize>,
    batch: RecordBatch,
    /// The key and the length of each run in `batch`.
    runs: VecDeque<(Vec<ScalarValue>, usize)>,
}

impl Groups {
    pub(super) fn new(input: SendableRecordBatchStream, keys: Vec<usize>) -> Self {
        let batch = RecordBatch::new_empty(input.schema());
        Self { input: input.fuse(), keys, batch, runs: VecDeque::new() }
    }

    /// The batches of the next group.
    pub(super) async fn next_group(
        &mut self,
    ) -> Result<Option<impl Stream<Item = Result<RecordBatch>> + Send + '_>> {
        let Some(key) = self.next_key().await?.cloned() else { return Ok(None) };
        Ok(Some(stream::try_unfold((self, key), |(groups, key)| async move {
            let is_same = groups.next_key().await? == Some(&key);
            Ok(is_same.then(|| groups.pop_run()).flatten().map(|run| (run, (groups, key))))
        })))
    }

    async fn next_key(&mut self) -> Result<Option<&Vec<ScalarValue>>> {
        while self.runs.is_empty()
            && let Some(batch) = self.input.try_next().await?
        {
            let keys: Vec<_> = self.keys.iter().map(|&at| Arc::clone(batch.column(at))).collect();
            for run in partition(&keys)?.ranges() {
                self.runs.push_back((get_row_at_idx(&keys, run.start)?, run.len()));
            }
            self.batch = batch;
        }
        Ok(self.runs.front().map(|(key, _)| key))
    }

    fn pop_run(&mut self) -> Option<RecordBatch> {
        let (_, rows) = self.runs.pop_front()?;
        let run = self.batch.slice(0, rows);
        self.batch = self.batch.slice(rows, self.batch.num_rows() - rows);
        Some(run)
    }
}
