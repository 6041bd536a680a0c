//! Sessions under a budget, and ways to look at what they do.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, displayable, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::{FutureExt, TryStreamExt};
use memweir::history::EndedTask;
use memweir::snapshot::TrackerSnapshot;
use memweir::{Lock, Runtime};
use memweir_datafusion::SessionMemory;

pub const MIB: usize = 1 << 20;

pub fn stock(partitions: usize) -> SessionContext {
    SessionContext::new_with_config(SessionConfig::new().with_target_partitions(partitions))
}

/// No test may pass only because a wait timed out.
pub fn patient() -> memweir::RuntimeBuilder {
    Runtime::builder().wait_timeout(Duration::from_secs(86_400))
}

pub struct Rig {
    pub runtime: Runtime,
}

impl Rig {
    pub fn new(budget_bytes: usize) -> Self {
        Self { runtime: patient().budget(budget_bytes).build().unwrap() }
    }

    pub fn forced() -> Self {
        Self { runtime: patient().budget(32 * MIB).force_spill(true).build().unwrap() }
    }

    pub fn session(&self, partitions: usize) -> SessionContext {
        install(SessionMemory::new(&self.runtime), partitions)
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.runtime.snapshot().spill_written_bytes
    }

    /// The trackers of the one query that runs.
    pub fn trackers(&self) -> Vec<TrackerSnapshot> {
        let [query] = self.runtime.active_tasks().try_into().expect("one query runs");
        query.trackers
    }

    /// Waits for every query to end, checks that nothing is held, and returns the last one.
    pub async fn settle(&self) -> EndedTask {
        let store = self.runtime.spill_store();
        until("all queries end", || self.runtime.active_tasks().is_empty()).await;
        until("all spill space is free", || store.is_none_or(|store| store.used_bytes() == 0))
            .await;
        until("no reservation is left", || self.runtime.snapshot().reserved_bytes == 0).await;
        let ended = self.runtime.history().ended_tasks;
        ended.into_iter().max_by_key(|task| task.id).expect("a query has run")
    }
}

/// Keeps `partitions`, though the budget is too small for so many.
pub fn install(memory: SessionMemory, partitions: usize) -> SessionContext {
    let context = memory.install(SessionContext::new());
    let state = context.state_ref();
    state.write().config_mut().options_mut().execution.target_partitions = partitions;
    context
}

/// Lets other tasks run until `is_true`. The deadline only turns a hang into a failure.
pub async fn until(what: &str, mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(50);
    while !is_true() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        tokio::task::yield_now().await;
        std::thread::yield_now();
    }
}

pub async fn plan(context: &SessionContext, sql: &str) -> Arc<dyn ExecutionPlan> {
    context.sql(sql).await.unwrap().create_physical_plan().await.unwrap()
}

pub fn text(plan: &Arc<dyn ExecutionPlan>) -> String {
    displayable(&**plan).indent(false).to_string()
}

/// How many nodes of `plan` have exactly this name.
pub fn count(plan: &Arc<dyn ExecutionPlan>, name: &str) -> usize {
    let below: usize = plan.children().into_iter().map(|child| count(child, name)).sum();
    below + usize::from(plan.name() == name)
}

/// The first node of `plan` that has this name.
pub fn find<'a>(
    plan: &'a Arc<dyn ExecutionPlan>,
    name: &str,
) -> Option<&'a Arc<dyn ExecutionPlan>> {
    let below = || plan.children().into_iter().find_map(|child| find(child, name));
    Some(plan).filter(|plan| plan.name() == name).or_else(below)
}

pub fn rows_of(batch: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let columns =
        batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap());
    let columns: Vec<_> = columns.collect();
    let row = |row| columns.iter().map(|column| format!("{}|", column.value(row))).collect();
    (0..batch.num_rows()).map(row).collect()
}

/// Keeps no batch, since those are charged to the query.
pub async fn run(context: &SessionContext, plan: Arc<dyn ExecutionPlan>) -> Result<Vec<String>> {
    let (schema, mut rows) = (plan.schema(), Vec::new());
    let mut batches = execute_stream(plan, context.task_ctx())?;
    while let Some(batch) = batches.try_next().await? {
        assert_eq!(batch.schema().fields(), schema.fields());
        rows.extend(rows_of(&batch));
    }
    Ok(rows)
}

pub async fn rows(context: &SessionContext, sql: &str) -> Result<Vec<String>> {
    run(context, plan(context, sql).await).await
}

pub const IS_55: bool = cfg!(feature = "datafusion-55");

/// A query that starts with `/* 55 ... */` says why stock DataFusion 55 has no answer to compare with.
pub fn has_answer(sql: &str) -> bool {
    !(IS_55 && sql.starts_with("/* 55 "))
}

/// Checks that both give the same schema and rows, in the same order if the query asks for one, and
/// returns the plan of `ours`.
pub async fn assert_same(
    ours: &SessionContext,
    stock: &SessionContext,
    sql: &str,
) -> Arc<dyn ExecutionPlan> {
    let (our_plan, stock_plan) = (plan(ours, sql).await, plan(stock, sql).await);
    let shown = text(&our_plan);
    assert_eq!(our_plan.schema(), stock_plan.schema(), "{sql}");
    let found = run(ours, Arc::clone(&our_plan)).await;
    let mut found = found.unwrap_or_else(|error| panic!("{sql}\n{shown}{error}"));
    let mut expected = run(stock, stock_plan).await.unwrap();
    if !sql.rsplit(')').next().is_some_and(|end| end.to_lowercase().contains("order by")) {
        found.sort_unstable();
        expected.sort_unstable();
    }
    let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
    assert!(
        difference.is_none() && found.len() == expected.len(),
        "{sql}\n{shown}{} rows for {}; the first that differs, and the right one: {difference:?}",
        found.len(),
        expected.len()
    );
    our_plan
}

type Body =
    Box<dyn FnOnce(Arc<TaskContext>) -> futures::future::BoxFuture<'static, Result<()>> + Send>;

struct Probe(SchemaRef, Lock<Option<Body>>);

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Probe")
    }
}

impl PartitionStream for Probe {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (body, empty) =
            (self.1.lock().take().unwrap(), RecordBatch::new_empty(Arc::clone(&self.0)));
        let batches = body(context).map(|outcome| outcome.map(|()| empty)).into_stream();
        Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.0), batches))
    }
}

/// Adds the table `probe`, whose scan runs `body` as one of DataFusion's operators and has no rows.
pub fn add_probe<F: Future<Output = Result<()>> + Send + 'static>(
    context: &SessionContext,
    body: impl FnOnce(Arc<TaskContext>) -> F + Send + 'static,
) {
    let schema = Arc::new(Schema::new(vec![Field::new("value", DataType::Int64, false)]));
    let body: Body = Box::new(|context| body(context).boxed());
    let probe = Arc::new(Probe(Arc::clone(&schema), Lock::new(Some(body))));
    let table = StreamingTable::try_new(schema, vec![probe]).unwrap();
    context.register_table("probe", Arc::new(table)).unwrap();
}

/// Runs `body` as the one operator of a query.
pub fn as_operator<F, B>(
    context: &SessionContext,
    body: B,
) -> impl Future<Output = Result<()>> + use<F, B>
where
    B: FnOnce(Arc<TaskContext>) -> F + Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    add_probe(context, body);
    let context = context.clone();
    async move { rows(&context, "SELECT * FROM probe").await.map(drop) }
}

/// The rows of stock DataFusion's plan for `sql`, run by a table of `context`, where no rule sees it.
pub async fn rows_inside_a_table(context: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let (hidden, found) = (plan(&stock(1), sql).await, Arc::new(Lock::new(Vec::new())));
    let rows = Arc::clone(&found);
    let scan = as_operator(context, async move |context| {
        let batches = execute_stream(hidden, context)?;
        batches.map_ok(|batch| rows.lock().extend(rows_of(&batch))).try_collect().await
    });
    scan.await.map(|()| found.lock().clone())
}
