//! Batches that are sized by bytes, between the scans and the stateful operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::{AsArray, StringArray};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::DataFusionError;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::prelude::SessionContext;

use crate::support::{MIB, Rig, assert_same, count, find, plan, rows, stock, text};

const BUDGET_BYTES: usize = 24 * MIB;

async fn assert_within_budget(rig: &Rig, sql: &str) {
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes <= BUDGET_BYTES, "{sql} took {peak_bytes} bytes");
}

/// Runs each query after `setup`, with stock DataFusion's rows and within the budget.
async fn check(partitions: usize, setup: &[&str], queries: &[&str]) -> SessionContext {
    let rig = Rig::new(BUDGET_BYTES);
    let (ours, stock) = (rig.session(partitions), stock(partitions));
    for sql in setup {
        for context in [&ours, &stock] {
            rows(context, sql).await.unwrap();
        }
    }
    for sql in queries {
        assert_same(&ours, &stock, sql).await;
        assert_within_budget(&rig, sql).await;
    }
    ours
}

#[tokio::test(flavor = "multi_thread")]
async fn expressions_that_multiply_a_batch_hold_the_limit() {
    let queries = [
        "SELECT sum(octet_length(repeat(value::text, 2000))) FROM range(9000)",
        "SELECT value FROM range(9000) WHERE ends_with(repeat(value::text, 2000), '77')",
        "SELECT value, array_length(range(value, value + 600)) FROM range(9000)",
        "SELECT sum(octet_length(concat(value::text, repeat('x', 9000)))) FROM range(9000)",
        // The length comes from a value, and leaps after many cheap rows.
        "SELECT sum(octet_length(repeat('x', value / 20000 * 100000))) FROM range(20600)",
        "SELECT sum(octet_length(CASE WHEN value >= 20000 THEN repeat(value::text, 20000) END))
         FROM range(20600)",
        "SELECT value, octet_length(CASE WHEN value < 9 THEN repeat('x', value * value * value) END)
         FROM range(3000)",
        // These run inside memweir's operators.
        "SELECT k, max(repeat(k::text, 2000)) > '' FROM (SELECT value % 7 + 1000 k FROM range(9000)) GROUP BY k",
        "SELECT octet_length(min(repeat('x', 1 + value / 20000 * 100000))) FROM range(20600) GROUP BY value % 2",
    ];
    check(2, &[], &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hosts_function_is_measured_and_sees_each_row_once() {
    let (rig, seen) = (Rig::new(BUDGET_BYTES), Arc::new(AtomicUsize::new(0)));
    let (context, counter) = (rig.session(2), Arc::clone(&seen));
    // Only its temporaries are large.
    let body = Arc::new(move |arguments: &[ColumnarValue]| {
        let values = ColumnarValue::values_to_arrays(arguments)?.remove(0);
        counter.fetch_add(values.len(), Relaxed);
        let _scratch = std::hint::black_box(vec![1u8; 10_000 * values.len()]);
        let texts = values.as_primitive::<Int64Type>().values().iter().map(i64::to_string);
        Ok(ColumnarValue::Array(Arc::new(StringArray::from_iter_values(texts))))
    });
    let (from, to) = (vec![DataType::Int64], DataType::Utf8);
    context.register_udf(create_udf("render", from, to, Volatility::Volatile, body));
    for sql in [
        "SELECT repeat(render(value), 2) FROM range(9000)",
        "SELECT value FROM range(9000) WHERE render(value) <> ''",
        "SELECT max(render(value)) FROM range(9000) GROUP BY value",
    ] {
        assert_eq!(rows(&context, sql).await.unwrap().len(), 9000, "{sql}");
        assert_eq!(seen.swap(0, Relaxed), 9000, "{sql}");
        assert_within_budget(&rig, sql).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_cannot_fit_is_refused_before_it_is_built() {
    let rig = Rig::new(BUDGET_BYTES);
    let sql = "SELECT octet_length(repeat('x', value * 100000000)) FROM range(3)";
    let error = rows(&rig.session(1), sql).await.unwrap_err();
    assert!(matches!(error, DataFusionError::ResourcesExhausted(_)), "{error}");
    assert_within_budget(&rig, sql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unnest_divides_rows_that_are_too_large() {
    let queries = [
        "SELECT sum(octet_length(s) + n) FROM
         (SELECT repeat(value::text, 9000) s, unnest(range(value, 5000)) n FROM range(2))",
        "SELECT octet_length(s), a, b, c FROM (
           SELECT repeat(value::text, 50000) s, unnest(range(value, 40)) a,
             unnest(CASE WHEN value > 0 THEN range(value * 25) END) b,
             unnest(arrow_cast([value, 2, 3], 'FixedSizeList(3, Int64)')) c FROM range(3))",
        "SELECT octet_length(s), a FROM (
           SELECT repeat(value::text, 90000) s, unnest(unnest([range(value), NULL, [], range(9)])) a
           FROM range(4))",
        "SELECT octet_length(s), a FROM
         (SELECT repeat(value::text, 900000) s, unnest(range(value)) a FROM range(3))",
        "SELECT unnest([[value, 1], [2]]) a, unnest(unnest([[value, 1], [2]])) b FROM range(3)",
    ];
    check(2, &[], &queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn long_rows_pass_filters_exchanges_and_merges() {
    // Each branch is sorted already, so DataFusion only merges them.
    let view = "CREATE VIEW long AS
        SELECT value, repeat(value::text, 1500) s FROM range(0, 12000, 2)
        UNION ALL SELECT value, repeat(value::text, 1500) s FROM range(1, 12000, 3)";
    let rig = Rig::new(BUDGET_BYTES);
    let ours = rig.session(2);
    rows(&ours, view).await.unwrap();
    let mut expected: Vec<i64> = (0..12000).step_by(2).chain((1..12000).step_by(3)).collect();
    expected.sort_unstable();

    let sorted = ours.sql("SELECT * FROM long ORDER BY value").await.unwrap();
    let shown = sorted.clone().create_physical_plan().await.unwrap();
    assert_eq!(count(&shown, "SortPreservingMergeExec"), 1, "{}", text(&shown));
    let by_value =
        datafusion::logical_expr::Partitioning::Hash(vec![datafusion::prelude::col("value")], 3);
    let hashed = ours.table("long").await.unwrap().repartition(by_value).unwrap();
    let filtered =
        ours.sql("SELECT * FROM long WHERE octet_length(s) + random() > 0").await.unwrap();
    for (name, frame) in [("merge", sorted), ("exchange", hashed), ("filter", filtered)] {
        let (mut batches, mut found) = (frame.execute_stream().await.unwrap(), Vec::new());
        while let Some(batch) = futures::TryStreamExt::try_next(&mut batches).await.unwrap() {
            found.extend_from_slice(batch.column(0).as_primitive::<Int64Type>().values());
        }
        if name != "merge" {
            found.sort_unstable();
        }
        assert!(found == expected, "{name}");
        assert_within_budget(&rig, name).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn merges_keep_their_order_and_limit() {
    let setup = [
        "SET datafusion.execution.batch_size = 100",
        "SET datafusion.optimizer.prefer_existing_sort = true",
    ];
    let both = "SELECT value, value::text s FROM range(0, 3000, 2)
        UNION ALL SELECT value, value::text s FROM range(0, 3000, 3)";
    let queries = [
        format!("SELECT * FROM ({both}) ORDER BY value"),
        format!("SELECT * FROM ({both}) ORDER BY value LIMIT 777"),
        format!("SELECT value, max(s) FROM ({both}) GROUP BY value ORDER BY value"),
        format!("SELECT * FROM ({both}) WHERE s LIKE '%1%' ORDER BY value LIMIT 50"),
    ];
    check(3, &setup, &queries.each_ref().map(String::as_str)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scans_prune_but_do_not_evaluate_what_may_expand() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.parquet").display().to_string();
    let table =
        "SELECT value id, value::text s, named_struct('a', value::text, 'b', 1) n FROM range(9000)";
    rows(&stock(1), &format!("COPY ({table}) TO '{path}'")).await.unwrap();
    let create = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{path}'");
    let queries = [
        "SELECT id + 1, octet_length(repeat(s, 2000)), octet_length(repeat(n['a'], 9)) FROM t",
        "SELECT id FROM t WHERE id > 5 AND ends_with(repeat(s, 2000), '77')",
        "SELECT upper(s), file_row_index() FROM t",
    ];
    for pushes_filters in [false, true] {
        let set = format!("SET datafusion.execution.parquet.pushdown_filters = {pushes_filters}");
        let ours = check(1, &[&set, &create], &queries).await;
        let filtered = plan(&ours, queries[1]).await;
        assert!(text(&filtered).contains("pruning_predicate"), "{}", text(&filtered));
        let cheap = plan(&ours, "SELECT id + 1, n['a'] FROM t").await;
        assert!(find(&cheap, "ProjectionExec").is_none(), "{}", text(&cheap));
    }
}
