//! Hosts that build their own session state, or their own physical plans.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, collect_partitioned, execute_stream,
};
use datafusion::prelude::SessionContext;
use futures::TryStreamExt;
use memweir_datafusion::{PlanNeeds, SessionMemory};
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

type Node = Arc<dyn ExecutionPlan>;

fn rewritten(rig: &Rig, host: &SessionContext, plan: Node) -> Node {
    SessionMemory::new(&rig.runtime).rewrite(plan, &host.task_ctx(), PlanNeeds::default()).unwrap()
}

fn sorted(mut rows: Vec<String>) -> Vec<String> {
    rows.sort_unstable();
    rows
}

async fn partitions(host: &SessionContext, plan: Node) -> Vec<Vec<String>> {
    let partitions = collect_partitioned(plan, host.task_ctx()).await.unwrap();
    partitions.iter().map(|batches| sorted(batches.iter().flat_map(rows_of).collect())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_state_of_the_hosts_own_spills() {
    let rig = Rig::forced();
    let state = SessionStateBuilder::new_with_default_features().build();
    let state = SessionMemory::new(&rig.runtime).install_in_state(state);
    let (ours, stock) = (SessionContext::new_with_state(state), stock(2));
    tables::register(&mut seeded_rng(), [&ours, &stock]);
    assert_same(&ours, &stock, "SELECT s, count(*) FROM a GROUP BY s").await;
    assert!(rig.spilled_bytes() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rewritten_plan_spills_and_keeps_each_partitions_rows() {
    let (rig, host) = (Rig::forced(), stock(3));
    tables::register(&mut seeded_rng(), [&host, &stock(1)]);
    for sql in [
        "SELECT s, count(*), median(m) FROM a GROUP BY s",
        "SELECT id, rank() OVER (PARTITION BY k ORDER BY m) FROM a",
    ] {
        let (before, ours) = (rig.spilled_bytes(), rewritten(&rig, &host, plan(&host, sql).await));
        let expected = partitions(&host, plan(&host, sql).await).await;
        assert!(partitions(&host, Arc::clone(&ours)).await == expected, "{sql}\n{}", text(&ours));
        assert!(rig.spilled_bytes() > before, "{sql}");
    }
    rig.settle().await;
}

fn is_first(node: &Node) -> bool {
    node.downcast_ref::<AggregateExec>().is_some_and(|it| *it.mode() == AggregateMode::Partial)
}

fn first_stage(node: &Node) -> Node {
    if is_first(node) { Arc::clone(node) } else { first_stage(node.children()[0]) }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_stage_of_grouping_sets_leaves_room_for_its_copy() {
    let (rig, host) = (Rig::new(64 * MIB), stock(2));
    let sql = "SELECT count(*) FROM range(800000) GROUP BY GROUPING SETS ((value), (-value))";
    let first = rewritten(&rig, &host, first_stage(&plan(&host, sql).await));
    let states = execute_stream(first, host.task_ctx()).unwrap();
    let rows = states.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await;
    assert_eq!(rows.unwrap(), 1_600_000);
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes < 32 * MIB, "{peak_bytes}");
}

/// As on a cluster, each stage runs as a plan of its own, and either may be DataFusion's.
#[tokio::test(flavor = "multi_thread")]
async fn the_stages_of_an_aggregation_run_apart() {
    let (rig, rng) = (Rig::forced(), &mut seeded_rng());
    // With one partition, DataFusion plans one stage.
    let host = loop {
        let host = stock(3);
        tables::register(rng, [&host, &stock(1)]);
        if plan(&host, "SELECT k FROM a").await.output_partitioning().partition_count() > 1 {
            break host;
        }
    };
    for sql in [
        "SELECT s, count(*), count(f), sum(m), avg(m), avg(id), min(id / 4.0), max(d) FROM a GROUP BY s",
        "SELECT k, round(stddev(id), 4), bool_or(flag), sum(id) FILTER (WHERE flag) FROM a GROUP BY k",
        "SELECT flag, median(f), count(DISTINCT s), sum(DISTINCT k), count(*), max(s) FROM a GROUP BY flag",
        "SELECT k, array_agg(s ORDER BY id), array_sort(array_agg(m)), count(*) FROM a GROUP BY k",
        "SELECT f, first_value(s ORDER BY m, id), last_value(d ORDER BY id) FROM a GROUP BY f",
        "SELECT median(m), count(DISTINCT k), count(DISTINCT s), count(*) FROM a WHERE k % 7 = 9",
        "SELECT round(corr(id, m), 4), approx_distinct(k), median(m) FROM a",
        "SELECT k, flag, count(*), median(m), grouping(k, flag) FROM a GROUP BY ROLLUP (k, flag)",
    ] {
        let sql = &tables::for_percentiles(sql);
        let expected = sorted(rows(&host, sql).await.unwrap());
        for are_ours in [[true, true], [true, false], [false, true]] {
            let of_stage = |stage: usize, plan| {
                if are_ours[stage] { rewritten(&rig, &host, plan) } else { plan }
            };
            let whole = plan(&host, sql).await;
            let first = first_stage(&whole);
            let (schema, first) = (first.schema(), of_stage(0, first));
            assert!(first.output_partitioning().partition_count() > 1, "{sql}");
            let states = collect_partitioned(first, host.task_ctx()).await.unwrap();
            let states: Node = MemorySourceConfig::try_new_exec(&states, schema, None).unwrap();
            let last = whole.transform_down(|node| match is_first(&node) {
                true => Ok(Transformed::yes(Arc::clone(&states))),
                false => Ok(Transformed::no(node)),
            });
            let last = of_stage(1, last.unwrap().data);
            let shown = text(&last);
            assert_eq!(count(&last, "MemweirAggregateExec") > 0, are_ours[1], "{sql}\n{shown}");
            let found = sorted(run(&host, last).await.unwrap());
            let difference = found.iter().zip(&expected).find(|(found, right)| found != right);
            assert_eq!((difference, found.len()), (None, expected.len()), "{sql}, {are_ours:?}");
        }
    }
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrency_divides_each_querys_ceiling() {
    let rig = Rig::new(256 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).concurrency(4), 1);
    let probe = as_operator(&session, async |context| {
        assert!(
            matches!(context.memory_pool().memory_limit(), MemoryLimit::Finite(it) if it == 64 * MIB)
        );
        Ok(())
    });
    probe.await.unwrap();
}
