//! Compiles a fragment into one plan of memweir's operators.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memweir_operators::{BuildSide, Flow, Plan, Resources, Section};

use super::relation::Relation;
use super::{ChildColumn, MemweirExec, PushedFilter, early_start};
use crate::Node;
use crate::error::to_memweir;
use crate::nodes::TrackedExec;
use crate::query::{IsExclusive, Query};

type Input = BoxStream<'static, Result<RecordBatch, memweir::Error>>;

pub(super) struct Compiler {
    plan: Plan,
    resources: Resources,
    /// `None` if the plan is compiled only for its minimum.
    context: Option<Arc<TaskContext>>,
    /// The partition to read, if the fragment is partition-wise.
    partition: Option<usize>,
    /// A limit may want only the first rows, so none may wait for more to make a batch.
    is_limited: bool,
    /// The most that a scan takes that runs beside another pipeline.
    early_scan_bytes: Cell<usize>,
}

/// The children of the node that is being compiled.
pub(crate) struct Inputs<'a> {
    compiler: &'a Compiler,
    node: &'a MemweirExec,
    /// For each child, the runtime filters pushed down from above.
    filters: Vec<Vec<PushedFilter>>,
}

impl Inputs<'_> {
    /// Adds a child to the plan, under the pushed-down filters and the node's `own`. Children start
    /// in the order of these calls.
    pub(super) fn read(&self, child: usize, own: Vec<PushedFilter>) -> Result<Relation> {
        let filters = [&self.filters[child][..], &own].concat();
        let child = &self.node.children[child];
        let input = match self.node.in_fragment(child) {
            Some(node) => self.compiler.node(node, filters)?,
            None => self.compiler.input(child, &filters)?,
        };
        match self.node.children.len() {
            1 => Ok(input.cut_for(&self.node.operation.expressions())),
            _ => Ok(input),
        }
    }

    pub(super) fn reads_all_partitions(&self, child: usize) -> bool {
        !self.node.is_partition_wise() || is_broadcast(self.node, child)
    }

    /// `rows`, which are those of `child`, as a join's build side. A small one starts early, unless a
    /// runtime filter is to come.
    pub(super) fn build_side(&self, child: usize, rows: Flow) -> BuildSide {
        let Compiler { resources, early_scan_bytes, .. } = self.compiler;
        if self.filters[child].is_empty()
            && let Some(bytes) = early_start::scan_bytes(&self.node.children[child], *resources)
        {
            early_scan_bytes.set(early_scan_bytes.get().max(bytes));
            return rows.build_side().starting_early();
        }
        rows.build_side()
    }

    pub(super) fn is_exclusive(&self) -> IsExclusive {
        let query = self.compiler.context.as_deref().and_then(Query::of);
        query.map(|query| Arc::clone(&query.is_exclusive)).unwrap_or_default()
    }
}

fn is_broadcast(node: &MemweirExec, child: usize) -> bool {
    node.is_partition_wise() && node.children[child].output_partitioning().partition_count() == 1
}

impl Compiler {
    fn for_sizing(resources: Resources) -> Self {
        Self {
            plan: Plan::new(resources),
            resources,
            context: None,
            partition: None,
            is_limited: false,
            early_scan_bytes: Cell::new(0),
        }
    }

    pub(super) fn new(
        resources: Resources,
        context: Arc<TaskContext>,
        partition: Option<usize>,
    ) -> Self {
        Self { context: Some(context), partition, ..Self::for_sizing(resources) }
    }

    /// The minimum of the fragment under `top`.
    pub(super) fn minimum_bytes(top: &MemweirExec, resources: Resources) -> Result<usize> {
        let mut compiler = Self::for_sizing(resources);
        let plan = compiler.compile(top, |_| async {})?;
        Ok(plan.minimum_bytes() + compiler.early_scan_bytes.get())
    }

    /// The plan of the fragment under `top`, which gives each output batch to `consume`.
    pub(super) fn compile<F: Future<Output = ()> + Send>(
        &mut self,
        top: &MemweirExec,
        consume: impl Fn(RecordBatch) -> F + Send + Sync + 'static,
    ) -> Result<Plan> {
        self.is_limited = top.is_limited;
        let relation = self.node(top, Vec::new())?;
        // DataFusion's exchanges can allocate 1 MiB for the strings of each batch, however small.
        if top.is_limited { relation } else { relation.coalesce() }.for_each(consume);
        Ok(self.plan.clone())
    }

    /// Pushes each of `filters` as far down as it can go, and applies the rest to the output.
    fn node(&self, node: &MemweirExec, filters: Vec<PushedFilter>) -> Result<Relation> {
        let section = Section::new(&node.id.label);
        if self.context.is_some() {
            node.sections.lock().push(section.clone());
        }
        let (mut here, mut below) = (Vec::new(), vec![Vec::new(); node.children.len()]);
        for pushed in filters {
            let mut targets = node.operation.pushdown_columns(pushed.column);
            // A shared build side publishes a dynamic filter to scans that serve all partitions, so
            // one partition's keys must not filter it.
            targets.retain(|target| !(pushed.is_per_partition && is_broadcast(node, target.child)));
            let by_whole_keys = pushed.by_whole_keys || node.operation.aggregates();
            for &ChildColumn { child, column } in &targets {
                below[child].push(PushedFilter { column, by_whole_keys, ..pushed.clone() });
            }
            here.extend(targets.is_empty().then_some(pushed));
        }
        let inputs = Inputs { compiler: self, node, filters: below };
        self.plan.in_section(&section, || {
            self.filtered(node.operation.compile(&inputs, &node.schema())?, &here)
        })
    }

    /// Selective filters leave a few rows of each batch, and every operator above pays by the batch.
    fn filtered(&self, rows: Relation, filters: &[PushedFilter]) -> Result<Relation> {
        let rows = rows.apply_filters(filters)?;
        Ok(if filters.is_empty() || self.is_limited { rows } else { rows.coalesce() })
    }

    /// Reads a node that is outside the fragment.
    fn input(&self, child: &Node, filters: &[PushedFilter]) -> Result<Relation> {
        let partitions = child.output_partitioning().partition_count();
        let read = match self.partition {
            Some(own) if partitions > 1 => own..own + 1,
            _ => 0..partitions,
        };
        let drivers = read.len().min(self.resources.drivers());
        let streams = (0..drivers).map(|driver| {
            let own = read.clone().skip(driver).step_by(drivers);
            stream::select_all(own.map(|partition| self.partition(child, partition))).boxed()
        });
        let label = TrackedExec::of(child).map_or(child.name(), |tracked| &tracked.id.label);
        self.plan.in_section(&Section::new(label), || {
            self.filtered(Relation::read(&self.plan, child.schema(), streams.collect()), filters)
        })
    }

    /// The child is executed only when its pipeline starts. Its dynamic filters are known by then.
    fn partition(&self, child: &Node, partition: usize) -> Input {
        let child = Arc::clone(child);
        let executed = stream::iter(self.context.clone())
            .map(move |context| child.execute(partition, context));
        executed.try_flatten().map_err(to_memweir).boxed()
    }
}
