//! How a query starts, is seen, fails and ends.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::error::ArrowError;
use datafusion::common::DataFusionError;
use datafusion::common::runtime::SpawnedTask;
use futures::{StreamExt, TryStreamExt};
use memweir::history::TaskOutcome;
use memweir::snapshot::TaskState;
use memweir_datafusion::SessionMemory;

use crate::support::*;

/// Its build side alone takes 20 MiB and more.
pub const LARGE_JOIN: &str = "SELECT a.text, b.value FROM \
    (SELECT value * 7 % 100003 AS n, repeat(CAST(value AS VARCHAR), 40) AS text FROM range(100000)) a \
    JOIN (SELECT value, value * 11 % 100003 AS n FROM range(4000000)) b ON a.n = b.n";

pub fn assert_exhausted(error: &DataFusionError, part: &str) {
    assert!(
        matches!(error, DataFusionError::ResourcesExhausted(text) if text.contains(part)),
        "{error:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_a_stream_frees_everything_though_the_plan_is_kept() {
    let rig = Rig::new(16 * MIB);
    let session = rig.session(2);
    let plan = plan(&session, LARGE_JOIN).await;
    let mut batches =
        datafusion::physical_plan::execute_stream(Arc::clone(&plan), session.task_ctx()).unwrap();
    batches.next().await.unwrap().unwrap();
    let labels: Vec<String> = rig.trackers().into_iter().map(|tracker| tracker.label).collect();
    for operator in ["MemweirHashJoinExec #", "ProjectionExec #", "LazyMemoryExec #"] {
        assert!(labels.iter().any(|label| label.starts_with(operator)), "{labels:?}");
    }
    assert!(rig.spilled_bytes() > 0);

    drop(batches);
    assert_eq!(rig.settle().await.outcome, TaskOutcome::Cancelled);
    drop(plan);
    // What is left is what DataFusion and tokio set up on first use.
    until("the memory is free", || rig.runtime.used_bytes() < 16 << 10).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_stops_one_join_and_the_query_goes_on() {
    let rig = Rig::new(32 * MIB);
    let sql = format!("SELECT count(*) FROM (({LARGE_JOIN}) LIMIT 3) CROSS JOIN range(300000)");
    assert_eq!(rows(&rig.session(2), &sql).await.unwrap(), ["900000|"]);
    assert_eq!(rig.settle().await.outcome, TaskOutcome::Finished);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_gets_the_first_rows_of_a_join_at_once() {
    let sql = "SELECT * FROM range(10) b JOIN range(1000000000000000) a USING (value) LIMIT 1";
    assert_eq!(rows(&Rig::new(256 * MIB).session(2), sql).await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_that_nobody_polls_is_still_revoked() {
    let rig = Rig::new(80 * MIB);
    let mut idle = rig.session(1).sql(LARGE_JOIN).await.unwrap().execute_stream().await.unwrap();
    idle.next().await.unwrap().unwrap();
    assert_eq!(rig.spilled_bytes(), 0);

    let neighbour = rig.runtime.query("neighbour").start().unwrap();
    let room = neighbour.reserve(80 * MIB - rig.runtime.used_bytes() / 2).await;
    assert!(room.is_ok() && rig.spilled_bytes() > 0, "{room:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_operator_spawns_is_charged_to_it() {
    let rig = Arc::new(Rig::new(64 * MIB));
    let seen = Arc::clone(&rig);
    let outcome = as_operator(&rig.session(1), async move |_| {
        let in_task = SpawnedTask::spawn(async { vec![1u8; MIB] }).await.unwrap();
        let on_thread = SpawnedTask::spawn_blocking(|| vec![1u8; 2 * MIB]).await.unwrap();
        let trackers = seen.trackers();
        let own = trackers.iter().find(|tracker| tracker.label.starts_with("StreamingTableExec #"));
        assert!(own.unwrap().used_bytes >= in_task.len() + on_thread.len(), "{trackers:?}");
        Ok(())
    });
    outcome.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_leaks_fails_alone() {
    let rig = Rig::new(64 * MIB);
    let (leaky, neighbour) = (rig.session(1), rig.session(1));
    let mut calm =
        neighbour.sql("SELECT * FROM range(100000)").await.unwrap().execute_stream().await.unwrap();
    let first_rows = calm.next().await.unwrap().unwrap().num_rows();

    let leak = as_operator(&leaky, async |_| {
        let mut hoard = Vec::new();
        while hoard.len() < 1000 {
            hoard.push(vec![1u8; MIB]);
            tokio::task::yield_now().await;
        }
        Ok(())
    });
    assert_exhausted(&leak.await.unwrap_err(), "StreamingTableExec");
    let rows = calm.try_fold(first_rows, async |rows, batch| Ok(rows + batch.num_rows())).await;
    assert_eq!(rows.unwrap(), 100_000);
    rig.settle().await;
    assert!(rig.runtime.peak_bytes() < 70 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancellation_reaches_a_query_that_waits_for_input() {
    let rig = Rig::new(64 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).timeout(Duration::from_millis(1)), 2);
    add_probe(&session, |_| std::future::pending());
    let error =
        rows(&session, "SELECT * FROM probe JOIN range(9) USING (value)").await.unwrap_err();
    assert_exhausted(&error, "time");
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_that_cannot_spill_fails_its_query_at_once() {
    let rig = Rig::new(256 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).query_limit(16 * MIB), 2);
    let sql = "SELECT array_agg(value) FROM range(100000000)";
    let error = rows_inside_a_table(&session, sql).await.unwrap_err();
    assert_exhausted(&error, "16.0 MiB");
    assert_eq!(rig.settle().await.outcome, TaskOutcome::OutOfMemory);

    let tiny = install(SessionMemory::new(&rig.runtime).query_limit(MIB), 2);
    assert_exhausted(&rows(&tiny, LARGE_JOIN).await.unwrap_err(), "1.0 MiB");
}

#[tokio::test(flavor = "multi_thread")]
async fn queries_that_block_each_other_lose_one_and_the_other_finishes() {
    let (rig, all_hold) = (Rig::new(128 * MIB), Arc::new(tokio::sync::Barrier::new(2)));
    let queries = [(); 2].map(|()| {
        let (session, all_hold) = (rig.session(2), Arc::clone(&all_hold));
        add_probe(&session, async move |_| {
            let tracker = memweir::MemTracker::current().unwrap();
            let _first = tracker.try_reserve(30 * MIB).unwrap();
            all_hold.wait().await;
            let second = tracker.reserve(60 * MIB).await;
            second.map(drop).map_err(|error| DataFusionError::External(error.into()))
        });
        let sql = "SELECT count(*) FROM probe JOIN range(9) USING (value)";
        tokio::spawn(async move { rows(&session, sql).await })
    });
    let outcomes = futures::future::try_join_all(queries).await.unwrap();
    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    assert_eq!(errors.len(), 1, "{errors:?}");
    assert_exhausted(&errors[0], "128.0 MiB");
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_queues_until_its_minimum_is_free() {
    let rig = Rig::new(32 * MIB);
    let (session, holder) =
        (rig.session(1), rig.runtime.query("holder").minimum(30 * MIB).start().unwrap());
    let query =
        tokio::spawn(async move { rows(&session, "SELECT sum(value) FROM range(5)").await });
    let is_queued =
        || rig.runtime.active_tasks().iter().any(|task| task.state == TaskState::Queued);
    until("the query queues", is_queued).await;
    drop(holder);
    assert_eq!(query.await.unwrap().unwrap(), ["10|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn datafusions_own_errors_come_through_as_they_are() {
    let rig = Rig::forced();
    let under_a_join = "SELECT * FROM (SELECT 9 / (value - 5) AS value FROM range(9)) a JOIN range(99) b USING (value)";
    let in_its_filter = "SELECT * FROM range(9) a JOIN range(9) b ON a.value = b.value AND 9 / (a.value - b.value) > 0";
    let in_an_aggregation = "SELECT sum(9 / (value - 5)) FROM range(9) GROUP BY value % 2";
    for sql in [under_a_join, in_its_filter, in_an_aggregation] {
        // This opens all partitions before it polls any, so they are one query.
        let session = rig.session(2);
        let error = session.sql(sql).await.unwrap().collect_partitioned().await.unwrap_err();
        let is_division = matches!(error.find_root(), DataFusionError::ArrowError(cause, _) if matches!(**cause, ArrowError::DivideByZero));
        assert!(is_division, "{sql}: {error:?}");
        assert_eq!(rig.settle().await.outcome, TaskOutcome::Failed);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_under_a_join_is_an_error_and_no_short_result() {
    let rig = Rig::forced();
    let session = rig.session(1);
    add_probe(&session, async |_| std::panic::resume_unwind(Box::new("a scan's bug")));
    let error =
        rows(&session, "SELECT * FROM probe FULL JOIN range(9) USING (value)").await.unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_spill_quota_is_exhaustion() {
    let rig = Rig::new(16 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).spill_quota(MIB as u64), 2);
    assert_exhausted(&rows(&session, LARGE_JOIN).await.unwrap_err(), "quota");
    rig.settle().await;
}
