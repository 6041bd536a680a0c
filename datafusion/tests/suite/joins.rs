//! Joins of every kind, and recursion, give DataFusion's rows and hold the limit.

use datafusion::common::DataFusionError;
use futures::StreamExt;
use memweir::snapshot::TrackerSnapshot;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

const JOIN_TYPES: [&str; 8] =
    ["", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "LEFT ANTI", "RIGHT SEMI", "RIGHT ANTI"];

/// Each query has a node called `ours` and none called `theirs`, and gives the right rows when it
/// spills. `x` and `y` stand for a table each, in either order.
async fn check(settings: &[&str], ours: &str, theirs: &str, queries: &[impl AsRef<str>]) {
    let (rng, rig) = (&mut seeded_rng(), Rig::forced());
    for sql in queries.iter().filter(|sql| has_answer(sql.as_ref())) {
        let partitions = rng.usize(1..=3);
        let sessions = [&rig.session(partitions), &stock(partitions)];
        tables::register(rng, sessions);
        for setting in settings {
            sessions[0].sql(&format!("SET datafusion.{setting}")).await.unwrap();
        }
        let mut inputs = ["a WHERE id % 3 = 0", "b WHERE id % 4 = 0"];
        rng.shuffle(&mut inputs);
        let sql = sql.as_ref().replace("$x", &format!("(SELECT * FROM {}) x", inputs[0]));
        let sql = sql.replace("$y", &format!("(SELECT * FROM {}) y", inputs[1]));
        let plan = assert_same(sessions[0], sessions[1], &sql).await;
        assert!(count(&plan, ours) > 0 && count(&plan, theirs) == 0, "{sql}\n{}", text(&plan));
    }
    rig.settle().await;
}

/// Runs `sql` in a budget that its state outgrows.
async fn rows_after_spill(budget_bytes: usize, sql: &str) -> Vec<String> {
    let rig = Rig::new(budget_bytes);
    let session = rig.session(2);
    session.sql("SET datafusion.execution.batch_size = 256").await.unwrap();
    // No other dialect has `AS MATERIALIZED`.
    if sql.contains("MATERIALIZED") {
        session.sql("SET datafusion.sql_parser.dialect = 'PostgreSQL'").await.unwrap();
    }
    let found = rows(&session, sql).await.unwrap_or_else(|error| panic!("{sql}\n{error}"));
    let ended = rig.settle().await;
    assert!(rig.spilled_bytes() > 0 && ended.peak_bytes <= budget_bytes, "{sql}\n{ended:?}");
    found
}

/// `rows` rows with a number `n` and a `text` of 1,000 bytes.
fn long_rows(rows: usize) -> String {
    format!("(SELECT value AS n, repeat(lpad(value || '', 10), 100) AS text FROM range({rows}))")
}

#[tokio::test(flavor = "multi_thread")]
async fn in_has_three_values_in_every_form() {
    let mut queries = Vec::new();
    for test in [
        "x.k NOT IN (SELECT k FROM $y)",
        "x.k NOT IN (SELECT k FROM $y WHERE k > 100)",
        "x.k NOT IN (SELECT k FROM $y WHERE k > 900)",
        "x.k NOT IN (SELECT k FROM $y WHERE y.s = x.s)",
        "x.f NOT IN (SELECT f FROM $y WHERE y.id BETWEEN x.id AND x.id + 20)",
        "x.k % 9 NOT IN (SELECT k % 9 FROM $y WHERE y.d = x.d AND y.m < x.m)",
        "(x.k, x.s) NOT IN (SELECT k, s FROM $y WHERE id < 60)",
        "(x.d, x.flag) NOT IN (SELECT d, flag FROM $y WHERE y.s = x.s)",
        "(x.f, x.d, x.k) NOT IN (SELECT f, d, k FROM $y WHERE y.id < x.id)",
    ] {
        let is_plain = test.starts_with("x.k NOT") && test.matches("x.").count() == 1;
        let keys = if is_plain { "" } else { "/* 55 has no tuples and no correlation here */" };
        let marks = "/* 55 gives no NULL for a mark */";
        queries.push(format!("{keys} SELECT * FROM $x WHERE {test}"));
        queries.push(format!("{keys} SELECT id FROM $x WHERE flag OR {test}"));
        queries.push(format!("{marks} SELECT id, k FROM $x WHERE ({test}) IS NULL"));
    }
    queries.push(
        "/* 55 takes only one key */ SELECT id FROM sorted x WHERE k NOT IN (SELECT k FROM b WHERE b.s = x.s) ORDER BY id"
            .into(),
    );
    check(&[], "MemweirHashJoinExec", "HashJoinExec", &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_without_keys() {
    let on = "x.k < y.k - 300 AND x.s <> y.d";
    let mut queries =
        JOIN_TYPES.map(|join| format!("SELECT * FROM $x {join} JOIN $y ON {on}")).to_vec();
    queries.push(format!("SELECT id FROM $x WHERE flag OR EXISTS (SELECT 1 FROM $y WHERE {on})"));
    queries
        .push("SELECT x.id, z.s FROM $x LEFT JOIN (SELECT * FROM b WHERE id < 2) z ON true".into());
    check(&[], "MemweirNestedLoopJoinExec", "NestedLoopJoinExec", &queries).await;

    let queries = [
        "SELECT x.list, x.d, z.s FROM $x, (SELECT * FROM b WHERE id < 9) z",
        "SELECT count(*) FROM $x, $y",
        "SELECT * FROM $x, (SELECT * FROM b WHERE k > 900) z",
    ];
    check(&[], "MemweirNestedLoopJoinExec", "CrossJoinExec", &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn merge_joins() {
    let queries = ["", "LEFT", "RIGHT", "FULL"]
        .map(|join| format!("SELECT x.id, y.id FROM $x {join} JOIN $y ON x.k + 300 < y.k"));
    let piecewise = ["optimizer.enable_piecewise_merge_join = true"];
    check(&piecewise, "MemweirNestedLoopJoinExec", "PiecewiseMergeJoinExec", &queries).await;

    let on = "x.s = y.s AND x.k < y.k";
    let mut queries =
        JOIN_TYPES.map(|join| format!("SELECT * FROM $x {join} JOIN $y ON {on}")).to_vec();
    queries.push("SELECT x.k FROM $x JOIN $y ON x.k = y.k ORDER BY x.k".into());
    queries.push("SELECT x.id FROM $x JOIN $y ON x.f IS NOT DISTINCT FROM y.f".into());
    let sort_merge = ["optimizer.prefer_hash_join = false"];
    check(&sort_merge, "MemweirHashJoinExec", "SortMergeJoinExec", &queries).await;
}

#[cfg(not(feature = "datafusion-55"))]
#[tokio::test(flavor = "multi_thread")]
async fn an_asof_join_finds_partners_across_batches() {
    let mut queries = Vec::new();
    for comparison in ["<", "<=", ">", ">="] {
        for on in ["", "ON x.flag = y.flag"] {
            let condition = format!("MATCH_CONDITION (x.k % 50 {comparison} y.k % 40) {on}");
            queries.push(format!("SELECT x.id, y.k % 40 FROM $x ASOF JOIN $y {condition}"));
        }
    }
    check(&["execution.batch_size = 8"], "MemweirAsOfJoinExec", "AsOfJoinExec", &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn recursions() {
    let queries = [
        "SELECT id, s, 0 AS depth FROM b WHERE id < 40 UNION ALL \
         SELECT a.id, a.s, depth + 1 FROM a JOIN r ON a.k = r.id WHERE depth < 4",
        "SELECT k, f, d FROM b WHERE id < 9 UNION SELECT a.k, a.f, a.d FROM a JOIN r ON a.id = r.k",
        "SELECT id, s FROM b UNION SELECT min(id) / 2, s FROM r GROUP BY id % 7, s",
        "SELECT list FROM b WHERE list[1] <> 0 UNION \
         SELECT a.list FROM a JOIN r ON a.id = abs(r.list[1] % 900) WHERE a.list[1] <> 0",
        "SELECT id FROM b WHERE id < 3 UNION SELECT a.id FROM r, a WHERE a.id - r.id IN (90, 200)",
        "SELECT 1 AS n UNION ALL SELECT n + CAST((SELECT count(*) FROM b) AS INT) FROM r WHERE n < 900",
        "SELECT id FROM b WHERE id < 2 UNION ALL \
         (SELECT a.id FROM r JOIN a ON a.id / 9 = r.id + 1 ORDER BY a.id LIMIT 3)",
    ];
    let mut queries =
        queries.map(|body| format!("WITH RECURSIVE r AS ({body}) SELECT * FROM r")).to_vec();
    queries.push(
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) FROM r LIMIT 50".into(),
    );
    check(&[], "MemweirRecursiveQueryExec", "RecursiveQueryExec", &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rounds_leave_no_trackers_behind() {
    fn total(trackers: &[TrackerSnapshot]) -> usize {
        trackers.iter().map(|tracker| 1 + total(&tracker.trackers)).sum()
    }
    let rig = Rig::new(64 * MIB);
    let session = rig.session(2);
    let sql = "WITH RECURSIVE r(n) AS (SELECT 1 UNION \
               SELECT n + 1 FROM r JOIN range(5) ON n % 5 = value) SELECT * FROM r";
    let mut rounds = session.sql(sql).await.unwrap().execute_stream().await.unwrap();
    let mut trackers = Vec::new();
    for _ in 0..200 {
        assert_eq!(rounds.next().await.unwrap().unwrap().num_rows(), 1);
        trackers.push(total(&rig.trackers()));
    }
    assert!(trackers[199] <= 3 * trackers[2], "{trackers:?}");
    drop(rounds);
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_work_table_and_seen_rows_outgrow_memory() {
    for (union, step, rows) in [("UNION ALL", "n + 20000", 40_000), ("UNION", "n + 7000", 41_000)] {
        let sql = format!(
            "WITH RECURSIVE r AS (SELECT * FROM {} {union} SELECT {step}, \
             repeat(lpad(({step}) || '', 10), 100) FROM r WHERE {step} < {rows}) \
             SELECT count(*), sum(n), sum(octet_length(text)) FROM r",
            long_rows(20_000)
        );
        let expected = format!("{rows}|{}|{}|", rows * (rows - 1) / 2, rows * 1000);
        assert_eq!(rows_after_spill(16 * MIB, &sql).await, [expected]);
    }
}

/// DataFusion 55 has none of these.
#[cfg(not(feature = "datafusion-55"))]
#[tokio::test(flavor = "multi_thread")]
async fn large_inputs_of_other_nodes_spill() {
    let long = long_rows(20_000);
    for (sql, expected) in [
        (
            format!(
                "WITH c AS MATERIALIZED {long} SELECT sum(octet_length(text)) FROM \
                 (SELECT * FROM c UNION ALL SELECT * FROM c)"
            ),
            "40000000|",
        ),
        (
            format!(
                "SELECT sum(octet_length(text)) FROM range(20000) ASOF JOIN {long} \
                 MATCH_CONDITION (value > n)"
            ),
            "19999000|",
        ),
        (
            format!(
                "SELECT count(*) FROM (SELECT value || '' AS t, value FROM range(100)) WHERE (t, value) NOT IN \
                 (SELECT text, nullif(n, 7) FROM {long})"
            ),
            "100|",
        ),
    ] {
        assert_eq!(rows_after_spill(16 * MIB, &sql).await, [expected]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_that_builds_long_values_holds_the_limit() {
    let budget_bytes = 16 * MIB;
    let join = |condition: &str| {
        format!("SELECT x.value, y.value FROM range(40) x LEFT JOIN range(40) y ON {condition}")
    };
    let long = |count| format!("octet_length(repeat(x.value || '-' || y.value, {count})) % 3 = 1");
    for keys in ["", "x.value % 2 = y.value % 2 AND "] {
        let rig = Rig::new(budget_bytes);
        let (ours, stock) = (rig.session(1), stock(1));
        assert_same(&ours, &stock, &join(&format!("{keys}{}", long(20_000)))).await;
        let peak_bytes = rig.settle().await.peak_bytes;
        assert!(peak_bytes < budget_bytes / 4, "{peak_bytes}");

        let error = rows(&ours, &join(&format!("{keys}{}", long(20_000_000)))).await.unwrap_err();
        assert!(matches!(error, DataFusionError::ResourcesExhausted(_)), "{error}");
        assert!(rig.settle().await.peak_bytes < budget_bytes / 4);
    }
}
