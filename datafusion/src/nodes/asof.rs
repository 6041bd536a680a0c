//! `AsOfJoinExec` on one batch of its right side at a time, where it would collect them all.
//!
//! Both inputs are sorted, and a left row's partner is the last eligible right row before it. So the
//! left rows up to the end of a right batch need only that batch, and the row before it.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, make_comparator};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, internal_err};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{LexOrdering, OrderingRequirements};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    InputDistributionRequirements, PhysicalExpr, PlanProperties,
};
use futures::{TryStreamExt, stream};
use memweir_operators::row_bytes;

use super::broadcast::Broadcast;
use super::pass_through::PassThrough;
use crate::Node;
use crate::version::normalize_floats;

/// The most that the copies of right rows in one output batch take, unless it has one row.
const PARTNER_BYTES: usize = 1 << 20;

/// Wraps DataFusion's node, and has its children and properties.
#[derive(Debug)]
pub(crate) struct AsOfJoin(Node);

impl AsOfJoin {
    /// `join` must be an `AsOfJoinExec`.
    pub(crate) fn in_place_of(join: &Node) -> Result<Node> {
        let [left, right] = take_function_args(join.name(), join.children().into_iter().cloned())?;
        let properties = Arc::clone(right.properties());
        let right = match left.output_partitioning().partition_count() {
            1 => right,
            readers => Broadcast::new(readers).over(right, properties),
        };
        Ok(Arc::new(Self(replace_children_if_necessary(Arc::clone(join), vec![left, right])?)))
    }
}

impl DisplayAs for AsOfJoin {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if format == DisplayFormatType::TreeRender { "" } else { "Memweir" })?;
        self.0.fmt_as(format, f)
    }
}

impl ExecutionPlan for AsOfJoin {
    fn name(&self) -> &str {
        "MemweirAsOfJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.0.properties()
    }

    fn children(&self) -> Vec<&Node> {
        self.0.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.0.input_distribution_requirements()
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.0.required_input_ordering()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.0.maintains_input_order()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.0.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        Ok(Arc::new(Self(replace_children_if_necessary(Arc::clone(&self.0), children)?)))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let [left, right] = take_function_args(self.name(), self.children())?;
        let [Some(left_order), Some(right_order)] = &self.required_input_ordering()[..] else {
            return internal_err!("an ASOF join requires an order of both inputs");
        };
        let merge = Merge {
            join: Arc::clone(&self.0),
            orders: [left_order, right_order].map(|order| order.first().clone().into()),
            left: left.execute(partition, Arc::clone(&context))?,
            right: Some(right.execute(0, Arc::clone(&context))?),
            left_rows: RecordBatch::new_empty(left.schema()),
            right_rows: [(); 2].map(|()| RecordBatch::new_empty(right.schema())),
            most_left_rows: usize::MAX,
            context,
        };
        let pieces = stream::try_unfold(merge, Merge::next_piece);
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), pieces.try_flatten())))
    }
}

struct Merge {
    join: Node,
    context: Arc<TaskContext>,
    /// Of the left input and of the right.
    orders: [LexOrdering; 2],
    left: SendableRecordBatchStream,
    /// `None` after its end.
    right: Option<SendableRecordBatchStream>,
    /// What remains of the current left batch.
    left_rows: RecordBatch,
    /// The last row of the previous right batch, and the current batch.
    right_rows: [RecordBatch; 2],
    /// How many left rows can have the longest of `right_rows` for a partner in one batch.
    most_left_rows: usize,
}

impl Merge {
    /// The result of the next left rows.
    async fn next_piece(mut self) -> Result<Option<(SendableRecordBatchStream, Self)>> {
        while self.left_rows.num_rows() == 0 {
            let Some(batch) = self.left.try_next().await? else { return Ok(None) };
            self.left_rows = batch;
        }
        let mut rows = self.covered_rows()?;
        while rows == 0 {
            self.advance_right().await?;
            rows = self.covered_rows()?;
        }
        let rows = rows.min(self.most_left_rows);
        let source = |batches: &[RecordBatch]| {
            MemorySourceConfig::try_new_exec(&[batches.to_vec()], batches[0].schema(), None)
        };
        let inputs: Vec<Node> =
            vec![source(&[self.left_rows.slice(0, rows)])?, source(&self.right_rows)?];
        self.left_rows = self.left_rows.slice(rows, self.left_rows.num_rows() - rows);
        let piece = replace_children_if_necessary(Arc::clone(&self.join), inputs)?;
        Ok(Some((piece.execute(0, Arc::clone(&self.context))?, self)))
    }

    async fn advance_right(&mut self) -> Result<()> {
        while let Some(right) = &mut self.right {
            match right.try_next().await? {
                None => self.right = None,
                Some(batch) if batch.num_rows() == 0 => {}
                Some(batch) => {
                    self.right_rows = [last_row(&self.right_rows[1]), batch];
                    let bytes = |batch: &RecordBatch| row_bytes(batch.columns(), batch.num_rows());
                    let widest_bytes = self.right_rows.iter().flat_map(bytes).fold(1, usize::max);
                    self.most_left_rows = (PARTNER_BYTES / widest_bytes).max(1);
                    break;
                }
            }
        }
        Ok(())
    }

    /// How many of `left_rows` do not sort after the current right batch, if another may follow it.
    fn covered_rows(&self) -> Result<usize> {
        let (rows, last) = (self.left_rows.num_rows(), last_row(&self.right_rows[1]));
        if self.right.is_none() {
            return Ok(rows);
        } else if last.num_rows() == 0 {
            return Ok(0);
        }
        let mut comparators = Vec::new();
        for (left, right) in self.orders[0].iter().zip(&self.orders[1]) {
            let (keys, last) = (values(&left.expr, &self.left_rows)?, values(&right.expr, &last)?);
            comparators.push(make_comparator(&keys, &last, left.options)?);
        }
        let is_covered = |row: &usize| {
            let mut orders = comparators.iter().map(|compare| compare(*row, 0));
            orders.find(|order| order.is_ne()).is_none_or(|order| order.is_lt())
        };
        Ok((0..rows).take(self.most_left_rows).take_while(is_covered).count())
    }
}

/// No row, if `batch` has none.
fn last_row(batch: &RecordBatch) -> RecordBatch {
    batch.slice(batch.num_rows().saturating_sub(1), batch.num_rows().min(1))
}

fn values(key: &Arc<dyn PhysicalExpr>, batch: &RecordBatch) -> Result<ArrayRef> {
    Ok(normalize_floats(&key.evaluate(batch)?.into_array(batch.num_rows())?))
}
