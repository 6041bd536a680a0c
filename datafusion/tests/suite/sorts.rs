//! Top-K of any size, and keys of any type.

use datafusion::physical_plan::collect;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

#[tokio::test(flavor = "multi_thread")]
async fn any_type_is_a_key() {
    let keys = [
        "list",
        "[f, NULL]",
        "named_struct('x', f, 'y', [k % 3])",
        "map([k % 5 IS NULL], [f])",
        "arrow_cast(f, 'Float16')",
        "arrow_cast(f, 'Dictionary(Int16, Float64)')",
        "CASE k % 4 WHEN 0 THEN INTERVAL '1 month' WHEN 1 THEN INTERVAL '30 days' WHEN 2 THEN INTERVAL '-9 hours' END",
    ];
    let (rng, rig) = (&mut seeded_rng(), Rig::forced());
    let (ours, stock) = (rig.session(2), stock(2));
    tables::register(rng, [&ours, &stock]);
    for key in keys {
        let table = format!("(SELECT id, {key} AS x FROM b)");
        let direction = ["", "DESC", "NULLS FIRST", "DESC NULLS LAST"][rng.usize(..4)];
        let sort = format!("SELECT id, x FROM {table} ORDER BY x {direction}, id");
        // DataFusion 55's own top-K puts nested NULLs elsewhere than its sort.
        let top = plan(&ours, &format!("{sort} LIMIT 70")).await;
        assert_eq!(count(&top, "SortExec"), 0, "{sort}");
        assert_eq!(run(&ours, top).await.unwrap(), rows(&stock, &sort).await.unwrap()[..70]);
        for (name, sql) in [
            ("SortExec", sort),
            ("AggregateExec", format!("SELECT x, sum(id) FROM {table} GROUP BY x")),
            (
                "HashJoinExec",
                format!(
                    "SELECT l.id, r.id FROM {table} l JOIN {table} r USING (x) WHERE l.id < 20"
                ),
            ),
        ] {
            assert_eq!(count(&assert_same(&ours, &stock, &sql).await, name), 0, "{sql}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_top_k_that_is_larger_than_memory_finishes() {
    let rig = Rig::new(24 * MIB);
    let sql = "SELECT sum(length(body)), min(value), max(value) FROM (SELECT value, repeat('x', 2000) || value AS body \
               FROM range(30000) ORDER BY value * 7919 % 30000 LIMIT 20000 OFFSET 100)";
    let session = rig.session(1);
    session.sql("SET datafusion.execution.batch_size = 256").await.unwrap();
    assert_same(&session, &stock(1), sql).await;
    assert!(rig.spilled_bytes() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_top_k_lets_its_scan_skip_what_comes_too_late() {
    let (folder, session) = (tempfile::tempdir().unwrap(), Rig::new(64 * MIB).session(1));
    let file = folder.path().join("t.parquet").display().to_string();
    let (values, options) = (
        "value AS n, nullif(value, 40000) * 0.5 AS x, value % 3 AS few",
        "'format.max_row_group_size' 1000",
    );
    for sql in [
        format!("COPY (SELECT {values} FROM range(50000)) TO '{file}' OPTIONS ({options})"),
        format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{file}'"),
    ] {
        rows(&session, &sql).await.unwrap();
    }
    for (order, first) in
        [("n", ["0|", "1|"]), ("x NULLS FIRST", ["40000|", "0|"]), ("x DESC", ["40000|", "49999|"])]
    {
        let sql = format!("SELECT n FROM t ORDER BY {order} LIMIT 2");
        assert_eq!(rows(&session, &sql).await.unwrap(), first);
    }
    for order in ["n", "few", "few DESC, n", "few, n, x"] {
        let plan = plan(&session, &format!("SELECT * FROM t ORDER BY {order} LIMIT 2")).await;
        collect(plan.clone(), session.task_ctx()).await.unwrap();
        let scan = find(&plan, "DataSourceExec").unwrap();
        let scanned = scan.metrics().unwrap().output_rows().unwrap();
        assert!(scanned < 10_000, "{order}: {scanned}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_that_filters_by_bounds_drops_no_wanted_row() {
    let (rng, folder) = (&mut seeded_rng(), tempfile::tempdir().unwrap());
    let (ours, stock) = (Rig::new(64 * MIB).session(2), stock(1));
    tables::register(rng, [&ours, &stock]);
    // Few values, so that later keys decide. `zero` has both zeros, and NaNs of both signs.
    let table = "SELECT id, k % 3 AS few, flag, left(s, 1) AS letter, floor(m / 500) AS money, d, list, \
                 f * 0 AS zero, CAST(k % 2 AS DATE) AS day, arrow_cast(left(s, 1), 'Binary') AS bytes FROM a";
    let file = folder.path().join("t.parquet").display().to_string();
    for sql in [
        format!("COPY ({table}) TO '{file}' OPTIONS ('format.max_row_group_size' 40)"),
        "SET datafusion.execution.parquet.pushdown_filters = true".to_owned(),
        "SET datafusion.execution.batch_size = 20".to_owned(),
    ] {
        rows(&ours, &sql).await.unwrap();
    }
    for session in [&ours, &stock] {
        let create = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{file}'");
        rows(session, &create).await.unwrap();
    }
    let mut columns = ["few", "flag", "letter", "money", "d", "list", "zero", "day", "bytes", "id"];
    for _ in 0..100 {
        rng.shuffle(&mut columns);
        let (keys, count) = (&columns[..rng.usize(1..=4)], rng.usize(1..=30));
        let directions = ["", "DESC", "NULLS FIRST", "DESC NULLS LAST"];
        let order = keys.iter().map(|key| format!("{key} {}", directions[rng.usize(..4)]));
        let order = Vec::from_iter(order).join(", ");
        let sort = format!("SELECT {} FROM t ORDER BY {order}", keys.join(", "));
        let top = rows(&ours, &format!("{sort} LIMIT {count}")).await.unwrap();
        assert_eq!(top, rows(&stock, &sort).await.unwrap()[..count], "{sort}");
    }
    // Its own bounds would lose NaNs.
    rows(&stock, "SET datafusion.optimizer.enable_dynamic_filter_pushdown = false").await.unwrap();
    for key in columns {
        let few = format!("SELECT {key} FROM t WHERE id < {}", rng.usize(1..=40));
        assert_same(&ours, &stock, &format!("SELECT t.id FROM ({few}) f JOIN t USING ({key})"))
            .await;
    }
}
