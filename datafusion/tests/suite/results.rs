//! What DataFusion does not evaluate must not fail a query, and its batch size holds.

use datafusion::physical_plan::execute_stream;
use futures::TryStreamExt;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

const TABLE: &str =
    "CREATE TABLE t(g INT, x INT, s VARCHAR) AS VALUES (1, 0, 'n/a'), (1, 5, '7'), (2, 2, '3')";

/// Each query has a node called `ours` when it is made to spill, and gives its rows either way.
async fn check(ours: &str, cases: &[(&str, &[&str])]) {
    for (rig, partitions) in [(Rig::forced(), 1), (Rig::forced(), 3), (Rig::new(256 * MIB), 2)] {
        let session = rig.session(partitions);
        session.sql(TABLE).await.unwrap();
        for &(sql, expected) in cases {
            let plan = plan(&session, sql).await;
            assert!(
                !rig.runtime.forces_spill() || count(&plan, ours) > 0,
                "{sql}\n{}",
                text(&plan)
            );
            let mut found = run(&session, plan).await.expect(sql);
            found.sort_unstable();
            assert_eq!(found, expected, "{sql}");
        }
        rig.settle().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_guards_the_argument_of_its_aggregate() {
    let sql = "SELECT g, x, s, p, q FROM t JOIN (SELECT g, sum(10 / x) FILTER (WHERE x <> 0) AS p, \
        sum(CAST(s AS INT)) FILTER (WHERE s <> 'n/a') AS q FROM t GROUP BY g) sums USING (g)";
    let others = "SELECT g, count(20 / x) FILTER (WHERE nullif(x, 0) > 0), \
        max(CAST(s AS DOUBLE)) FILTER (WHERE x > 2), min(30 / x) FILTER (WHERE x > 9) FROM t GROUP BY g";
    let cases = [
        (sql, &["1|0|n/a|2|7|", "1|5|7|2|7|", "2|2|3|5|3|"][..]),
        (others, &["1|1|7.0|NULL|", "2|1|NULL|NULL|"]),
    ];
    check("MemweirAggregateExec", &cases).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_build_side_skips_all_of_the_probe_side() {
    let endless = "range(1000000000000)";
    let queries = [
        "SELECT count(*) FROM t JOIN range(10) ON x = 10 / value WHERE s = 'none'".to_owned(),
        format!("SELECT count(*) FROM t JOIN {endless} ON x = value WHERE s = 'none'"),
        format!("SELECT count(value) FROM t LEFT JOIN {endless} ON x = value WHERE s = 'none'"),
        format!("SELECT count(*) FROM t JOIN {endless} ON nullif(x, 0) = value WHERE s = 'n/a'"),
        format!(
            "SELECT count(n) FROM t JOIN (SELECT value / 2 AS half, max(value) AS n FROM {endless} GROUP BY 1) \
             ON x = half WHERE s = 'none'"
        ),
        format!(
            "SELECT count(*) FROM t JOIN (SELECT value FROM {endless} a JOIN {endless} b USING (value)) \
             ON x = value WHERE s = 'none'"
        ),
    ];
    let cases: Vec<_> = queries.iter().map(|sql| (sql.as_str(), &["0|"][..])).collect();
    check("MemweirHashJoinExec", &cases).await;
}

const LARGE_DECIMALS: &str = "SELECT value % 1 AS g, CAST(5000000 + value % 2 AS DECIMAL(38, 28)) AS price \
    FROM (SELECT unnest(range(3000)) AS value)";

#[tokio::test(flavor = "multi_thread")]
async fn an_average_may_have_a_sum_that_does_not_fit() {
    let sql = format!("SELECT g, avg(price) FROM ({LARGE_DECIMALS}) GROUP BY g");
    if IS_55 {
        // Its own accumulator divides the sum, and refuses one so large.
        let error = rows(&Rig::forced().session(2), &sql).await.unwrap_err().to_string();
        return assert!(error.contains("Overflow"), "{error}");
    }
    let expected = format!("0|5000000.5{}|", "0".repeat(31));
    check("MemweirAggregateExec", &[(&sql, &[&expected])]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sum_that_does_not_fit_is_named_as_in_the_query() {
    let sql = format!("SELECT g, sum(price) FROM ({LARGE_DECIMALS}) sales GROUP BY g");
    let error = rows(&Rig::forced().session(2), &sql).await.unwrap_err().to_string();
    assert!(error.contains("sum(sales.price) does not fit in 38 digits"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_batch_has_more_rows_than_batch_size() {
    let queries = [
        "SELECT a.id, b.id FROM a JOIN b ON a.flag = b.flag AND a.id < 40",
        "SELECT a.id, b.id FROM a FULL JOIN b USING (k)",
        "SELECT id FROM b WHERE k NOT IN (SELECT k FROM a WHERE k < 9)",
        "SELECT k, count(DISTINCT s), sum(id) FROM a GROUP BY k",
        "SELECT * FROM a ORDER BY s, id",
    ];
    for (batch_size, partitions) in [(1, 1), (7, 1), (50, 2)] {
        let (session, stock) = (Rig::forced().session(partitions), stock(partitions));
        tables::register(&mut seeded_rng(), [&session, &stock]);
        session.sql(&format!("SET datafusion.execution.batch_size = {batch_size}")).await.unwrap();
        for sql in queries {
            let plan = assert_same(&session, &stock, sql).await;
            let sizes =
                execute_stream(plan, session.task_ctx()).unwrap().map_ok(|batch| batch.num_rows());
            let largest = sizes.try_collect::<Vec<_>>().await.unwrap().into_iter().max();
            assert!(largest <= Some(batch_size), "{sql}: {largest:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_that_only_a_node_under_a_join_needs_is_not_kept() {
    for below in [
        "SELECT id, count(*) AS n FROM sorted GROUP BY id",
        "SELECT id, sum(k) OVER (ORDER BY id) AS n FROM sorted",
    ] {
        let (session, stock) = (Rig::forced().session(1), stock(1));
        tables::register(&mut seeded_rng(), [&session, &stock]);
        let sql = format!("SELECT x.* FROM b JOIN ({below}) x ON b.k = x.id");
        let plan = text(&assert_same(&session, &stock, &sql).await);
        assert!(plan.contains("MemweirHashJoinExec"), "{plan}");
        assert!(!plan.contains("SortExec") && !plan.contains("keeps order"), "{plan}");
    }
}
