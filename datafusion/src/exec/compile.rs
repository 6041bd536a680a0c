//! Turns a group of nodes into one plan of memweir's operators.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memweir_operators::{Plan, Resources, Section};

use super::relation::Relation;
use super::{MemweirExec, Sifting, Source};
use crate::error::to_memweir;
use crate::tracked::TrackedExec;

type Input = BoxStream<'static, Result<datafusion::arrow::array::RecordBatch, memweir::Error>>;

pub(super) struct Compiler {
    plan: Plan,
    drivers: usize,
    /// `None` for a plan that is only measured.
    context: Option<Arc<TaskContext>>,
}

impl Compiler {
    pub(super) fn dry(resources: Resources) -> Self {
        Self { plan: Plan::new(resources), drivers: resources.drivers(), context: None }
    }

    pub(super) fn live(resources: Resources, context: Arc<TaskContext>) -> Self {
        Self { context: Some(context), ..Self::dry(resources) }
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
            *node.section.lock() = Some(section.clone());
        }
        let (mut here, mut below) = (Vec::new(), vec![Vec::new(); node.children.len()]);
        for sifting in siftings {
            let sources = node.operation.sources(sifting.column);
            let by_whole_keys = sifting.by_whole_keys || node.operation.makes_groups();
            for &Source { child, column } in &sources {
                below[child].push(Sifting { column, by_whole_keys, ..sifting.clone() });
            }
            here.extend(sources.is_empty().then_some(sifting));
        }
        let inputs = |number: usize, own: Vec<Sifting>| {
            self.child(&node.children[number], [&below[number][..], &own].concat())
        };
        self.plan
            .in_section(&section, || node.operation.compile(&inputs, &node.schema())?.sift(&here))
    }

    fn child(&self, child: &Arc<dyn ExecutionPlan>, siftings: Vec<Sifting>) -> Result<Relation> {
        if let Some(node) = child.downcast_ref() {
            return self.node(node, siftings);
        }
        let partitions = child.output_partitioning().partition_count();
        let drivers = partitions.min(self.drivers);
        let streams = (0..drivers).map(|driver| {
            let own = (driver..partitions).step_by(drivers);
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
