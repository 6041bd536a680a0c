//! `execute(partition)` gives that partition's rows, whatever else runs, in any order, and alone.

use std::sync::Arc;

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::catalog::MemTable;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, collect, collect_partitioned,
};
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use memweir::history::TaskOutcome;
use memweir_testing::seeded_rng;

use crate::lifecycle::LARGE_JOIN;
use crate::support::*;
use crate::tables;

type Plan = Arc<dyn ExecutionPlan>;

fn sorted(batches: &[RecordBatch]) -> Vec<String> {
    let mut rows: Vec<String> = batches.iter().flat_map(rows_of).collect();
    rows.sort_unstable();
    rows
}

async fn drain(batches: SendableRecordBatchStream) -> Vec<String> {
    sorted(&batches.try_collect::<Vec<_>>().await.unwrap())
}

async fn alone(session: &SessionContext, plan: &Plan, partition: usize) -> Vec<String> {
    drain(plan.execute(partition, session.task_ctx()).unwrap()).await
}

async fn together(session: &SessionContext, plan: Plan) -> Vec<Vec<String>> {
    let partitions = collect_partitioned(plan, session.task_ctx()).await.unwrap();
    partitions.iter().map(|batches| sorted(batches)).collect()
}

/// Runs the partitions of `sql` in every way, and returns the rows that each gave every time.
async fn in_every_way(session: &SessionContext, sql: &str) -> Vec<Vec<String>> {
    let plan = plan(session, sql).await;
    let (about, expected) =
        (format!("{sql}\n{}", text(&plan)), together(session, Arc::clone(&plan)).await);
    for (partition, expected) in expected.iter().enumerate().rev() {
        assert!(alone(session, &plan, partition).await == *expected, "backwards: {about}");
    }
    for (partition, expected) in expected.iter().enumerate() {
        let copy = reset_plan_states(Arc::clone(&plan)).unwrap();
        assert!(alone(session, &copy, partition).await == *expected, "on a copy: {about}");
    }
    let last = expected.len() - 1;
    plan.execute(last, session.task_ctx()).unwrap().next().await.transpose().unwrap();
    assert!(alone(session, &plan, last).await == expected[last], "retried: {about}");

    let at_once = [(); 3].map(|()| {
        let (session, plan) = (session.clone(), Arc::clone(&plan));
        tokio::spawn(async move { together(&session, plan).await })
    });
    for found in try_join_all(at_once).await.unwrap() {
        assert!(found == expected, "three at once: {about}");
    }
    expected
}

async fn set(sessions: [&SessionContext; 2], setting: &str) {
    for session in sessions {
        session.sql(&format!("SET datafusion.{setting}")).await.unwrap();
    }
}

/// Calls `check` with both sessions, for joins that share their build side and for those that split it.
async fn for_both_join_modes(check: impl AsyncFn(&SessionContext, &SessionContext)) {
    for (rig, threshold) in [(Rig::forced(), 0), (Rig::forced(), 1 << 30), (Rig::new(256 * MIB), 0)]
    {
        let (ours, stock) = (rig.session(3), stock(3));
        tables::register(&mut seeded_rng(), [&ours, &stock]);
        set([&ours, &stock], "execution.batch_size = 100").await;
        let threshold = format!("optimizer.hash_join_single_partition_threshold = {threshold}");
        set([&ours, &stock], &threshold).await;
        check(&ours, &stock).await;
        rig.settle().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_has_the_rows_that_it_has_in_datafusion() {
    let queries = [
        "SELECT a.k, b.id FROM a JOIN b ON a.k = b.k",
        "SELECT a.s, b.id FROM a JOIN b ON a.k + 1 = b.id",
        "SELECT a.id, b.id FROM a LEFT JOIN b USING (k)",
        "SELECT id FROM a WHERE k IN (SELECT k FROM b WHERE flag)",
        "SELECT a.id, b.id, c.id FROM a JOIN b USING (k) JOIN b c ON a.id + b.id = c.id",
        "SELECT count(*), max(id) FROM a GROUP BY s",
        "SELECT id, rank() OVER (PARTITION BY k ORDER BY id) FROM a",
        "SELECT a.id FROM a JOIN b USING (k) WHERE a.m > (SELECT avg(m) FROM b)",
    ];
    for_both_join_modes(async |ours, stock| {
        for sql in queries {
            let expected = together(stock, plan(stock, sql).await).await;
            let shown = text(&plan(ours, sql).await);
            assert!(expected.len() > 1 && !shown.contains(" HashJoinExec"), "{sql}\n{shown}");
            assert!(in_every_way(ours, sql).await == expected, "{sql}\n{shown}");
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_datafusion_gives_to_any_partition_always_go_to_the_same() {
    let queries = [
        "SELECT a.id, b.id FROM a FULL JOIN b USING (k)",
        "SELECT a.id, b.id FROM b LEFT JOIN a USING (k)",
        "SELECT id FROM b WHERE k NOT IN (SELECT k FROM a WHERE flag AND k IS NOT NULL)",
        "SELECT n * n FROM (SELECT id AS n FROM a JOIN (SELECT k FROM b) USING (k) ORDER BY 1 OFFSET 9)",
        "SELECT a.id FROM a JOIN b USING (k) UNION ALL SELECT count(*) FROM a GROUP BY s",
    ];
    for_both_join_modes(async |ours, stock| {
        for sql in queries {
            let mut found = in_every_way(ours, sql).await.concat();
            found.sort_unstable();
            let expected = collect(plan(stock, sql).await, stock.task_ctx()).await.unwrap();
            assert!(found == sorted(&expected), "{sql}");
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn round_robin_batches_do_not_move_between_executions() {
    let session = Rig::forced().session(1);
    let pairs =
        session.sql("SELECT value FROM range(9000) a JOIN range(20000) b USING (value)").await;
    let dealt = pairs.unwrap().repartition(datafusion::prelude::Partitioning::RoundRobinBatch(4));
    session.register_table("dealt", dealt.unwrap().into_view()).unwrap();
    session.sql("SET datafusion.execution.target_partitions = 4").await.unwrap();
    session.sql("SET datafusion.execution.batch_size = 100").await.unwrap();
    assert_eq!(in_every_way(&session, "SELECT value * 2 FROM dealt").await.concat().len(), 9000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_of_a_scan_reads_its_own_files() {
    let folder = tempfile::tempdir().unwrap();
    let session = sharing_build_sides(&Rig::new(256 * MIB), 3).await;
    add_files(&session, folder.path()).await;
    for sql in ["SELECT n FROM t", "SELECT n FROM range(900) JOIN t ON n = value"] {
        let partitions = in_every_way(&session, sql).await;
        assert!(
            partitions.len() == 3
                && partitions.iter().all(|rows| rows.len() == partitions[0].len())
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn batches_from_a_merge_or_a_pruned_scan_do_not_move_between_executions() {
    let (folder, session) = (tempfile::tempdir().unwrap(), Rig::new(256 * MIB).session(4));
    add_files(&session, folder.path()).await;
    session.sql("SET datafusion.execution.batch_size = 200").await.unwrap();
    session.sql("SET datafusion.execution.parquet.pushdown_filters = true").await.unwrap();
    session.sql("CREATE TABLE few AS SELECT value AS n FROM range(7000, 7900)").await.unwrap();
    for (sql, rows) in [
        ("SELECT n + 1 FROM (SELECT n FROM t LIMIT 20000) WHERE n % 2 = 0", 7500),
        (
            "SELECT r FROM (SELECT n, rank() OVER (ORDER BY n % 5) r FROM t) WHERE (r + n) % 3 = 0",
            5000,
        ),
        ("SELECT n FROM t WHERE n NOT IN (SELECT n FROM few) OR n = 7000", 14_101),
        ("SELECT n FROM few JOIN t USING (n)", 900),
    ] {
        assert_eq!(in_every_way(&session, sql).await.concat().len(), rows, "{sql}");
    }
}

/// A table `t` of the numbers `n` below 15,000, in three files.
async fn add_files(session: &SessionContext, folder: &std::path::Path) {
    let path = folder.to_str().unwrap();
    for file in 0..3 {
        let copy = format!(
            "COPY (SELECT value * 3 + {file} AS n FROM range(5000)) TO '{path}/{file}.parquet'"
        );
        rows(session, &copy).await.unwrap();
    }
    session.register_parquet("t", path, ParquetReadOptions::default()).await.unwrap();
}

/// Its joins build on their left table, and share that among the partitions of the right one.
async fn sharing_build_sides(rig: &Rig, partitions: usize) -> SessionContext {
    let session = rig.session(partitions);
    session.sql("SET datafusion.optimizer.repartition_joins = false").await.unwrap();
    session.sql("SET datafusion.optimizer.join_reordering = false").await.unwrap();
    session
}

/// A table `name` whose partition `p` has the numbers from `p * rows`, as after a shuffle by range.
fn add_numbers(session: &SessionContext, name: &str, partitions: i64, rows: i64) {
    let batch = |p: i64| {
        let numbers = Arc::new(Int64Array::from_iter_values(p * rows..(p + 1) * rows));
        RecordBatch::try_from_iter([("n", numbers as _)]).unwrap()
    };
    let table =
        MemTable::try_new(batch(0).schema(), (0..partitions).map(|p| vec![batch(p)]).collect());
    session.register_table(name, Arc::new(table.unwrap())).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_that_runs_alone_reads_no_other() {
    let session = sharing_build_sides(&Rig::new(256 * MIB), 4).await;
    add_numbers(&session, "t", 4, 1000);
    // The key of the first partition's first row cannot be computed.
    let plan = plan(&session, "SELECT n FROM range(9) JOIN t ON value = 3000 / n").await;
    assert!(text(&plan).contains("partition-wise"), "{}", text(&plan));
    assert_eq!(alone(&session, &plan, 2).await.len(), 1000);
}

#[tokio::test(flavor = "multi_thread")]
async fn hundreds_of_partitions_take_turns_in_little_memory() {
    let rig = Rig::new(32 * MIB);
    let session = sharing_build_sides(&rig, 2).await;
    add_numbers(&session, "t", 300, 100);
    let plan = plan(&session, "SELECT n FROM range(50) JOIN t ON value = n % 100").await;
    assert_eq!(plan.output_partitioning().partition_count(), 300);
    assert_eq!(run(&session, plan).await.unwrap().len(), 15_000);
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shared_build_side_is_computed_once_and_may_be_larger_than_memory() {
    let rig = Rig::new(24 * MIB);
    let session = sharing_build_sides(&rig, 2).await;
    add_numbers(&session, "t", 2, 50_000);
    session.sql("SET datafusion.execution.batch_size = 1000").await.unwrap();
    let sql = "SELECT value, left(text, 36) FROM \
        (SELECT value, repeat(uuid(), 15) AS text FROM range(50000)) JOIN t ON value = n % 50000";
    let plan = plan(&session, sql).await;
    assert_eq!(count(&plan, "MemweirBroadcastExec"), 1, "{}", text(&plan));
    let mut partitions = Vec::new();
    for partition in 0..2 {
        let batches = plan.execute(partition, session.task_ctx()).unwrap();
        let mut rows = batches.map_ok(|batch| rows_of(&batch)).try_concat().await.unwrap();
        rows.sort_unstable();
        partitions.push(rows);
    }
    assert!(partitions[0].len() == 50_000 && partitions[0] == partitions[1]);
    drop(plan);
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_query_waits_for_partitions_that_may_never_run() {
    let rig = Rig::new(32 * MIB);
    let session = rig.session(3);
    let plan = plan(&session, &LARGE_JOIN.replace("4000000", "200000")).await;
    assert_eq!(plan.output_partitioning().partition_count(), 3);
    let (mut rows, mut batch_count) = (0, 0);
    for partition in 0..3 {
        let mut batches = plan.execute(partition, session.task_ctx()).unwrap();
        while let Some(batch) = batches.try_next().await.unwrap() {
            (rows, batch_count) = (rows + batch.num_rows(), batch_count + 1);
        }
        until("the query ends", || rig.runtime.active_tasks().is_empty()).await;
        // The first has kept the rows of the others on disk, and the join does not run again.
        let ended = rig.runtime.history().ended_tasks.into_iter().max_by_key(|task| task.id);
        let ended = ended.unwrap();
        assert_eq!(ended.spill_written_bytes > 0, partition == 0, "{ended:?}");
    }
    assert!(rows == 199_994 && batch_count < rows / 10, "{rows} in {batch_count}");
    assert_eq!(rig.settle().await.outcome, TaskOutcome::Finished);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_runs_after_another_was_dropped_unfinished() {
    let rig = Rig::new(256 * MIB);
    let (session, stock) = (rig.session(2), stock(2));
    let sql = "SELECT value FROM range(0, 900000, 3) a JOIN range(900000) b USING (value)";
    let (expected, plan) =
        (together(&stock, plan(&stock, sql).await).await, plan(&session, sql).await);
    plan.execute(0, session.task_ctx()).unwrap().next().await.unwrap().unwrap();
    assert_eq!(rig.settle().await.outcome, TaskOutcome::Cancelled);
    assert!(alone(&session, &plan, 1).await == expected[1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn executions_of_a_top_k_overlap_without_sharing_a_threshold() {
    let session = Rig::new(256 * MIB).session(2);
    let plan =
        plan(&session, "SELECT value % 1000 FROM range(100000) ORDER BY 1 DESC LIMIT 2").await;
    for stream in [(); 2].map(|()| plan.execute(0, session.task_ctx()).unwrap()) {
        assert_eq!(drain(stream).await, ["999|"; 2]);
    }
    assert_eq!(alone(&session, &plan, 0).await, ["999|"; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_that_were_made_beforehand_do_not_inherit_a_threshold() {
    let session = Rig::new(256 * MIB).session(2);
    let plan = plan(&session, "SELECT value % 1000 FROM range(100000) ORDER BY 1 LIMIT 2").await;
    for copy in [(); 2].map(|()| reset_plan_states(Arc::clone(&plan)).unwrap()) {
        assert_eq!(alone(&session, &copy, 0).await, ["0|"; 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_that_stay_datafusions_need_no_other_partition() {
    let runtime = memweir::Runtime::builder().budget(256 * MIB).spill(false).build().unwrap();
    let (folder, session) =
        (tempfile::tempdir().unwrap(), sharing_build_sides(&Rig { runtime }, 3).await);
    add_files(&session, folder.path()).await;
    for (sql, rows) in [
        ("SELECT n FROM range(900) JOIN t ON value = n", 900),
        ("SELECT value, n FROM range(-5, 5) LEFT JOIN t ON value = n", 10),
        ("SELECT value, n FROM range(3) LEFT JOIN t ON value > n", 4),
    ] {
        assert_eq!(in_every_way(&session, sql).await.concat().len(), rows, "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn executions_that_overlap_do_not_narrow_each_others_scans() {
    let (folder, session) =
        (tempfile::tempdir().unwrap(), sharing_build_sides(&Rig::new(256 * MIB), 1).await);
    add_files(&session, folder.path()).await;
    session.sql("SET datafusion.execution.parquet.pushdown_filters = true").await.unwrap();
    let one_key = "SELECT CAST(random() * 14000 AS BIGINT) AS k FROM range(1)";
    let plan = plan(&session, &format!("SELECT n FROM ({one_key}) JOIN t ON k = n")).await;
    let streams =
        [(); 8].map(|()| tokio::spawn(drain(plan.execute(0, session.task_ctx()).unwrap())));
    assert!(try_join_all(streams).await.unwrap().iter().all(|rows| rows.len() == 1));
}

/// Plans its query in full for each scan.
#[derive(Debug)]
struct Planning(datafusion::logical_expr::LogicalPlan);

#[async_trait::async_trait]
impl datafusion::catalog::TableProvider for Planning {
    fn schema(&self) -> datafusion::arrow::datatypes::SchemaRef {
        Arc::clone(self.0.schema().inner())
    }

    fn table_type(&self) -> datafusion::logical_expr::TableType {
        datafusion::logical_expr::TableType::View
    }

    async fn scan(
        &self,
        state: &dyn datafusion::catalog::Session,
        _: Option<&crate::query_file::job::scan::Columns>,
        _: &[datafusion::logical_expr::Expr],
        _: Option<usize>,
    ) -> datafusion::common::Result<Plan> {
        state.create_physical_plan(&self.0).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plan_inside_another_keeps_its_exchanges() {
    for_both_join_modes(async |ours, stock| {
        for join in ["JOIN", "FULL JOIN"] {
            for session in [ours, stock] {
                let pairs = format!("SELECT a.id AS x, b.id AS y FROM a {join} b USING (k)");
                let pairs = session.sql(&pairs).await.unwrap().into_unoptimized_plan();
                session.deregister_table("pairs").unwrap();
                session.register_table("pairs", Arc::new(Planning(pairs))).unwrap();
            }
            for sql in
                ["SELECT x + 1, y FROM pairs", "SELECT x, y, b.s FROM pairs JOIN b ON x = id"]
            {
                assert_same(ours, stock, sql).await;
                in_every_way(ours, sql).await;
            }
        }
    })
    .await;
}
