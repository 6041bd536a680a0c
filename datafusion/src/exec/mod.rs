//! The plan nodes that run memweir's operators.
//!
//! Adjacent nodes form a *fragment*: one plan of operators, with no exchange inside it. A
//! partition-wise node under a combined one starts a fragment of its own. DataFusion executes
//! only the fragment's top node. Its [`Placement`] says whether one set of drivers serves
//! all partitions, or each has its own.

pub(crate) mod aggregate;
mod bounds;
mod compile;
mod cutoff;
mod dynamic_filter;
mod early_start;
pub(crate) mod join;
mod keys;
mod metrics;
pub(crate) mod recursion;
mod relation;
mod restore;
pub(crate) mod sort;
pub(crate) mod stateless;
pub(crate) mod window;

use std::fmt;
use std::sync::Arc;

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
pub(crate) use dynamic_filter::reads_dynamic_filter;
use memweir::Lock;
use memweir_operators::{Resources, RuntimeFilter, Section};
use relation::Relation;

use crate::Node;
use crate::query::{NodeId, Query, RunningFragment};
use crate::union::BoundedUnionExec;
use crate::version::reset_filter;

type Expr = Arc<dyn PhysicalExpr>;

/// Which output partitions a node's rows go to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// One set of drivers reads all input partitions, and any output partition may get any row.
    Combined,
    /// As `Combined`, but into one partition, which a [`Pad`](crate::nodes::Pad) above makes the first.
    First,
    /// Each partition has its own drivers. They read the same partition of each child, or all of a
    /// child that has only one.
    PartitionWise,
}

/// A join's runtime filter on its way down the probe side. The join has no use for rows whose value
/// in `column` is NULL or not in `filter`.
#[derive(Clone)]
pub(crate) struct PushedFilter {
    column: usize,
    filter: RuntimeFilter,
    /// The filter has passed an aggregation, so it must drop all rows of a key or none. Expressions
    /// above could fail on a partial aggregate.
    by_whole_keys: bool,
    /// The filter has the build keys of one partition only.
    is_per_partition: bool,
}

/// A column of one of a node's children.
#[derive(Clone, Copy)]
pub(crate) struct ChildColumn {
    child: usize,
    column: usize,
}

impl ChildColumn {
    /// The column of `child` that `expr` is, if it is one.
    fn of(child: usize, expr: &Expr) -> Option<Self> {
        Some(Self { child, column: expr.downcast_ref::<Column>()?.index() })
    }
}

/// What a node does. It displays as its arguments in `EXPLAIN`.
pub(crate) trait Operation: fmt::Debug + fmt::Display + Send + Sync {
    fn name(&self) -> &'static str;

    fn expressions(&self) -> Vec<Expr>;

    /// The dynamic filter that the node publishes to scans.
    fn dynamic_filter(&self) -> Option<Expr> {
        None
    }

    /// The input columns that a runtime filter on output `column` can be pushed to. Dropping the
    /// input rows with some value there must drop only result rows with that value, and change no
    /// others.
    fn pushdown_columns(&self, column: usize) -> Vec<ChildColumn>;

    /// Whether each result row is computed from all input rows with one key.
    fn aggregates(&self) -> bool {
        false
    }

    /// Adds the node's operators to the plan. An error means that they cannot give DataFusion's
    /// exact result.
    fn compile(&self, inputs: &Inputs<'_>, schema: &SchemaRef) -> Result<Relation>;
}

#[derive(Debug)]
pub(crate) struct MemweirExec {
    operation: Arc<dyn Operation>,
    children: Vec<Node>,
    placement: Placement,
    /// These do not depend on the order of the children's rows.
    properties: Arc<PlanProperties>,
    /// The parent is a limit, so output batches are not coalesced.
    is_limited: bool,
    id: NodeId,
    /// The profile of each set of drivers that has run this node.
    sections: Lock<Vec<Section>>,
}

impl MemweirExec {
    pub(crate) fn new(
        operation: Arc<dyn Operation>,
        children: Vec<Node>,
        placement: Placement,
        properties: Arc<PlanProperties>,
    ) -> Self {
        let id = NodeId::new(operation.name());
        Self {
            operation,
            children,
            placement,
            properties,
            is_limited: false,
            id,
            sections: Lock::default(),
        }
    }

    pub(crate) fn limited(self, is_limited: bool) -> Self {
        Self { is_limited, ..self }
    }

    pub(crate) fn rebuilt(&self, children: Vec<Node>, id: NodeId) -> Self {
        Self {
            id,
            is_limited: self.is_limited,
            ..Self::new(
                Arc::clone(&self.operation),
                children,
                self.placement,
                Arc::clone(&self.properties),
            )
        }
    }

    pub(crate) fn id(&self) -> &NodeId {
        &self.id
    }

    /// The minimum of the fragment whose top this node is.
    fn minimum_bytes(&self, resources: Resources) -> Result<usize> {
        let (copies, resources) = match self.is_partition_wise() {
            true => (self.partitions().min(resources.drivers()), resources.of_one_driver()),
            false => (1, resources),
        };
        Ok(copies * Compiler::minimum_bytes(self, resources)?)
    }

    fn start(&self, mut compiler: Compiler, partitions: usize) -> Result<Arc<RunningFragment>> {
        RunningFragment::new(partitions, |output| {
            compiler.compile(self, move |batch| {
                let output = output.clone();
                // `send` fails only after the drivers have been told to stop.
                async move { drop(output.send(batch).await) }
            })
        })
    }

    fn is_partition_wise(&self) -> bool {
        self.placement == Placement::PartitionWise
    }

    /// `child`, if it runs in this node's fragment. A partition-wise child keeps its own drivers.
    fn in_fragment<'a>(&self, child: &'a Node) -> Option<&'a Self> {
        child
            .downcast_ref::<Self>()
            .filter(|it| self.is_partition_wise() || !it.is_partition_wise())
    }

    fn partitions(&self) -> usize {
        self.properties.output_partitioning().partition_count()
    }

    /// Whether memweir's operators support the types of the inputs.
    pub(crate) fn can_run(&self) -> bool {
        self.minimum_bytes(Resources::new(1, 0)).is_ok()
    }
}

impl DisplayAs for MemweirExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "{}", self.operation),
            _ if !self.is_partition_wise() => write!(f, "{}: {}", self.name(), self.operation),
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

    fn children(&self) -> Vec<&Node> {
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

    fn with_new_children(self: Arc<Self>, children: Vec<Node>) -> Result<Node> {
        Ok(Arc::new(self.rebuilt(children, NodeId::new(&self.id.label))))
    }

    fn reset_state(self: Arc<Self>) -> Result<Node> {
        // Otherwise a scan could read the last execution's keys before the next one publishes its
        // own.
        if let Some(filter) = self.operation.dynamic_filter()
            && let Some(filter) = filter.downcast_ref::<DynamicFilterPhysicalExpr>()
        {
            reset_filter(filter)?;
        }
        Ok(Arc::new(self.rebuilt(self.children.clone(), NodeId::new(&self.id.label))))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let profiles: Vec<_> = self.sections.lock().iter().map(Section::profiles).collect();
        (!profiles.is_empty()).then(|| metrics::of(&profiles))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let Some(query) = Query::of(&context) else {
            return exec_err!("{} runs only under a MemweirQueryExec", self.name());
        };
        let (fragment, permits) = if self.is_partition_wise() {
            let compiler = Compiler::new(query.resources.of_one_driver(), context, Some(partition));
            (self.start(compiler, 1)?, Some(query.start_permits(&self.id)?))
        } else {
            let compiler = Compiler::new(query.resources, context, None);
            let start = || self.start(compiler, self.partitions());
            (query.fragment(&self.id, partition, self.partitions(), start)?, None)
        };
        Ok(query.count_until_finished(self.schema(), fragment.stream(Arc::clone(&query), permits)))
    }
}

/// The minimums of the fragments of `plan` that may run at once, added up.
pub(crate) fn minimum_bytes(plan: &Node, resources: Resources) -> Result<usize> {
    fn sum(node: &Node, resources: Resources, is_in_fragment: bool) -> Result<usize> {
        let ours = node.downcast_ref::<MemweirExec>();
        let own_bytes = match ours {
            Some(top) if !is_in_fragment => top.minimum_bytes(resources)?,
            _ => 0,
        };
        let below = node.children().into_iter().map(|child| {
            sum(child, resources, ours.is_some_and(|ours| ours.in_fragment(child).is_some()))
        });
        let mut below = below.collect::<Result<Vec<_>>>()?;
        below.sort_unstable();
        let at_once = match ours {
            // Each input of a fragment has a pipeline of its own, and those take turns. One that
            // starts early has no fragment below it.
            Some(ours) if !ours.is_partition_wise() => 1,
            _ => node.downcast_ref().map_or(below.len(), BoundedUnionExec::branches_at_once),
        };
        Ok(own_bytes + below.iter().rev().take(at_once).sum::<usize>())
    }
    sum(plan, resources, false)
}

/// Items between square brackets, as `EXPLAIN` lists them.
fn list(items: impl IntoIterator<Item: fmt::Display>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", "))
}
