//! The bounds that a top-K or a join gives its scans.

use datafusion::physical_plan::collect;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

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
                 f * 0 AS zero, CAST(k % 2 AS DATE) AS day, arrow_cast(left(s, 1), 'Binary') AS bytes, \
                 repeat(k % 2 || '', 2000 * (k % 4)) AS long FROM a";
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
    let mut columns =
        ["few", "flag", "letter", "money", "d", "list", "zero", "day", "bytes", "long", "id"];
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

#[tokio::test(flavor = "multi_thread")]
async fn no_bound_is_given_that_datafusion_would_misapply() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, stock) = (Rig::new(64 * MIB).session(1), stock(1));
    let columns = "value AS id, (size - 1 - value) * 1000 / size AS k, value % 2 AS few, value * 7919 % 1000 AS mixed, \
                   CASE WHEN value < 500 THEN 1 ELSE value % 3 - 1 END AS sign, to_timestamp(value * 300) AS at, \
                   CAST(5.1 + value % 8 * 0.1 AS DECIMAL(5, 2)) AS price, CAST(value AS INT) AS narrow";
    for (name, size) in [("a", 20_000), ("b", 1000), ("c", 10)] {
        let file = folder.path().join(format!("{name}.parquet")).display().to_string();
        let select =
            format!("SELECT {} FROM range({size})", columns.replace("size", &size.to_string()));
        let copy = format!("COPY ({select}) TO '{file}' OPTIONS ('format.max_row_group_size' 500)");
        rows(&stock, &copy).await.unwrap();
        for session in [&ours, &stock] {
            let create =
                format!("CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION '{file}'");
            rows(session, &create).await.unwrap();
        }
    }
    rows(&stock, "SET datafusion.optimizer.enable_dynamic_filter_pushdown = false").await.unwrap();
    let mut wrong = Vec::new();
    for filters_rows in [false, true] {
        let setting = format!("SET datafusion.execution.parquet.pushdown_filters = {filters_rows}");
        rows(&ours, &setting).await.unwrap();
        for sql in [
            // Columns of one name.
            "SELECT a.id, a.few, b.id FROM a JOIN b ON a.k = b.id JOIN c ON a.few = c.id ORDER BY a.few, b.id, a.id LIMIT 5",
            "SELECT b.id, a.id FROM a JOIN b ON a.k = b.id JOIN c ON a.few = c.id ORDER BY a.id DESC, b.id LIMIT 5",
            "SELECT a.id, b.id FROM c JOIN (b JOIN a ON a.k = b.id) ON c.id = a.id ORDER BY 1",
            "SELECT a.id, b.id FROM c JOIN (b JOIN a ON a.k = b.id) ON c.id = b.id ORDER BY 1",
            "SELECT id FROM c JOIN (SELECT id FROM b WHERE EXISTS (SELECT 1 FROM a WHERE a.k = b.id AND a.id > b.few)) \
             USING (id) ORDER BY 1",
            // Casts that do not keep the order, or that round.
            "SELECT CAST(CAST(sign AS BOOLEAN) AS INT) AS flag FROM a ORDER BY flag LIMIT 2",
            "SELECT k, CAST(price AS INT) AS whole FROM a ORDER BY whole, k LIMIT 5",
            "SELECT count(*) FROM c JOIN a ON c.id = CAST(a.price AS BIGINT) WHERE c.id + c.few = 6",
            "SELECT count(*) FROM (SELECT id > 99 AS flag FROM c) JOIN a ON flag = CAST(a.sign AS BOOLEAN)",
            "SELECT CAST(sign AS BOOLEAN) AS flag FROM a ORDER BY flag LIMIT 2",
            "SELECT few, CAST(at AS TIME) AS time FROM a ORDER BY few, time LIMIT 9",
            // A key within a key.
            "SELECT * FROM a ORDER BY few, few + mixed, id LIMIT 5",
            "SELECT * FROM a ORDER BY mixed, mixed + k, id LIMIT 5",
            "SELECT * FROM a ORDER BY mixed + k, k, id LIMIT 5",
        ] {
            if rows(&ours, sql).await.ok() != Some(rows(&stock, sql).await.unwrap()) {
                wrong.push((filters_rows, sql));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");

    // A cast that only widens keeps its bounds.
    let join = plan(&ours, "SELECT a.few FROM c JOIN a ON c.id = a.narrow").await;
    collect(join.clone(), ours.task_ctx()).await.unwrap();
    assert!(text(&join).contains("AS Int64) <= 9"), "{}", text(&join));
}
