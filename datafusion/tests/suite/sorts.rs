//! Top-K of any size, and keys of any type.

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
