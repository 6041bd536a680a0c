//! Composes operators into pipelines, and pipelines into drivers.
//!
//! A pipeline is a chain from a source to an operator that takes all its input before it gives
//! any. Pipelines run one after another, each on all drivers, so a plan's minimum is that of its
//! largest pipeline, and the bookkeeping of all. Only a join's build side can be told to run beside
//! the pipeline before it, and the two then count as one.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::{BoxStream, StreamExt};
use memweir::spill::{AsyncOperator, Latch, OperatorContext, Stage};
use memweir::{Driver, Lock, Task};

use crate::error::{OperatorError, Outcome, Result};
use crate::resources::Resources;
use crate::rows::pieces;
use crate::section::Section;

pub(crate) type Operator = AsyncOperator<RecordBatch>;
pub(crate) type Port = memweir::spill::Port<RecordBatch>;

const INSTANCE_BYTES: usize = 8 << 10;
const LIST_BYTES: usize = 48 << 10;

/// One operator of a plan, which makes an instance for each driver.
pub(crate) struct Step {
    label: String,
    section: OnceLock<Option<Section>>,
    minimum_bytes: usize,
    workspace_bytes: usize,
    instance: Box<dyn Fn(OperatorContext) -> Operator + Send + Sync>,
}

impl Step {
    pub(crate) fn new(
        label: impl Into<String>,
        minimum_bytes: usize,
        workspace_bytes: usize,
        instance: impl Fn(OperatorContext) -> Operator + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            label: label.into(),
            section: OnceLock::new(),
            minimum_bytes,
            workspace_bytes,
            instance: Box::new(instance),
        })
    }

    fn stage(&self, task: &Task) -> Stage {
        match self.section.get() {
            Some(Some(section)) => section.add_stage(task, &self.label),
            _ => task.repeated_stage(&self.label),
        }
    }

    /// What an instance takes that no minimum holds, before its pipeline runs and after: its
    /// future, its trackers and, if it spills, the lists of where its blocks are.
    fn bookkeeping_bytes(&self) -> usize {
        INSTANCE_BYTES
            + if self.workspace_bytes > 0 { LIST_BYTES + self.workspace_bytes / 32 } else { 0 }
    }
}

/// The steps of each driver.
type Chains = Vec<Vec<Arc<Step>>>;

#[derive(Default)]
struct Pipeline {
    chains: Chains,
    /// The pipeline stops as soon as any of these latches opens.
    stops: Vec<Latch>,
    /// It does not wait for the pipeline just before it.
    starts_early: bool,
}

impl Pipeline {
    fn minimum_bytes(&self) -> usize {
        let steps = self.chains.iter().flatten();
        steps.map(|step| step.minimum_bytes + step.workspace_bytes).sum()
    }
}

/// The pipelines of one query. Start each [`Flow`] from it, and end each one.
#[derive(Clone)]
pub struct Plan {
    pub(crate) resources: Resources,
    pipelines: Arc<Lock<Vec<Pipeline>>>,
    /// The section that new steps are added to.
    section: Arc<Lock<Option<Section>>>,
}

impl Plan {
    /// A plan with no pipelines yet.
    pub fn new(resources: Resources) -> Self {
        Self { resources, pipelines: Arc::default(), section: Arc::default() }
    }

    /// Makes the operators that `add` adds part of `section`, but for those of a section inside it.
    pub fn in_section<R>(&self, section: &Section, add: impl FnOnce() -> R) -> R {
        let outer = self.section.lock().replace(section.clone());
        let result = add();
        *self.section.lock() = outer;
        result
    }

    /// Adds an empty pipeline, which is last in the order of running, and returns its index.
    pub(crate) fn next_pipeline(&self) -> usize {
        let mut pipelines = self.pipelines.lock();
        pipelines.push(Pipeline::default());
        pipelines.len() - 1
    }

    /// Lets the pipeline at `index` run beside the one before it.
    pub(crate) fn start_early(&self, index: usize) {
        if let Some(pipeline) = self.pipelines.lock().get_mut(index) {
            pipeline.starts_early = true;
        }
    }

    fn adopt(&self, step: &Step) {
        step.section.get_or_init(|| self.section.lock().clone());
    }

    /// Starts a flow from batches that are in memory already.
    pub fn batches(&self, schema: SchemaRef, batches: Vec<RecordBatch>) -> Flow {
        let batches = Arc::new(Lock::new(batches.into_iter()));
        let streams = (0..self.resources.drivers()).map(|_| {
            let batches = Arc::clone(&batches);
            futures::stream::iter(std::iter::from_fn(move || batches.lock().next().map(Ok))).boxed()
        });
        self.streams(schema, streams.collect())
    }

    /// Starts a flow from the host's own streams, with one driver for each.
    pub fn streams(
        &self,
        schema: SchemaRef,
        streams: Vec<BoxStream<'static, Outcome<RecordBatch>>>,
    ) -> Flow {
        let (drivers, resources, expected) =
            (streams.len().max(1), self.resources, Arc::clone(&schema));
        let streams = Lock::new(streams.into_iter());
        let step = Step::new("input", 0, 0, move |context| {
            let (stream, schema) = (streams.lock().next(), Arc::clone(&expected));
            Operator::new(&context, async move |mut port: Port| {
                let mut batches = futures::stream::iter(stream).flatten();
                while let Some(batch) = batches.next().await.transpose()? {
                    // Operators trust the plan's schema, so each batch is checked against it.
                    let batch = crate::rows::make_batch(
                        &schema,
                        batch.columns().to_vec(),
                        batch.num_rows(),
                    )?;
                    for piece in pieces(&batch, &resources) {
                        port.send(piece).await;
                    }
                }
                Ok(())
            })
        });
        self.leaf(schema, drivers, step).expand_encodings()
    }

    /// A [`source`](Self::source) whose rows come from outside the plan.
    pub(crate) fn leaf(&self, schema: SchemaRef, drivers: usize, step: Arc<Step>) -> Flow {
        Flow { is_leaf: true, ..self.source(schema, drivers, step) }
    }

    pub(crate) fn source(&self, schema: SchemaRef, drivers: usize, step: Arc<Step>) -> Flow {
        self.adopt(&step);
        let (chains, helpers, upstream) = (vec![vec![step]; drivers], Vec::new(), Vec::new());
        Flow { plan: self.clone(), schema, chains, helpers, upstream, is_leaf: false }
    }

    /// The memory in which it can finish. Give it to the task as its minimum.
    ///
    /// The [crate's docs](crate#memory) say what a very large row or input takes besides.
    pub fn minimum_bytes(&self) -> usize {
        let pipelines = self.pipelines.lock();
        let earlier = std::iter::once(0).chain(pipelines.iter().map(Pipeline::minimum_bytes));
        let at_once = pipelines.iter().zip(earlier).map(|(pipeline, earlier_bytes)| {
            pipeline.minimum_bytes() + if pipeline.starts_early { earlier_bytes } else { 0 }
        });
        let steps = pipelines.iter().flat_map(|pipeline| &pipeline.chains).flatten();
        at_once.max().unwrap_or(0) + steps.map(|step| step.bookkeeping_bytes()).sum::<usize>()
    }

    /// The futures that run it. Spawn them all; each ends with the task's first error, if any.
    pub fn into_drivers(self, task: &Task) -> Vec<Driver<RecordBatch>> {
        let (mut drivers, mut earlier) = (Vec::new(), Vec::new());
        for Pipeline { chains, stops, starts_early } in std::mem::take(&mut *self.pipelines.lock())
        {
            let (mut stages, finished) = (Vec::new(), Latch::new());
            // The last step is common to all chains but the helpers', and is listed after all that
            // feed it.
            let last = chains.last().and_then(|chain| chain.last());
            let feeds = |step: &&Arc<Step>| last.is_some_and(|last| !Arc::ptr_eq(step, last));
            for step in chains.iter().flatten().filter(feeds).chain(last) {
                if !stages.iter().any(|(known, _)| Arc::ptr_eq(known, step)) {
                    stages.push((Arc::clone(step), step.stage(task)));
                }
            }
            for chain in &chains {
                let mut driver = Driver::new(task, RecordBatch::num_rows);
                for (step, stage) in chain
                    .iter()
                    .flat_map(|step| stages.iter().find(|(known, _)| Arc::ptr_eq(known, step)))
                {
                    driver.add(stage, |context| {
                        (step.instance)(context)
                            .with_minimum(step.minimum_bytes)
                            .with_workspace(step.workspace_bytes)
                    });
                }
                // The driver wakes after each earlier pipeline, not only the last, and reports the
                // revocable memory that the pipeline handed to it.
                for latch in &earlier[..earlier.len().saturating_sub(starts_early.into())] {
                    driver.start_after(latch);
                }
                for latch in &stops {
                    driver.stop_on(latch);
                }
                driver.hold(&finished);
                drivers.push(driver);
            }
            earlier.push(finished);
        }
        drivers
    }
}

/// Batches on their way through a [`Plan`]. Each method adds an operator.
#[must_use = "a flow runs only if it is ended, as by `collect`"]
pub struct Flow {
    pub(crate) plan: Plan,
    pub(crate) schema: SchemaRef,
    chains: Chains,
    /// Operators with a driver each, which run beside the chains and give no batches.
    helpers: Vec<Arc<Step>>,
    /// The indices of the earlier pipelines that work for this flow alone.
    upstream: Vec<usize>,
    /// None of its rows come through another pipeline.
    pub(crate) is_leaf: bool,
}

impl Flow {
    /// The schema of its batches.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub(crate) fn resources(&self) -> Resources {
        self.plan.resources
    }

    pub(crate) fn drivers(&self) -> usize {
        self.chains.len()
    }

    pub(crate) fn then(mut self, schema: SchemaRef, step: Arc<Step>) -> Flow {
        self.plan.adopt(&step);
        self.chains.iter_mut().for_each(|chain| chain.push(Arc::clone(&step)));
        Flow { schema, ..self }
    }

    pub(crate) fn helped_by(mut self, helper: Arc<Step>) -> Flow {
        self.plan.adopt(&helper);
        self.helpers.push(helper);
        self
    }

    /// Ends the pipeline in `sink`. It starts after those that were ended before it.
    pub(crate) fn end(self, sink: Arc<Step>) -> Plan {
        let plan = self.plan.clone();
        self.end_in(plan.next_pipeline(), sink);
        plan
    }

    /// Ends the pipeline in `sink`, and goes on from `source`, which is the only reader of the
    /// sink's rows.
    pub(crate) fn through(
        self,
        sink: Arc<Step>,
        schema: SchemaRef,
        drivers: usize,
        source: Arc<Step>,
    ) -> Flow {
        let plan = self.plan.clone();
        let indices = self.end_in(plan.next_pipeline(), sink);
        plan.source(schema, drivers, source).fed_by(indices)
    }

    /// Returns the indices of the pipelines that work for `sink` alone.
    pub(crate) fn end_in(self, index: usize, sink: Arc<Step>) -> Vec<usize> {
        let schema = Arc::clone(&self.schema);
        let Flow { plan, chains, helpers, mut upstream, .. } = self.then(schema, sink);
        if let Some(pipeline) = plan.pipelines.lock().get_mut(index) {
            pipeline.chains =
                helpers.into_iter().map(|helper| vec![helper]).chain(chains).collect();
        }
        upstream.push(index);
        upstream
    }

    pub(crate) fn fed_by(mut self, indices: Vec<usize>) -> Flow {
        self.is_leaf &= indices.is_empty();
        self.upstream.extend(indices);
        self
    }

    /// Stops or skips the pipelines that work for this flow alone, once `unwanted` opens.
    pub(crate) fn stop_upstream_on(&self, unwanted: &Latch) {
        let mut pipelines = self.plan.pipelines.lock();
        for &index in &self.upstream {
            if let Some(pipeline) = pipelines.get_mut(index) {
                pipeline.stops.push(unwanted.clone());
            }
        }
    }

    pub(crate) fn require_plan(&self, plan: &Plan) -> Result<()> {
        let same = Arc::ptr_eq(&self.plan.pipelines, &plan.pipelines);
        same.then_some(())
            .ok_or(OperatorError::InvalidPlan("the two flows belong to different plans"))
    }

    /// Adds the drivers of `other`, whose schema is the same.
    pub(crate) fn beside(mut self, other: Flow) -> Flow {
        self.chains.extend(other.chains);
        self.helpers.extend(other.helpers);
        self.is_leaf &= other.is_leaf;
        self.fed_by(other.upstream)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("resources", &self.resources).finish_non_exhaustive()
    }
}

impl fmt::Debug for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").field("schema", &self.schema).finish_non_exhaustive()
    }
}
