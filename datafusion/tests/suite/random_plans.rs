//! Random queries over skewed keys and skewed row sizes, under random budgets.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::ParquetReadOptions;
use fastrand::Rng;
use memweir_testing::seeded_rng;

use crate::support::*;

/// Each step reads one or two relations `{a}` and `{b}` of the columns `id`, `k`, `s` and `v`, and gives
/// another. `id` stays unique, so that every result is determined. `{n}` is a count of rows.
const STEPS: &[&str] = &[
    "SELECT * FROM {a} WHERE v % 7 <> 1 OR s LIKE '%1'",
    "SELECT id, k, CASE WHEN octet_length(s) < 100 THEN repeat(s, 60) ELSE s END AS s, v FROM {a}",
    "SELECT id * 3 + n AS id, k, s, v FROM (SELECT *, unnest(range(0, abs(v) % 3)) AS n FROM {a})",
    "SELECT * FROM {a} ORDER BY s DESC, id LIMIT {n}",
    "SELECT * FROM {a} ORDER BY k, id LIMIT {n} OFFSET {n}",
    "SELECT min(id) AS id, k, max(s) AS s, count(DISTINCT s) AS v FROM {a} GROUP BY k",
    "SELECT max(id) AS id, min(k) AS k, s, bit_xor(v) AS v FROM {a} GROUP BY s",
    "SELECT min(id) AS id, k, first_value(s ORDER BY v, id) AS s, CAST(median(v) AS BIGINT) AS v FROM {a} GROUP BY k",
    "SELECT min(id) AS id, v % 900 AS k, string_agg(left(s, 50), '' ORDER BY id) AS s, sum(DISTINCT k) AS v \
     FROM {a} GROUP BY 2",
    "SELECT min(id) * 4 + grouping(k, s) AS id, k, s, count(*) AS v FROM {a} GROUP BY ROLLUP (k, s) HAVING count(*) > 0",
    "SELECT min(id) AS id, max(k) AS k, max(s) AS s, count(*) AS v FROM {a} GROUP BY [k, v % 3]",
    "SELECT DISTINCT ON (k, v % 5) id, k, s, v FROM {a} ORDER BY k, v % 5, id",
    "SELECT id, k, lag(s, 2) OVER (PARTITION BY k ORDER BY id) AS s, count(*) OVER (PARTITION BY k) AS v FROM {a}",
    "SELECT id, k, s, sum(v) OVER (PARTITION BY k ORDER BY id ROWS BETWEEN 9 PRECEDING AND 3 FOLLOWING) AS v FROM {a}",
    "SELECT id, CAST(ntile(50) OVER (ORDER BY s, id) AS BIGINT) AS k, s, CAST(rank() OVER (ORDER BY k) AS BIGINT) AS v FROM {a}",
    "SELECT id, k, s, max(v) OVER (PARTITION BY v % 2 ORDER BY k RANGE BETWEEN 2 PRECEDING AND CURRENT ROW) AS v FROM {a}",
    "SELECT a.id, b.k, a.s, octet_length(b.s) + a.v AS v FROM {a} JOIN {b} ON a.v % 5000 = b.id",
    "SELECT coalesce(a.id * 2, b.id * 2 + 1) AS id, b.k, coalesce(b.s, a.s) AS s, a.v \
     FROM {a} FULL JOIN {b} ON a.id = b.id AND a.v < b.v + 1",
    "SELECT * FROM {a} WHERE s IN (SELECT s FROM {b} WHERE v % 2 = 0)",
    "SELECT * FROM {a} WHERE v % 9 = 0 OR k NOT IN (SELECT k FROM {b} WHERE v % 40 = 0 AND k > 0)",
    "SELECT id * 2 + value AS id, k, s, v FROM {a} CROSS JOIN range(2)",
    "SELECT id, value AS k, s, v FROM {a} LEFT JOIN range(0, 9000, 300) ON v >= value AND v < value + 300",
    "SELECT id * 2 AS id, k, s, v FROM {a} UNION ALL SELECT id * 2 + 1, k, s, v FROM {b}",
    "SELECT * FROM {a} EXCEPT SELECT * FROM {b} WHERE v % 3 = 0",
];

fn relation(rng: &mut Rng, depth: u32) -> String {
    if depth == 0 {
        return ["t", "u"][rng.usize(..2)].to_owned();
    }
    let step =
        STEPS[rng.usize(..STEPS.len())].replace("{n}", &10usize.pow(rng.u32(..5)).to_string());
    let second_depth = rng.u32(..depth);
    let step = step
        .replace("{a}", &(relation(rng, depth - 1) + " a"))
        .replace("{b}", &(relation(rng, second_depth) + " b"));
    format!("({step})")
}

/// Up to nine rows in ten have one key. Most strings are short, and the long ones come in stretches.
fn write_table(rng: &mut Rng, path: &Path) {
    let (rows, hot_tenths) = (rng.i64(4000..9000), rng.u8(..10));
    let (long_bytes, stretch) = (1 << rng.u32(12..17), rng.i64(..rows));
    let long_rows = stretch..stretch + (rng.i64(4..16) << 20) / long_bytes as i64;
    let key = |rng: &mut Rng| if rng.u8(..10) < hot_tenths { 0 } else { rng.i64(1..2000) };
    let keys: Int64Array = (0..rows).map(|_| (rng.u8(..20) > 0).then(|| key(rng))).collect();
    let text = |row| {
        let padding =
            if long_rows.contains(&row) { rng.usize(..2 * long_bytes) } else { rng.usize(..20) };
        Some("x".repeat(padding) + &key(rng).to_string())
    };
    let texts: StringArray = (0..rows).map(text).collect();
    let columns: [(_, ArrayRef); 4] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows))),
        ("k", Arc::new(keys)),
        ("s", Arc::new(texts)),
        ("v", Arc::new(Int64Array::from_iter_values((0..rows).map(|_| rng.i64(0..10_000))))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(rng.bool())
        .set_write_batch_size(8)
        .set_max_row_group_row_count(Some(rng.usize(1000..20_000)));
    let file = File::create(path).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

/// `MEMWEIR_PLANS` says how many to try.
#[tokio::test(flavor = "multi_thread")]
async fn random_plans_give_datafusion_s_rows_within_their_budgets() {
    let (rng, folder) = (&mut seeded_rng(), tempfile::tempdir().unwrap());
    let plans = std::env::var("MEMWEIR_PLANS").map_or(32, |count| count.parse().unwrap());
    let files = ["t", "u"].map(|name| (name, folder.path().join(format!("{name}.parquet"))));
    for number in 0..plans {
        if number % 8 == 0 {
            files.iter().for_each(|(_, path)| write_table(rng, path));
        }
        let (budget_bytes, partitions) = match number % 4 {
            // With so much, small build sides start early.
            3 => (4096 * MIB, rng.usize(2..=3)),
            _ => (rng.usize(20 * MIB..48 * MIB), rng.usize(1..=2)),
        };
        let rig = Rig::new(budget_bytes);
        let (ours, stock) = (rig.session(partitions), stock(partitions));
        for (session, (name, path)) in
            [&ours, &stock].iter().flat_map(|it| files.iter().map(move |file| (it, file)))
        {
            session
                .register_parquet(*name, path.to_str().unwrap(), ParquetReadOptions::new())
                .await
                .unwrap();
        }
        let (depth, order) = (rng.u32(1..=3), ["", "ORDER BY v, id"][rng.usize(..2)]);
        let sql = format!(
            "SELECT id, k, octet_length(s), right(s, 9), v FROM {} {order}",
            relation(rng, depth)
        );
        println!("plan {number}, on {partitions} partitions in {budget_bytes} bytes");
        // DataFusion alone fails to plan some nestings, which leaves no rows to compare with.
        let stock_plan = stock.sql(&sql).await.unwrap().create_physical_plan().await;
        if stock_plan.is_err_and(|error| error.to_string().contains("field nullability")) {
            println!("stock DataFusion cannot plan {sql}");
            continue;
        }

        let plan = assert_same(&ours, &stock, &sql).await;
        let peak_bytes = rig.runtime.peak_bytes();
        assert!(peak_bytes <= budget_bytes, "{sql}\n{}the peak was {peak_bytes}", text(&plan));
        drop(plan);
        rig.settle().await;
    }
}
