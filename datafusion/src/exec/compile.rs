//! Turns a group of nodes into one plan of memweir's operators.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memweir_operators::{Plan, Resources, Section};

use super::relation::Relation;
use super::{MemweirExec, Mode, Sifting, Source};
use crate::error::to_memweir;
use crate::query::{IsAlone, Query};
use crate::tracked::TrackedExec;

type Input = BoxStream<'static, Result<datafusion::arrow::array::RecordBatch, memweir::Error>>;

pub(super) struct Compiler {
    plan: Plan,
    drivers: usize,
    /// `None` for a plan that is only measured.
    context: Option<Arc<TaskContext>>,
    /// The one that it runs, if the group is partition-wise.
    partition: Option<usize>,
}

/// The children of the node that is being compiled.
pub(crate) struct Inputs<'a> {
    compiler: &'a Compiler,
    node: &'a MemweirExec,
    /// For each child, those that came down from above.
    siftings: Vec<Vec<Sifting>>,
}

impl Inputs<'_> {
    /// Adds a child to the plan, less rows that the sieves turn away. The order of the calls is the
    /// order that they run in.
    pub(super) fn read(&self, child: usize, own: Vec<Sifting>) -> Result<Relation> {
        let siftings = [&self.siftings[child][..], &own].concat();
        self.compiler.child(&self.node.children[child], siftings)
    }

    /// Whether this run reads all partitions of a child.
    pub(super) fn is_whole(&self, child: usize) -> bool {
        self.node.mode == Mode::Pooled || is_broadcast(self.node, child)
    }

    pub(super) fn is_alone(&self) -> IsAlone {
        let query = self.compiler.context.as_deref().and_then(Query::of);
        query.map(|query| Arc::clone(&query.is_alone)).unwrap_or_default()
    }
}

fn is_broadcast(node: &MemweirExec, child: usize) -> bool {
    node.mode == Mode::PartitionWise
        && node.children[child].output_partitioning().partition_count() == 1
}

impl Compiler {
    pub(super) fn dry(resources: Resources) -> Self {
        Self {
            plan: Plan::new(resources),
            drivers: resources.drivers(),
            context: None,
            partition: None,
        }
    }

    pub(super) fn live(
        resources: Resources,
        context: Arc<TaskContext>,
        partition: Option<usize>,
    ) -> Self {
        Self { context: Some(context), partition, ..Self::dry(resources) }
    }

    pub(super) fn into_plan(self) -> Plan {
        self.plan
    }

    pub(super) fn top(&self, node: &MemweirExec) -> Result<Relation> {
        let relation = self.node(node, Vec::new())?;
        // DataFusion's exchanges can set a MiB aside for the strings of each batch, however few.
        Ok(if node.is_limited { relation } else { relation.coalesce() })
    }

    /// Each of `siftings` goes as far down as it can, where it saves the most.
    fn node(&self, node: &MemweirExec, siftings: Vec<Sifting>) -> Result<Relation> {
        let section = Section::new(&node.name.label);
        if self.context.is_some() {
            node.sections.lock().push(section.clone());
        }
        let (mut here, mut below) = (Vec::new(), vec![Vec::new(); node.children.len()]);
        for sifting in siftings {
            let mut sources = node.operation.sources(sifting.column);
            // What is left of a shared build side narrows scans that serve all partitions.
            sources.retain(|source| {
                !(sifting.is_of_one_partition && is_broadcast(node, source.child))
            });
            let by_whole_keys = sifting.by_whole_keys || node.operation.makes_groups();
            for &Source { child, column } in &sources {
                below[child].push(Sifting { column, by_whole_keys, ..sifting.clone() });
            }
            here.extend(sources.is_empty().then_some(sifting));
        }
        let inputs = Inputs { compiler: self, node, siftings: below };
        self.plan
            .in_section(&section, || node.operation.compile(&inputs, &node.schema())?.sift(&here))
    }

    fn child(&self, child: &Arc<dyn ExecutionPlan>, siftings: Vec<Sifting>) -> Result<Relation> {
        if let Some(node) = child.downcast_ref() {
            return self.node(node, siftings);
        }
        let partitions = child.output_partitioning().partition_count();
        let read = match self.partition {
            Some(own) if partitions > 1 => own..own + 1,
            _ => 0..partitions,
        };
        let drivers = read.len().min(self.drivers);
        let streams = (0..drivers).map(|driver| {
            let own = read.clone().skip(driver).step_by(drivers);
            stream::select_all(own.map(|partition| self.partition(child, partition))).boxed()
        });
        let label = TrackedExec::of(child).map_or(child.name(), |tracked| &tracked.name.label);
        self.plan.in_section(&Section::new(label), || {
            Relation::read(&self.plan, child.schema(), streams.collect())?.sift(&siftings)
        })
    }

    /// It is executed only when its pipeline starts, by when its dynamic filters are known.
    fn partition(&self, child: &Arc<dyn ExecutionPlan>, partition: usize) -> Input {
        let child = Arc::clone(child);
        let executed = stream::iter(self.context.clone())
            .map(move |context| child.execute(partition, context));
        executed.try_flatten().map_err(to_memweir).boxed()
    }
}
