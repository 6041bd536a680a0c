//! Projections, filters and async functions, on slices that are sized by what they allocate.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::Result;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::async_scalar_function::AsyncFuncExpr;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::physical_plan::async_func::AsyncFuncExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, Time,
};
use datafusion::physical_plan::projection::ProjectionExec;
use futures::TryStreamExt;
use memweir_operators::batches::{KnownBytes, Slicer, compact};

use super::node::Substitute;
use super::output::{Output, Scope};
use crate::Node;
use crate::exec::stateless::expansion::{is_narrow, known_bytes, may_expand};

pub(super) type Expr = Arc<dyn PhysicalExpr>;

#[derive(Clone)]
pub(super) struct Evaluation {
    node: Node,
    kind: Kind,
    exprs: Arc<[Expr]>,
    /// If false, whole batches are evaluated, and nothing is measured.
    may_expand: bool,
    known_bytes: Option<KnownBytes>,
    metrics: ExecutionPlanMetricsSet,
}

#[derive(Clone)]
enum Kind {
    Project,
    /// With the columns that it keeps, if not all.
    Filter(Option<Arc<[usize]>>),
    /// Appends the result of each async function.
    Call,
    Coalesce,
}

/// The expressions that `node` evaluates.
pub(super) fn expressions(node: &Node) -> Option<Vec<Expr>> {
    if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        return Some(projection.projection_expr().expr_iter().collect());
    }
    let mut exprs = Vec::new();
    let walk = node.apply_expressions(&mut |expr| {
        exprs.push(Arc::clone(expr));
        Ok(TreeNodeRecursion::Continue)
    });
    walk.ok().map(|_| exprs)
}

impl Evaluation {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let kind = match node.downcast_ref::<FilterExec>() {
            Some(filter) => Kind::Filter(filter.projection().clone()),
            None if node.is::<ProjectionExec>() => Kind::Project,
            None if node.is::<AsyncFuncExec>() => Kind::Call,
            // The type is deprecated, and only a host's own plans still have it.
            None if node.name() == "CoalesceBatchesExec" => Kind::Coalesce,
            None => return None,
        };
        let (exprs, input) = (expressions(node)?, node.children().first()?.schema());
        let may_expand = may_expand(&exprs, &input);
        let coalesces = !matches!(kind, Kind::Project);
        (may_expand || coalesces && !is_narrow(&node.schema())).then(|| Self {
            node: Arc::clone(node),
            kind,
            may_expand,
            known_bytes: known_bytes(&exprs, &input),
            exprs: exprs.into(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    async fn apply(
        &self,
        batch: &RecordBatch,
        options: &Arc<ConfigOptions>,
        time: &Time,
    ) -> Result<RecordBatch> {
        let _timer = time.timer();
        let mut columns = match self.kind {
            Kind::Coalesce => return Ok(batch.clone()),
            Kind::Call => batch.columns().to_vec(),
            Kind::Project | Kind::Filter(_) => Vec::new(),
        };
        for expr in &*self.exprs {
            let value = match expr.downcast_ref::<AsyncFuncExpr>() {
                Some(function) => function.invoke_with_args(batch, Arc::clone(options)).await?,
                None => expr.evaluate(batch)?,
            };
            columns.push(value.into_array_of_size(batch.num_rows())?);
        }
        let (Kind::Filter(kept), [mask]) = (&self.kind, &columns[..]) else {
            return Ok(RecordBatch::try_new(self.node.schema(), columns)?);
        };
        let batch = kept.as_ref().map_or_else(|| Ok(batch.clone()), |kept| batch.project(kept))?;
        let passed = filter_record_batch(&batch, as_boolean_array(mask)?)?;
        Ok(if passed.num_rows() < batch.num_rows() { compact(&passed)? } else { passed })
    }

    async fn run(
        self,
        mut input: SendableRecordBatchStream,
        mut output: Output,
        scope: Scope,
        options: Arc<ConfigOptions>,
    ) -> Result<Output> {
        let mut slicer = Slicer::new(scope.batch_bytes, self.known_bytes.clone());
        let time = output.metrics.elapsed_compute().clone();
        while !output.is_full()
            && let Some(batch) = input.try_next().await?
        {
            let Some(tracker) = scope.tracker.as_ref().filter(|_| self.may_expand) else {
                let result = self.apply(&batch, &options, &time).await?;
                drop(batch);
                output.send(result).await?;
                continue;
            };
            slicer.start(batch);
            while !output.is_full()
                && let Some(slice) = slicer.next_slice(tracker)
            {
                let room = scope.reserve(slice.bytes).await?;
                let compute = self.apply(&slice.batch, &options, &time);
                let result = slicer.measure(&slice, tracker, compute).await?;
                drop((room, slice));
                output.send(result).await?;
            }
            // A limit above may want no more than these rows.
            if matches!(self.kind, Kind::Project) {
                output.flush().await?;
            }
        }
        Ok(output)
    }
}

impl Substitute for Evaluation {
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (this, scope) = (self.clone(), Scope::of(&context));
        let options = Arc::clone(context.session_config().options());
        let input = self.node.children()[0].execute(partition, context)?;
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        Ok(Output::stream(&self.node, &scope.clone(), metrics, move |output| {
            this.run(input, output, scope, options)
        }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}
