//! Queries that wait for their host or for a table, wide unions, and who an error names.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::SessionContext;
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt, TryStreamExt};
use memweir::{GroupSettings, MemTracker};
use memweir_datafusion::SessionMemory;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::lifecycle::assert_exhausted;
use crate::support::*;

const ROWS: usize = 20_000;
const JOIN: &str = "SELECT a.value FROM range(20000) a JOIN range(0, 40000) b ON a.value = b.value";
const GROUPS: &str = "SELECT value % 20000, count(*) FROM range(40000) GROUP BY 1";
const SORT: &str = "SELECT value * 7919 % 20011 FROM range(20000) ORDER BY 1";

async fn open(session: &SessionContext, sql: &str) -> SendableRecordBatchStream {
    session.sql(sql).await.unwrap().execute_stream().await.unwrap()
}

async fn count_rows(batches: SendableRecordBatchStream) -> Result<usize> {
    batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await
}

/// The deadline only turns a hang into a failure.
async fn without_hanging<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it hangs")
}

#[tokio::test(flavor = "multi_thread")]
async fn open_cursors_all_start_and_all_finish() {
    for (cursors, budget_mib) in [(3, 16), (30, 96)] {
        let rig = Rig::new(budget_mib * MIB);
        let session = rig.session(2);
        without_hanging(async {
            let mut opened = Vec::new();
            for sql in [JOIN, GROUPS, SORT].into_iter().cycle().take(cursors) {
                let mut cursor = open(&session, sql).await;
                opened.push((cursor.next().await.unwrap().unwrap().num_rows(), cursor));
            }
            for (first_rows, cursor) in opened {
                assert_eq!(first_rows + count_rows(cursor).await.unwrap(), ROWS);
            }
        })
        .await;
        rig.settle().await;
        assert!(rig.runtime.peak_bytes() <= budget_mib * MIB);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn cursors_that_were_left_before_their_first_batch_hold_nobody_up() {
    let rig = Rig::new(48 * MIB);
    let (session, mut opened) = (rig.session(2), Vec::new());
    for _ in 0..8 {
        let mut cursor = open(&session, JOIN).await;
        let first = cursor.next().now_or_never().flatten().transpose().unwrap();
        opened.push((first.map_or(0, |batch| batch.num_rows()), cursor));
    }
    for (first_rows, cursor) in opened.into_iter().rev() {
        assert_eq!(first_rows + without_hanging(count_rows(cursor)).await.unwrap(), ROWS);
    }
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_task_zips_two_streams() {
    let session = Rig::new(16 * MIB).session(1);
    let sql = format!("SELECT * FROM ({JOIN}) ORDER BY 1");
    let rows = |batches: SendableRecordBatchStream| {
        batches.flat_map(|batch| futures::stream::iter(rows_of(&batch.unwrap())))
    };
    let pairs = rows(open(&session, &sql).await).zip(rows(open(&session, &sql).await));
    let equal = pairs.filter(|(left, right)| std::future::ready(left == right));
    assert_eq!(without_hanging(equal.count()).await, ROWS);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_runs_sql_on_its_own_session_while_it_is_scanned() {
    for is_spawned in [false, true] {
        let rig = Rig::new(16 * MIB);
        let session = rig.session(2);
        let own = session.clone();
        add_probe(&session, async move |_| {
            let inner = async move { count_rows(open(&own, JOIN).await).await };
            let rows = if is_spawned { tokio::spawn(inner).await.unwrap() } else { inner.await };
            rows.map(|rows| assert_eq!(rows, ROWS))
        });
        let sql = "SELECT count(*) FROM probe FULL JOIN range(9000) USING (value)";
        assert_eq!(without_hanging(rows(&session, sql)).await.unwrap(), ["9000|"]);
        session.deregister_table("probe").unwrap();
        rig.settle().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_blocks_on_sql_in_a_group_of_one_slot() {
    let one = GroupSettings { max_concurrency: Some(1), ..GroupSettings::default() };
    let runtime = patient().budget(16 * MIB).group("one", one).build().unwrap();
    let session = install(SessionMemory::new(&runtime).group(runtime.group("one").unwrap()), 2);
    let own = session.clone();
    add_probe(&session, async move |_| {
        let inner = async move { count_rows(open(&own, JOIN).await).await };
        let rows = SpawnedTask::spawn_blocking(|| Handle::current().block_on(inner)).await.unwrap();
        rows.map(|rows| assert_eq!(rows, ROWS))
    });
    let sql = "SELECT count(*) FROM probe FULL JOIN range(9000) USING (value)";
    assert_eq!(without_hanging(rows(&session, sql)).await.unwrap(), ["9000|"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn busy_queries_take_turns_beside_a_kept_table() {
    let rig = Rig::new(64 * MIB);
    let session = rig.session(1);
    let kept = session.sql("SELECT * FROM range(7000000)").await.unwrap().collect().await.unwrap();
    assert!(rig.runtime.used_bytes() > 52 * MIB);
    let queries = [JOIN, GROUPS, SORT].into_iter().cycle().take(12).map(|sql| {
        let session = session.clone();
        tokio::spawn(async move { count_rows(open(&session, sql).await).await.unwrap() })
    });
    assert_eq!(without_hanging(try_join_all(queries)).await.unwrap(), [ROWS; 12]);
    assert_eq!(kept.iter().map(RecordBatch::num_rows).sum::<usize>(), 7_000_000);
    assert!(rig.runtime.peak_bytes() <= 64 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_waits_for_a_slow_table_is_not_cancelled() {
    let rig = Rig::new(256 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).query_limit(32 * MIB), 1);
    let [holds, answer] = [(); 2].map(|()| Arc::new(Notify::new()));
    let (has_buffer, answered) = (Arc::clone(&holds), Arc::clone(&answer));
    add_probe(&session, async move |_| {
        let _buffer = MemTracker::current().unwrap().try_reserve(20 * MIB).unwrap();
        has_buffer.notify_one();
        answered.notified().await;
        Ok(())
    });
    session.register_table("slow", session.deregister_table("probe").unwrap().unwrap()).unwrap();
    add_probe(&session, async move |_| {
        holds.notified().await;
        let room = MemTracker::current().unwrap().reserve(20 * MIB).await;
        room.map(drop).map_err(|error| DataFusionError::External(error.into()))
    });
    let sql = "SELECT * FROM slow UNION ALL SELECT * FROM probe";
    let query = tokio::spawn(async move { rows(&session, sql).await });
    until("the query waits", || rig.runtime.history().counts.pauses > 0).await;

    // The table answers only when two tasks in turn have been found stuck, which takes twice as long.
    for _ in 0..2 {
        let stuck = rig.runtime.query("stuck").limit(MIB).start().unwrap();
        let (worker, _all, mut wait) = (stuck.worker(), stuck.try_reserve(MIB), stuck.reserve(1));
        let wait = std::future::poll_fn(|cx| worker.poll(cx, |cx| wait.poll_unpin(cx)));
        assert!(without_hanging(wait).await.is_err());
    }
    answer.notify_one();
    assert_eq!(without_hanging(query).await.unwrap().unwrap(), [""; 0]);
}

fn union_of(branches: usize, branch: impl Fn(usize) -> String) -> String {
    Vec::from_iter((0..branches).map(branch)).join(" UNION ALL ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_union_of_many_aggregations_runs_in_the_memory_of_a_few() {
    let rig = Rig::new(16 * MIB);
    let groups = |n| format!("SELECT value % 50 + {n} AS k, count(*) FROM range(200) GROUP BY 1");
    let plan = assert_same(&rig.session(2), &stock(2), &union_of(70, groups)).await;
    assert_eq!((count(&plan, "MemweirUnionExec"), count(&plan, "UnionExec")), (1, 0));
    assert!(rig.settle().await.peak_bytes < 4 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_union_gives_what_the_nodes_above_rely_on() {
    let sorted = union_of(6, |n| format!("SELECT {} AS k, value FROM range({n}, 900, 7)", n % 2));
    let hashed = union_of(5, |n| {
        format!("SELECT value % 9{n} AS k, sum(value) AS value FROM range(999) GROUP BY 1")
    });
    let nested = (0..6).fold("SELECT 0 AS k, 0 AS value".to_owned(), |all, n| {
        format!("(SELECT DISTINCT * FROM ({all})) UNION ALL SELECT {n}, value FROM range(20)")
    });
    for (rig, partitions) in [(Rig::new(64 * MIB), 3), (Rig::new(64 * MIB), 1)] {
        let (ours, stock) = (rig.session(partitions), stock(partitions));
        for union in [&sorted, &hashed, &nested] {
            for sql in [
                "SELECT * FROM u ORDER BY k, value",
                "SELECT value FROM u ORDER BY value DESC LIMIT 9",
                "SELECT k, count(*) FROM u WHERE value % 3 = 0 GROUP BY k",
                "SELECT k, rank() OVER (PARTITION BY k ORDER BY value) FROM u",
                "SELECT u.k FROM u JOIN range(40) r USING (value)",
                "SELECT count(*) FROM (SELECT * FROM u LIMIT 30)",
            ] {
                let plan = assert_same(&ours, &stock, &format!("WITH u AS ({union}) {sql}")).await;
                assert!(sql.contains("LIMIT 30") || count(&plan, "MemweirUnionExec") > 0, "{sql}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_and_the_error_name_the_node_that_cannot_spill() {
    let runtime = memweir::Runtime::builder().budget(32 * MIB).spill(false).build().unwrap();
    let session = Rig { runtime }.session(1);
    let plan = plan(&session, "SELECT value, count(*) OVER () FROM range(100000000)").await;
    let shown = text(&plan);
    let marked: Vec<_> = shown.lines().filter(|line| line.ends_with(", cannot spill")).collect();
    assert!(matches!(marked[..], [line] if line.contains("WindowAggExec")), "{shown}");
    let error = run(&session, plan).await.unwrap_err();
    assert_exhausted(&error, "top holders: WindowAggExec #");
    assert_exhausted(&error, "fewer or narrower rows");
    assert!(!error.to_string().contains("LazyMemoryExec"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_error_names_the_host_that_collects_too_much() {
    let rig = Rig::new(256 * MIB);
    let session = install(SessionMemory::new(&rig.runtime).query_limit(16 * MIB), 1);
    let all = session.sql("SELECT * FROM range(100000000)").await.unwrap();
    let error = all.collect().await.unwrap_err();
    assert_exhausted(&error, "top holders: batches that the host keeps");
    assert_exhausted(&error, "`query_limit`; or read the result as a stream");
}
