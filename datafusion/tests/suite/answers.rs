//! Every node that is replaced gives DataFusion's own rows.

use std::sync::Arc;

use datafusion::arrow::array::*;
use memweir_testing::seeded_rng;

use crate::support::*;
use crate::tables;

/// Each query has a node called `ours` and none called `theirs`, and gives the right rows when it spills.
async fn check(ours: &str, theirs: &str, queries: impl IntoIterator<Item: AsRef<str>>) {
    let (rng, rig) = (&mut seeded_rng(), Rig::forced());
    for sql in queries.into_iter().filter(|sql| has_answer(sql.as_ref())) {
        let (sql, partitions) = (sql.as_ref(), rng.usize(1..=3));
        let (session, stock) = (rig.session(partitions), stock(partitions));
        if rng.bool() {
            // Small tables too are then joined in partitions.
            let partitioned = "SET datafusion.optimizer.hash_join_single_partition_threshold = 0";
            session.sql(partitioned).await.unwrap();
        }
        tables::register(rng, [&session, &stock]);
        let plan = assert_same(&session, &stock, sql).await;
        assert!(count(&plan, ours) > 0 && count(&plan, theirs) == 0, "{sql}\n{}", text(&plan));
    }
    rig.settle().await;
    assert!(rig.spilled_bytes() > 0);
}

async fn check_joins(queries: impl IntoIterator<Item: AsRef<str>>) {
    check("MemweirHashJoinExec", "HashJoinExec", queries).await;
}

/// With either table on the left, since DataFusion builds on the smaller.
fn both_ways(template: &str) -> [String; 2] {
    [("a", "b"), ("b", "a")]
        .map(|(x, y)| template.replace("$x", &format!("{x} x")).replace("$y", &format!("{y} y")))
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_of_every_type_with_and_without_a_filter() {
    let mut queries = Vec::new();
    for on in ["x.k = y.k", "x.k = y.k AND x.m < y.m + x.id"] {
        for join in
            ["", "LEFT", "RIGHT", "FULL", "LEFT SEMI", "LEFT ANTI", "RIGHT SEMI", "RIGHT ANTI"]
        {
            queries.extend(both_ways(&format!("SELECT * FROM $x {join} JOIN $y ON {on}")));
        }
        queries.extend(both_ways(&format!(
            "SELECT id FROM $x WHERE flag OR EXISTS (SELECT 1 FROM $y WHERE {on})"
        )));
    }
    check_joins(queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_on_every_kind_of_key() {
    let conditions = [
        "x.s = y.s",
        "x.d = y.d",
        "x.d = y.s AND x.flag = y.flag",
        "x.f = y.f",
        "CAST(x.f AS FLOAT) = CAST(y.f AS FLOAT)",
        "x.k + 1 = y.id",
        "x.k = y.k AND x.k = y.id",
        "x.k IS NOT DISTINCT FROM y.k",
        "(x.s IS NOT DISTINCT FROM y.s) AND x.d < y.d",
    ];
    check_joins(
        conditions.map(|on| format!("SELECT x.id, y.*, x.f AS g FROM a x FULL JOIN b y ON {on}")),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn not_in_and_set_operations() {
    let templates = [
        "SELECT id FROM $x WHERE k NOT IN (SELECT k FROM $y)",
        "SELECT id FROM $x WHERE k NOT IN (SELECT k FROM $y WHERE k IS NOT NULL)",
        "SELECT id FROM $x WHERE k NOT IN (SELECT k FROM $y WHERE k % 7 = 9)",
        "SELECT s, flag FROM $x INTERSECT SELECT s, flag FROM $y",
        "SELECT k FROM $x EXCEPT SELECT k FROM $y",
    ];
    check_joins(templates.into_iter().flat_map(both_ways)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_among_other_nodes() {
    check_joins([
        "SELECT count(*) FROM a JOIN b USING (k)",
        "SELECT a.k AS p, a.k AS q, b.k AS r FROM a JOIN b ON a.k = b.k",
        "SELECT x.n, c.d FROM (SELECT a.id + b.id AS n, a.d FROM a LEFT JOIN b USING (k) \
         WHERE b.flag IS NOT TRUE) x JOIN b c ON x.n = c.id AND x.d <> c.d",
        "SELECT a.id, b.id, sum(b.id) OVER (PARTITION BY a.k ORDER BY a.id, b.id) FROM a JOIN b ON a.k = b.k",
        "SELECT a.k, median(b.id) FROM a JOIN b ON a.k = b.k GROUP BY a.k",
        "SELECT count(*) FROM (SELECT a.id FROM a JOIN b USING (k) LIMIT 7) x JOIN a USING (id)",
        "SELECT a.id FROM a JOIN b USING (k) WHERE a.m > (SELECT avg(a.m) FROM a JOIN b USING (s))",
        "SELECT a.id FROM a JOIN b USING (k) UNION ALL SELECT b.id FROM a JOIN b USING (s)",
        "SELECT s.id FROM b JOIN sorted s USING (k) ORDER BY s.id",
        "SELECT s.id FROM b JOIN sorted s USING (k) ORDER BY s.id LIMIT 20",
    ])
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_joins_keys_thin_out_the_nodes_under_it_and_change_no_row() {
    let (rng, rig) = (&mut seeded_rng(), Rig::new(256 * MIB));
    let (session, stock) = (rig.session(2), stock(2));
    tables::register(rng, [&session, &stock]);
    session.sql("SET datafusion.optimizer.join_reordering = false").await.unwrap();
    let mut below = vec![
        "SELECT k, count(*) AS n FROM a GROUP BY k".to_owned(),
        "SELECT CAST(count(*) AS INT) AS k, s FROM a GROUP BY s".to_owned(),
        "SELECT a.k + 1 AS k, b.id FROM a JOIN b USING (k)".to_owned(),
        "SELECT k, id FROM a WHERE k NOT IN (SELECT id FROM b WHERE flag)".to_owned(),
        "SELECT k, id FROM b WHERE flag OR EXISTS (SELECT 1 FROM a WHERE a.k = b.k)".to_owned(),
        "SELECT a.k, b.id FROM a JOIN b ON a.k IS NOT DISTINCT FROM b.k".to_owned(),
    ];
    for (join, side) in [
        ("", "a"),
        ("LEFT", "a"),
        ("RIGHT", "b"),
        ("LEFT SEMI", "a"),
        ("LEFT ANTI", "a"),
        ("RIGHT ANTI", "b"),
    ] {
        below.push(format!("SELECT {side}.k, {side}.id FROM a {join} JOIN b ON a.k = b.k"));
    }
    below.push("SELECT coalesce(b.k, 0) AS k, a.id FROM a FULL JOIN b ON a.id = b.k".to_owned());
    for below in below {
        let few = "SELECT CAST(id AS INT) AS k FROM sorted WHERE id % 9 = 0";
        assert_same(
            &session,
            &stock,
            &format!("SELECT x.* FROM ({few}) few JOIN ({below}) x USING (k)"),
        )
        .await;
    }

    let sql = "SELECT * FROM (SELECT k FROM b WHERE id % 150 = 0) few JOIN (SELECT k, count(*) FROM a GROUP BY k) x USING (k)";
    let plan = assert_same(&session, &stock, sql).await;
    let groups = find(&plan, "MemweirAggregateExec").unwrap().metrics().unwrap().output_rows();
    assert!(groups <= Some(3), "{groups:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_joins_keys_never_leave_a_group_with_some_of_its_rows() {
    // The first rows all have a partner, so a runtime filter that pauses would pass some of the later ones.
    let sql = "SELECT count(*), sum(x.share) FROM range(100) few JOIN (\
        SELECT k, 1000 / (count(*) / 500) AS share FROM (\
            SELECT CASE WHEN value < 50000 THEN value % 100 ELSE 100 + value % 300 END AS k FROM range(200000)\
        ) GROUP BY k) x ON few.value = x.k";
    let session = Rig::new(256 * MIB).session(1);
    session.sql("SET datafusion.optimizer.join_reordering = false").await.unwrap();
    let plan = assert_same(&session, &stock(1), sql).await;
    let groups = find(&plan, "MemweirAggregateExec").unwrap().metrics().unwrap().output_rows();
    assert_eq!(groups, Some(100));
}

#[tokio::test(flavor = "multi_thread")]
async fn dictionaries_that_no_cast_can_make_pass_through_a_join() {
    let (session, stock) = (Rig::forced().session(2), stock(2));
    let flags = DictionaryArray::new(
        Int32Array::from_iter_values((0..50).map(|row| row % 2)),
        Arc::new(BooleanArray::from(vec![true, false])),
    );
    let columns: [(_, ArrayRef); 2] =
        [("value", Arc::new(Int64Array::from_iter_values(0..50))), ("flag", Arc::new(flags))];
    let table = RecordBatch::try_from_iter(columns).unwrap();
    for session in [&session, &stock] {
        session.register_batch("flags", table.clone()).unwrap();
    }
    assert_same(&session, &stock, "SELECT * FROM flags JOIN range(9) USING (value)").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn aggregations() {
    let queries = [
        "SELECT k, count(*), count(s), sum(m), avg(m), min(s), max(d), min(flag) FROM a GROUP BY k",
        "SELECT s, d, sum(big), sum(CAST(id AS BIGINT UNSIGNED)), avg(id), sum(m * m), avg(m * m) FROM a GROUP BY s, d",
        "/* 55 gives any of the zeros and NaNs */ SELECT f, count(*), min(f), max(-f) FROM a GROUP BY f",
        "/* 55 gives any of the zeros and NaNs */ SELECT k % 9, min(f), max(f) FROM a GROUP BY 1",
        "SELECT f, count(*), min(id / 4.0), max(-id / 4.0 - 1) FROM a GROUP BY f",
        "SELECT k % 9, count(DISTINCT f), count(DISTINCT s), sum(id) FROM a GROUP BY 1",
        "SELECT k, sum(id) FILTER (WHERE flag), count(*) FILTER (WHERE m > 0), max(s) FILTER (WHERE f < 3), \
         avg(m) FILTER (WHERE flag) FROM a GROUP BY k",
        "SELECT k, sum(m), avg(m), count(m), sum(CAST(id AS DOUBLE)) FROM a GROUP BY k HAVING count(*) > 1",
        "SELECT DISTINCT flag, s FROM a",
        "SELECT count(DISTINCT k), count(DISTINCT s), max(m) FROM a",
        "SELECT count(DISTINCT k), count(DISTINCT s), avg(m) FROM a WHERE k % 7 = 9",
        "SELECT n, count(*) FROM (SELECT a.k, count(b.id) AS n FROM a LEFT JOIN b USING (k) GROUP BY 1) GROUP BY n",
    ];
    check("MemweirAggregateExec", "AggregateExec", queries).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sorts() {
    let queries = [
        "SELECT * FROM a ORDER BY f, id",
        "SELECT id FROM a ORDER BY f DESC NULLS LAST, s NULLS FIRST, id",
        "SELECT * FROM a ORDER BY d DESC, -m, id LIMIT 50 OFFSET 3",
        "SELECT list FROM a ORDER BY flag, k % 5, id DESC",
        "SELECT id, rank() OVER (PARTITION BY s ORDER BY f) FROM a",
        "SELECT a.id, b.id FROM a JOIN b USING (k) ORDER BY b.s, 1, 2",
    ];
    check("MemweirSortExec", "SortExec", queries).await;
}
