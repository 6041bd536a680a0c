//! Aggregations of every kind give DataFusion's rows, and hold their limit.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, Volatility, create_udaf};
use datafusion::prelude::SessionContext;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

/// Each query gives the right rows when it spills, and its aggregations are all replaced or all stay.
async fn check(is_replaced: bool, queries: &[&str]) {
    let (rng, rig) = (&mut seeded_rng(), Rig::forced());
    for sql in queries.iter().filter(|sql| has_answer(sql)) {
        let partitions = rng.usize(1..=3);
        let (session, stock) = (rig.session(partitions), stock(partitions));
        tables::register(rng, [&session, &stock]);
        let plan = assert_same(&session, &stock, sql).await;
        let [ours, theirs] =
            ["MemweirAggregateExec", "AggregateExec"].map(|it| count(&plan, it) > 0);
        assert_eq!([ours, theirs], [is_replaced, !is_replaced], "{sql}\n{}", text(&plan));
    }
    rig.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn functions_with_partial_states() {
    check(true, &[
        "SELECT k, round(stddev(id), 4), round(corr(id, m), 4) + 0, bool_or(flag), bit_xor(big), sum(m), count(*) FROM a GROUP BY k",
        "SELECT flag, round(var_pop(id) + pi(), 3), round(regr_slope(id, k), 5), approx_distinct(s), count(k, s), max(d) FROM a GROUP BY flag",
        "SELECT s, max(list), min(CAST(m AS DECIMAL(50, 2))), sum(CAST(m AS DECIMAL(50, 2))), min(to_timestamp(id) - to_timestamp(k)) FROM a GROUP BY s",
        "SELECT f, first_value(s ORDER BY m, id), last_value(d ORDER BY id) IGNORE NULLS, first_value(list ORDER BY f, id DESC) FROM a GROUP BY f",
        "SELECT DISTINCT ON (k) k, id, s FROM a ORDER BY k, f DESC, id",
        "/* 55 evaluates rows that are filtered out */ SELECT k % 5, bit_or(1000 / (k % 7)) FILTER (WHERE k % 7 > 0) FROM a GROUP BY 1",
        "SELECT k % 5, bit_or(k % 7) FILTER (WHERE k % 7 > 0), bool_and(flag) FILTER (WHERE id < 0), count(*) FILTER (WHERE flag) FROM a GROUP BY 1",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn functions_that_keep_their_rows() {
    check(true, &[
        "SELECT k, array_sort(array_agg(s)), length(string_agg(s, '--')), array_sort(array_agg(DISTINCT flag)) FROM a GROUP BY k",
        "SELECT flag, array_agg(list ORDER BY f DESC, id), string_agg(s, ',' ORDER BY f DESC, id) FILTER (WHERE m > 0), sum(id) FROM a GROUP BY flag",
        "SELECT s, array_agg(k ORDER BY id), array_agg(m ORDER BY id DESC), nth_value(f, 2 ORDER BY id) FROM sorted GROUP BY s",
        "SELECT string_agg(DISTINCT s, '' ORDER BY s DESC), count(*) FROM a",
        "SELECT array_agg(id ORDER BY id), median(m), count(DISTINCT k), count(*), stddev(id) FROM a WHERE k % 7 = 9",
        "SELECT k, approx_percentile_cont(0.9) WITHIN GROUP (ORDER BY id), approx_median(id) FROM a WHERE k > 0 GROUP BY k",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn percentiles_and_distinct_values() {
    let queries = [
        "SELECT k, median(f), median(m), median(CAST(-f AS FLOAT)), median(CAST(-m AS DECIMAL(60, 3))), count(*) FROM a GROUP BY k",
        "SELECT median(f), median(big), median(m * m), median(CAST(-m AS DECIMAL(60, 3))), median(id) FILTER (WHERE flag), median(2.5) FROM a",
        "SELECT flag, percentile_cont(0.37) WITHIN GROUP (ORDER BY m DESC), percentile_cont(f, 0.913), quantile_cont(big, 0.001) FROM a GROUP BY flag",
        "SELECT flag, median(DISTINCT f), sum(DISTINCT k), avg(DISTINCT m), count(DISTINCT f), count(DISTINCT d), max(s) FROM a GROUP BY flag",
        "/* 55 fails */ SELECT flag, bit_xor(DISTINCT k), count(DISTINCT d), max(s) FROM a GROUP BY flag",
        "SELECT k % 3, sum(DISTINCT k) FILTER (WHERE flag), sum(DISTINCT k), count(DISTINCT s) FILTER (WHERE m > 0), round(var(DISTINCT k) + pi(), 3) FROM a GROUP BY 1",
    ].map(tables::for_percentiles);
    check(true, &queries.each_ref().map(String::as_str)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn grouping_sets() {
    check(true, &[
        "SELECT k, flag, count(*), sum(k), grouping(k, flag), grouping(flag) FROM a GROUP BY ROLLUP (k, flag)",
        "SELECT f, d, flag, count(DISTINCT s), max(m) FROM a GROUP BY CUBE (f, d, flag)",
        "SELECT s, k % 3, median(m), array_agg(id ORDER BY id) FROM a GROUP BY GROUPING SETS ((s), (k % 3), (s), ())",
        "SELECT id, count(*), sum(id), grouping(id) FROM a WHERE k % 7 = 9 GROUP BY GROUPING SETS ((), (id), ())",
        "SELECT k, count(*), median(id) FROM a WHERE k % 7 = 9 GROUP BY ROLLUP (k)",
        "SELECT b.id, n FROM b JOIN (SELECT k, count(*) AS n FROM a GROUP BY ROLLUP (k)) x ON x.k IS NOT DISTINCT FROM b.k",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn limits_and_sorted_input() {
    check(
        true,
        &[
            "SELECT s, max(id) AS n FROM a GROUP BY s ORDER BY n DESC LIMIT 9",
            "SELECT k, min(id) AS n FROM a GROUP BY k ORDER BY n LIMIT 20000",
            "SELECT DISTINCT s FROM a ORDER BY s LIMIT 9",
            "SELECT DISTINCT flag, f FROM a LIMIT 5000",
            "SELECT a.id IS NULL FROM (SELECT DISTINCT id, s FROM a LIMIT 7) x LEFT JOIN a ON a.id = x.id AND (a.s IS NOT DISTINCT FROM x.s)",
            "SELECT id, k, count(*) FROM sorted GROUP BY id, k ORDER BY id",
            "SELECT id, median(m), array_agg(s) FROM sorted GROUP BY id ORDER BY id LIMIT 50",
        ],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn aggregations_with_bounded_state_stay() {
    check(false, &[
        "SELECT count(*), round(stddev(id), 3), max(s), first_value(s ORDER BY id), approx_distinct(k) FROM a",
        "SELECT k, max(id) AS n FROM a GROUP BY k ORDER BY n DESC LIMIT 9",
        "SELECT id, sum(m), min(s) FROM sorted GROUP BY id",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn distinct_under_a_limit_stops_its_input() {
    let rig = Rig::new(64 * MIB);
    let endless = "range(1000000000000000)";
    for input in [
        format!("{endless} b"),
        format!("range(50) a LEFT JOIN {endless} b ON a.value = b.value % 50"),
    ] {
        let sql = format!("SELECT DISTINCT 'v' || (b.value / 90) FROM {input} LIMIT 300");
        let mut rows = rows(&rig.session(2), &sql).await.unwrap();
        rows.sort_unstable();
        rows.dedup();
        assert!(rows.len() == 300 && rows.iter().all(|row| row.starts_with('v')), "{rows:?}");
    }
    rig.settle().await;
}

/// A host's `sum` of products, whose state takes far more than it admits.
#[derive(Debug)]
struct Heavy(Vec<i64>);

impl Accumulator for Heavy {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let [left, right] = [0, 1].map(|at| values[at].as_primitive::<Int64Type>().values());
        self.0[0] += left.iter().zip(right).map(|(left, right)| left * right).sum::<i64>();
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.0[0] += states[0].as_primitive::<Int64Type>().values().iter().sum::<i64>();
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.0[0].into())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn size(&self) -> usize {
        0
    }
}

fn with_heavy(session: SessionContext) -> SessionContext {
    let (number, state) = (DataType::Int64, Arc::new(vec![DataType::Int64]));
    let new = Arc::new(|_: AccumulatorArgs<'_>| {
        Ok(Box::new(Heavy(vec![0; 8 << 10])) as Box<dyn Accumulator>)
    });
    let arguments = vec![number.clone(); 2];
    session.register_udaf(create_udaf(
        "heavy",
        arguments,
        number.into(),
        Volatility::Immutable,
        new,
        state,
    ));
    session
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hosts_function_is_held_to_the_limit_by_its_measured_states() {
    let sql = "SELECT value % 2000, heavy(value, 3) FROM range(6000) GROUP BY 1";
    for partitions in [1, 2] {
        let rig = Rig::new(16 * MIB);
        assert_same(&with_heavy(rig.session(partitions)), &with_heavy(stock(1)), sql).await;
        rig.settle().await;
        assert!(rig.runtime.peak_bytes() <= 16 * MIB, "{}", rig.runtime.peak_bytes());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_result_that_cannot_fit_is_refused_within_the_limit() {
    for (name, function) in [
        ("string_agg", "length(string_agg(text, ',')), count(*)"),
        ("array_agg", "cardinality(array_agg(text)) AS n"),
    ] {
        let rig = Rig::new(24 * MIB);
        let session = rig.session(1);
        session.sql("SET datafusion.execution.batch_size = 200").await.unwrap();
        let sql = format!(
            "SELECT {function} FROM (SELECT repeat('x', 999) || value AS text FROM range(30000))"
        );
        let error = rows(&session, &sql).await.unwrap_err();
        assert!(matches!(error, DataFusionError::ResourcesExhausted(_)), "{error}");
        assert!(error.to_string().contains(&format!("groups of {name} ")), "{error}");
        assert!(rig.runtime.peak_bytes() <= 24 * MIB, "{}", rig.runtime.peak_bytes());
    }
}
