//! Every kind of stage gives the rows of a single process.

use crate::cluster::{Cluster, rows};

const QUERIES: &[&str] = &[
    "SELECT shop, count(*), sum(price), avg(price), avg(units), min(note) FROM sales GROUP BY shop",
    "SELECT kind, median(units), count(DISTINCT note), sum(DISTINCT units), max(id) FROM sales GROUP BY kind",
    "SELECT count(DISTINCT note), count(DISTINCT shop), count(*) FROM sales WHERE id % 7 > 7",
    "SELECT shop, array_agg(id ORDER BY units, id), first_value(note ORDER BY id) FROM sales GROUP BY shop",
    "SELECT kind, shop, sum(units) FROM sales GROUP BY ROLLUP (kind, shop)",
    "SELECT city, sum(units) FROM sales JOIN shops ON shop = shops.id GROUP BY city ORDER BY city",
    "SELECT sales.id, shops.id, city FROM sales FULL JOIN shops ON shop = shops.id AND kind = 1",
    "SELECT shops.id, count(sales.id) FROM shops LEFT JOIN sales ON shop = shops.id GROUP BY shops.id",
    "SELECT a.id, b.id, city FROM sales a JOIN sales b USING (shop) JOIN shops ON a.units = shops.id
     WHERE a.kind = 0 AND b.kind = 1",
    "SELECT id FROM shops WHERE id NOT IN (SELECT units FROM sales WHERE kind = 2)",
    "SELECT id, rank() OVER (PARTITION BY shop ORDER BY units), sum(units) OVER (PARTITION BY shop)
     FROM sales JOIN (SELECT id AS own FROM shops) ON shop = own",
    "SELECT id, row_number() OVER (ORDER BY note, id) FROM sales",
    "SELECT note, id FROM sales ORDER BY note DESC, id",
    "SELECT id, units FROM sales ORDER BY units, id LIMIT 100 OFFSET 5000",
    "SELECT shop FROM sales WHERE kind = 1 UNION SELECT id FROM shops",
    "SELECT kind, count(*) FROM sales GROUP BY kind UNION ALL SELECT id, 0 FROM shops WHERE id < 9
     UNION ALL SELECT max(id), min(id) FROM shops",
    "SELECT 0, count(*) FROM sales UNION ALL SELECT 1, max(units) FROM sales WHERE kind = 1
     UNION ALL SELECT 2, sum(id) FROM shops UNION ALL SELECT 3, sum(id) FROM sales
     UNION ALL SELECT 4, min(id) FROM sales WHERE kind = 3",
    "SELECT units % 7, count(*) FROM (SELECT units FROM sales UNION ALL SELECT max(id) FROM shops) GROUP BY 1",
    "SELECT * FROM (SELECT id FROM shops WHERE id < 9 UNION ALL SELECT id FROM shops WHERE id = 70
     UNION ALL SELECT max(id) FROM shops UNION ALL SELECT max(id) FROM sales LIMIT 1000000)",
    "SELECT max(id) FROM shops UNION ALL SELECT shop FROM sales WHERE id % 7 > 7 GROUP BY shop",
    "SELECT a.id FROM (SELECT id FROM sales ORDER BY id LIMIT 15000) a JOIN sales b USING (id) ORDER BY a.id",
    "SELECT b.id FROM sales a JOIN (SELECT id FROM sales ORDER BY id LIMIT 15000) b USING (id)
     ORDER BY b.id LIMIT 10",
    "SELECT array_length(string_to_array(note, 'a')), count(*) FROM sales GROUP BY 1",
];

async fn assert_all_right(cluster: &Cluster) {
    for sql in QUERIES {
        cluster.assert_right(sql).await;
    }
    cluster.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn default_settings_give_the_answers_of_one_process() {
    let cluster = Cluster::start(20_000, &[]).await;
    assert_all_right(&cluster).await;

    let analysis = rows(&cluster.client, &format!("EXPLAIN ANALYZE {}", QUERIES[0])).await.unwrap();
    assert!(analysis.concat().contains("output_rows"), "{analysis:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn shuffled_joins_that_spill_give_the_answers_of_one_process() {
    let cluster = Cluster::start(20_000, &["--force-spill"]).await;
    cluster.set("ballista.optimizer.broadcast_join_threshold_bytes = 1").await;
    cluster.set("ballista.optimizer.broadcast_join_threshold_rows = 1").await;
    cluster.set("ballista.optimizer.hash_join_max_build_partition_bytes = 1").await;
    // Each partition is then written as several files, and read over the network.
    cluster.set("ballista.shuffle.sort_based.memory_limit_per_task_bytes = 50000").await;
    cluster.set("ballista.shuffle.force_remote_read = true").await;
    assert_all_right(&cluster).await;
    for executor in &cluster.executors {
        assert!(executor.status()["spill_written_bytes"].as_u64().unwrap() > 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_static_planner_gives_the_answers_of_one_process() {
    let cluster = Cluster::start(20_000, &[]).await;
    cluster.set("ballista.planner.adaptive.enabled = false").await;
    cluster.set("ballista.optimizer.broadcast_join_threshold_bytes = 1").await;
    cluster.set("ballista.shuffle.sort_based.memory_limit_per_task_bytes = 50000").await;
    assert_all_right(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_of_one_partition_interleave_their_branches() {
    let cluster = Cluster::start(2000, &[]).await;
    cluster.set("datafusion.execution.target_partitions = 3").await;
    let sql = "SELECT shop, count(*) FROM sales GROUP BY shop
        UNION ALL SELECT shop, sum(units) FROM sales GROUP BY shop";
    cluster.assert_right(sql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outer_nested_loop_is_refused_unless_it_is_one_task() {
    let cluster = Cluster::start(2000, &[]).await;
    let sql = "SELECT shops.id, sales.id FROM shops LEFT JOIN sales ON sales.id < shops.id - 190";
    let error = rows(&cluster.client, sql).await.unwrap_err().to_string();
    assert!(error.contains("target_partitions = 1"), "{error}");
    cluster.set("datafusion.execution.target_partitions = 1").await;
    cluster.assert_right(sql).await;
}
