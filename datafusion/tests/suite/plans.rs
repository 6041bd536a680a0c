//! What the rule keeps, what it leaves alone, and what `EXPLAIN` shows.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, Partitioning, collect_partitioned,
};
use datafusion::prelude::SessionContext;
use futures::FutureExt;
use memweir::Runtime;
use memweir_datafusion::SessionMemory;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

async fn sessions(rig: &Rig) -> [SessionContext; 2] {
    let sessions = [rig.session(3), stock(3)];
    for session in &sessions {
        session
            .sql("SET datafusion.optimizer.hash_join_single_partition_threshold = 0")
            .await
            .unwrap();
    }
    tables::register(&mut seeded_rng(), sessions.each_ref());
    sessions
}

#[tokio::test(flavor = "multi_thread")]
async fn each_row_is_in_the_partition_that_the_plan_declares() {
    let [ours, stock] = &sessions(&Rig::forced()).await;
    for sql in
        ["SELECT a.k, b.id FROM a JOIN b ON a.k = b.k", "SELECT s, count(*) FROM a GROUP BY s"]
    {
        let mut results = Vec::new();
        for session in [ours, stock] {
            // DataFusion does not repartition a table that has one partition and fits in a batch.
            session.sql("SET datafusion.execution.batch_size = 100").await.unwrap();
            let plan = plan(session, sql).await;
            assert!(
                matches!(plan.output_partitioning(), Partitioning::Hash(_, 3)),
                "{}",
                text(&plan)
            );
            let partitions = collect_partitioned(plan, session.task_ctx()).await.unwrap();
            let rows = partitions.iter().map(|batches| {
                let mut rows: Vec<String> = batches.iter().flat_map(rows_of).collect();
                rows.sort_unstable();
                rows
            });
            results.push(rows.collect::<Vec<_>>());
        }
        assert_eq!(results[0], results[1], "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_that_came_through_a_join_is_kept() {
    let sql = "SELECT s.id FROM b JOIN sorted s USING (k) ORDER BY s.id";
    for rig in [Rig::forced(), Rig::new(256 * MIB)] {
        let (ours, stock) = (rig.session(1), stock(1));
        tables::register(&mut seeded_rng(), [&ours, &stock]);
        let stock_plan = plan(&stock, sql).await;
        assert_eq!(count(&stock_plan, "SortExec"), 0, "{}", text(&stock_plan));

        let plan = assert_same(&ours, &stock, sql).await;
        assert_eq!(plan.output_ordering(), stock_plan.output_ordering());
        assert_eq!(count(&plan, "MemweirHashJoinExec"), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_that_no_node_shows_is_kept() {
    let queries = [
        "SELECT a.s FROM b JOIN a USING (k) ORDER BY a.id",
        "SELECT a.s FROM b JOIN a USING (k) ORDER BY a.id DESC LIMIT 30",
        "SELECT a.flag, a.s FROM b JOIN a USING (k) ORDER BY a.flag, a.id",
        "SELECT x.s FROM b JOIN sorted x USING (k) ORDER BY x.id",
        "SELECT x.s FROM b JOIN sorted x USING (k) ORDER BY x.id LIMIT 30",
        "SELECT x.s FROM b JOIN sorted x USING (k) ORDER BY x.id OFFSET 30",
        "SELECT x.s FROM b RIGHT JOIN sorted x USING (k) JOIN a ON a.id = x.id ORDER BY x.id",
        "SELECT s FROM sorted WHERE k IN (SELECT k FROM b) ORDER BY id",
        "SELECT x.s, y.s FROM (SELECT * FROM sorted WHERE id < 400) y JOIN sorted x USING (k) ORDER BY x.id, y.id",
        "SELECT sum(id) FROM (SELECT x.id FROM b JOIN sorted x USING (k) ORDER BY x.id LIMIT 30)",
        "SELECT sum(id) FROM (SELECT x.id FROM b JOIN sorted x USING (k) ORDER BY x.id OFFSET 30)",
        "SELECT x.flag, first_value(x.s ORDER BY x.id), last_value(x.s ORDER BY x.id) \
         FROM b JOIN sorted x USING (k) GROUP BY 1 ORDER BY 1",
    ];
    let (rng, rig) = (&mut seeded_rng(), Rig::forced());
    for partitions in [1, 3] {
        let (ours, stock) = (rig.session(partitions), stock(partitions));
        tables::register(rng, [&ours, &stock]);
        for sql in queries {
            let plan = assert_same(&ours, &stock, sql).await;
            assert_eq!(count(&plan, "HashJoinExec"), 0, "{sql}\n{}", text(&plan));
        }
        // Nobody asked for the order that this one has.
        let plan = text(&plan(&ours, "SELECT x.id FROM b JOIN sorted x USING (k) LIMIT 9").await);
        assert!(!plan.contains("keeps order") && !plan.contains("Sort"), "{plan}");
    }
}

/// A host's rule that plans a query in another session, on the same thread.
#[derive(Debug)]
struct PlansElsewhere(SessionState);

impl PhysicalOptimizerRule for PlansElsewhere {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let other = LogicalPlanBuilder::empty(true).build()?;
        self.0.create_physical_plan(&other).now_or_never().expect("it reads nothing")?;
        Ok(plan)
    }

    fn name(&self) -> &str {
        "plans_elsewhere"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plan_made_in_between_does_not_change_which_order_is_kept() {
    let rig = Rig::forced();
    let rule = Arc::new(PlansElsewhere(rig.session(1).state()));
    let state = SessionStateBuilder::from(stock(1).state()).with_physical_optimizer_rule(rule);
    let ours = SessionMemory::new(&rig.runtime).install(state.build().into());
    tables::register(&mut seeded_rng(), [&ours, &stock(1)]);
    for (order, is_kept) in [("ORDER BY x.id", true), ("", false)] {
        let sql = format!("SELECT x.s FROM b JOIN sorted x USING (k) {order} LIMIT 9");
        let plan = text(&plan(&ours, &sql).await);
        assert_eq!(plan.contains("keeps order"), is_kept, "{plan}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_that_are_interleaved_keep_their_hashing() {
    let [ours, stock] = &sessions(&Rig::forced()).await;
    let sql = "SELECT sum(n) FROM (SELECT k, count(*) AS n FROM a GROUP BY k \
               UNION ALL SELECT k, count(*) AS n FROM b GROUP BY k) WHERE k + n > 9";
    assert_eq!(count(&assert_same(ours, stock, sql).await, "MemweirAggregateExec"), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn branches_with_buffers_take_turns_only_if_memory_is_short() {
    let sql = "SELECT n, count(*) FROM (SELECT k, count(*) AS n FROM a GROUP BY k \
               UNION ALL SELECT k, count(*) AS n FROM b GROUP BY k) GROUP BY n";
    for (rig, bounded) in [(Rig::forced(), 1), (Rig::new(1024 * MIB), 0)] {
        let [ours, stock] = &sessions(&rig).await;
        let plan = assert_same(ours, stock, sql).await;
        let unions = ["MemweirUnionExec", "UnionExec"].map(|name| count(&plan, name));
        assert_eq!(unions, [bounded, 1 - bounded], "{}", text(&plan));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sorts_and_aggregations_are_replaced_whatever_the_statistics_say() {
    let session = Rig::new(64 * MIB).session(2);
    for rows in [1_000, 100_000_000] {
        let table = format!("(SELECT value * 7 % 1000003 AS n FROM range(100000000) LIMIT {rows})");
        for (name, sql) in [
            ("MemweirSortExec", format!("SELECT n FROM {table} ORDER BY n")),
            ("MemweirSortExec", format!("SELECT n FROM {table} ORDER BY n LIMIT 5")),
            ("MemweirAggregateExec", format!("SELECT n, count(*) FROM {table} GROUP BY n")),
        ] {
            assert_eq!(count(&plan(&session, &sql).await, name), 1, "{sql}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_replaced_where_nothing_may_spill() {
    let rig = Rig { runtime: Runtime::builder().budget(64 * MIB).spill(false).build().unwrap() };
    let [ours, stock] = &sessions(&rig).await;
    let plan = assert_same(ours, stock, "SELECT a.id FROM a JOIN b USING (k)").await;
    assert_eq!([count(&plan, "MemweirQueryExec"), count(&plan, "HashJoinExec")], [1, 1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn installing_keeps_the_session_and_may_be_repeated() {
    let rig = Rig::new(70 * MIB);
    let (plain, stock) = (stock(16), stock(2));
    tables::register(&mut seeded_rng(), [&plain, &stock]);
    let id = plain.session_id();
    let once = SessionMemory::new(&rig.runtime).label("first").install(plain);
    let twice = SessionMemory::new(&rig.runtime).label("second").install(once);
    assert_eq!((twice.session_id(), twice.copied_config().target_partitions()), (id, 2));

    let plan = assert_same(&twice, &stock, "SELECT a.id FROM a JOIN b USING (k)").await;
    assert_eq!(count(&plan, "MemweirQueryExec"), 1);
    assert_eq!(rig.settle().await.label, "second");

    // As when a table provider gives a plan that it has optimized.
    let state = twice.state();
    let [first, .., last] = state.physical_optimizers() else { panic!("there are more rules") };
    let ordered = "SELECT x.s FROM b JOIN sorted x USING (k) ORDER BY x.id LIMIT 30";
    twice.sql("SET datafusion.execution.target_partitions = 1").await.unwrap();
    for plan in [plan, crate::support::plan(&twice, ordered).await] {
        let again = first.optimize(Arc::clone(&plan), state.config_options()).unwrap();
        assert_eq!(text(&last.optimize(again, state.config_options()).unwrap()), text(&plan));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_analyze_shows_the_counters() {
    let [ours, _] = &sessions(&Rig::forced()).await;
    let sql = "EXPLAIN ANALYZE SELECT a.k, count(*) FROM a JOIN b ON a.id = b.id GROUP BY a.k";
    let report = rows(ours, sql).await.unwrap().concat();
    let line = |name| report.lines().find(|line| line.contains(name)).expect(&report);
    let join = line("MemweirHashJoinExec");
    assert!(join.contains("output_rows=300") && join.contains("peak_mem_used="), "{join}");
    for node in [join, line("MemweirAggregateExec")] {
        assert!(node.contains("spilled_rows=") && !node.contains("spilled_rows=0"), "{node}");
    }
}
