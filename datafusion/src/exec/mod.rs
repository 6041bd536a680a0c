//! The plan nodes that memweir's operators run.
//!
//! Such nodes that lie directly under each other form a group, which runs as one set of drivers with
//! no exchange between them. Only the top one is executed. A group either pools its partitions in one
//! run, or has a run for each.

mod aggregate;
mod compile;
mod float;
mod handout;
mod join;
mod key_filter;
mod metrics;
mod relation;
mod run;
mod sort;
mod stateless;

use std::fmt;
use std::sync::Arc;

pub(crate) use aggregate::Aggregation;
use compile::{Compiler, Inputs};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, exec_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::apply_expression_roots;
use datafusion::physical_plan::expressions::{Column, DynamicFilterPhysicalExpr};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PhysicalExpr, PlanProperties,
};
pub(crate) use handout::Handout;
pub(crate) use join::HashJoin;
use memweir::Lock;
use memweir_operators::{Resources, RuntimeFilter, Section};
use relation::Relation;
pub(crate) use run::Run;
pub(crate) use sort::Sort;
pub(crate) use stateless::{Filter, Projection};

use crate::query::Query;
use crate::tracked::NodeName;

type Expr = Arc<dyn PhysicalExpr>;

/// How the partitions of a node relate to those of its children.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    /// One run reads them all, and any of its partitions may get any row.
    Pooled,
    /// Each partition has a run of its own. It reads the same partition of each child, or the whole of
    /// a child that has only one.
    PartitionWise,
}

/// A join further up has no use for rows whose value in `column` is NULL or not in `sieve`.
#[derive(Clone)]
pub(crate) struct Sifting {
    column: usize,
    sieve: RuntimeFilter,
    /// An aggregation lies between. Expressions above it could fail on a part of a group.
    by_whole_keys: bool,
    /// The sieve has the keys of one partition only.
    is_of_one_partition: bool,
}

/// A column of one of a node's children.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    child: usize,
    column: usize,
}

impl Source {
    /// The column of `child` that `expr` is, if it is one.
    fn of(child: usize, expr: &Expr) -> Option<Self> {
        Some(Self { child, column: expr.downcast_ref::<Column>()?.index() })
    }
}

/// What a node does. It displays as its arguments in `EXPLAIN`.
pub(crate) trait Operation: fmt::Debug + fmt::Display + Send + Sync {
    fn name(&self) -> &'static str;

    fn expressions(&self) -> Vec<Expr>;

    /// The dynamic filter that it fills in for scans.
    fn dynamic_filter(&self) -> Option<Expr> {
        None
    }

    /// The columns where dropping the rows with some value drops only result rows that have it in
    /// `column`, and changes no others.
    fn sources(&self, column: usize) -> Vec<Source>;

    /// Whether a row of its result is made of all rows with some key.
    fn makes_groups(&self) -> bool {
        false
    }

    /// Adds its operators to the plan. An error says that it cannot be run exactly.
    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation>;
}

#[derive(Debug)]
pub(crate) struct MemweirExec {
    operation: Arc<dyn Operation>,
    children: Vec<Arc<dyn ExecutionPlan>>,
    mode: Mode,
    /// They hold however the children order their rows.
    properties: Arc<PlanProperties>,
    /// A limit lies on top, which must get each row as soon as there is one.
    is_limited: bool,
    name: NodeName,
    /// One for each of its runs.
    sections: Lock<Vec<Section>>,
}

impl MemweirExec {
    pub(crate) fn new(
        operation: Arc<dyn Operation>,
        children: Vec<Arc<dyn ExecutionPlan>>,
        mode: Mode,
        properties: Arc<PlanProperties>,
    ) -> Self {
        let name = NodeName::labelled(operation.name());
        Self {
            operation,
            children,
            mode,
            properties,
            is_limited: false,
            name,
            sections: Lock::default(),
        }
    }

    pub(crate) fn limited(self, is_limited: bool) -> Self {
        Self { is_limited, ..self }
    }

    pub(crate) fn rebuilt(&self, children: Vec<Arc<dyn ExecutionPlan>>, name: NodeName) -> Self {
        Self {
            name,
            is_limited: self.is_limited,
            ..Self::new(
                Arc::clone(&self.operation),
                children,
                self.mode,
                Arc::clone(&self.properties),
            )
        }
    }

    /// The minimum of the group that it is the top of.
    pub(crate) fn minimum_bytes(&self, resources: Resources) -> Result<usize> {
        let (runs, resources) = match self.mode {
            Mode::Pooled => (1, resources),
            Mode::PartitionWise => {
                (self.partitions().min(resources.drivers()), resources.of_one_driver())
            }
        };
        let compiler = Compiler::dry(resources);
        compiler.top(self)?.for_each(|_| async {});
        Ok(runs * compiler.into_plan().minimum_bytes())
    }

    fn partitions(&self) -> usize {
        self.properties.output_partitioning().partition_count()
    }

    /// Whether memweir's operators take the types of its inputs.
    pub(crate) fn can_run(&self) -> bool {
        self.minimum_bytes(Resources::new(1, 0)).is_ok()
    }
}

impl DisplayAs for MemweirExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", self.operation),
            _ if self.mode == Mode::Pooled => write!(f, "{}: {}", self.name(), self.operation),
            _ => write!(f, "{}: {}, partition-wise", self.name(), self.operation),
        }
    }
}

impl ExecutionPlan for MemweirExec {
    fn name(&self) -> &str {
        self.operation.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.children.iter().collect()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let roots = self.operation.expressions().into_iter();
        apply_expression_roots(roots.chain(self.operation.dynamic_filter()), visit)
    }

    fn dynamic_expressions_produced(&self) -> Vec<Expr> {
        self.operation.dynamic_filter().into_iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(self.rebuilt(children, NodeName::labelled(&self.name.label))))
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        // It would still have the keys of the last execution, which a scan may read before the next.
        if let Some(filter) = self.operation.dynamic_filter()
            && let Some(filter) = filter.downcast_ref::<DynamicFilterPhysicalExpr>()
        {
            filter.reset();
        }
        Ok(Arc::new(self.rebuilt(self.children.clone(), NodeName::labelled(&self.name.label))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let runs: Vec<_> = self.sections.lock().iter().map(Section::profiles).collect();
        (!runs.is_empty()).then(|| metrics::of(&runs))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(query) = Query::of(&context) else {
            return exec_err!("{} runs only under a MemweirQueryExec", self.name());
        };
        let (run, starts) = match self.mode {
            Mode::Pooled => {
                let compiler = Compiler::live(query.resources, context, None);
                let begin = || Run::new(compiler, self, self.partitions()).map(Arc::new);
                (query.run(&self.name, partition, self.partitions(), begin)?, None)
            }
            Mode::PartitionWise => {
                let resources = query.resources.of_one_driver();
                let compiler = Compiler::live(resources, context, Some(partition));
                (Arc::new(Run::new(compiler, self, 1)?), Some(query.starts(&self.name)?))
            }
        };
        Ok(query.watch(self.schema(), run.stream(Arc::clone(&query), starts)))
    }
}
