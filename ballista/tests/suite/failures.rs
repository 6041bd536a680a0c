//! Jobs that are cancelled, cannot fit, or lose an executor or a file.

use std::path::{Path, PathBuf};

use ballista_core::serde::protobuf::{CancelJobParams, ExecutorStoppedParams};
use datafusion::common::Result;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::cluster::{Cluster, DEADLINE, Executor, rows, until};

const SUMS: &str = "SELECT kind, sum(units) FROM sales GROUP BY kind";

fn submit(cluster: &Cluster, sql: &'static str) -> JoinHandle<Result<Vec<String>>> {
    let client = cluster.client.clone();
    tokio::spawn(async move { timeout(DEADLINE, rows(&client, sql)).await.expect(sql) })
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_job_frees_its_memory_and_spill() {
    let cluster = Cluster::start(200_000, &["--force-spill"]).await;
    // It would run for hours, so only the cancellation can end it.
    let endless = "SELECT a.kind, sum(b.units) FROM sales a JOIN sales b
        ON a.kind = b.kind AND md5(a.note || b.note) < a.note GROUP BY a.kind";
    let job = submit(&cluster, endless);
    // Ballista loses a cancellation that reaches an executor before its task has started.
    until("both tasks spill", || cluster.executors.iter().all(|it| it.spill_bytes() > 0)).await;

    let labels = cluster.executors[0].tasks();
    let words: Vec<_> = labels[0].split(' ').collect();
    let ["job", job_id, "stage", _, "task", _] = words[..] else { panic!("{labels:?}") };
    let cancellation = CancelJobParams { job_id: job_id.to_owned() };
    cluster.scheduler().await.cancel_job(cancellation).await.unwrap();
    job.await.unwrap().unwrap_err();
    cluster.settle().await;
    cluster.assert_right(SUMS).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_that_cannot_fit_fails_alone() {
    let cluster = Cluster::start(20_000, &[]).await;
    let huge = submit(&cluster, "SELECT max(repeat(note, 20000000 + kind)) FROM sales");
    cluster.assert_right(SUMS).await;
    let error = huge.await.unwrap().unwrap_err().to_string();
    assert!(
        error.contains("ResourcesExhausted") || error.contains("Resources exhausted"),
        "{error}"
    );
    cluster.assert_right(SUMS).await;
    cluster.settle().await;
}

const PLACES: &str = "SELECT place, count(*), sum(id), max(note) FROM
    (SELECT *, row_number() OVER (PARTITION BY shop ORDER BY note, id) AS place FROM sales) GROUP BY place";

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_executor_leaves_no_spill_and_its_work_is_redone() {
    let mut cluster = Cluster::start(100_000, &["--force-spill"]).await;
    cluster.set("ballista.planner.adaptive.enabled = false").await;
    let (job, name) = kill_one_that_spills(&mut cluster).await;

    // Heartbeats would tell the scheduler the same, minutes later.
    let stop = ExecutorStoppedParams { executor_id: name, reason: "killed".to_owned() };
    cluster.scheduler().await.executor_stopped(stop).await.unwrap();
    // The scheduler does not get back the vcores of a stage that it rolls back.
    cluster.executors.push(Executor::start("third", cluster.port, cluster.folder.path(), &[]));
    assert_eq!(job.await.unwrap().unwrap(), rows(&cluster.local, PLACES).await.unwrap());
    cluster.settle().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_fails_an_adaptive_job_and_names_the_setting() {
    let mut cluster = Cluster::start(100_000, &["--force-spill"]).await;
    let (job, _) = kill_one_that_spills(&mut cluster).await;
    let error = job.await.unwrap().unwrap_err().to_string();
    assert!(error.contains("ballista.planner.adaptive.enabled"), "{error}");
    cluster.settle().await;
}

/// Returns the job that was running, and the executor's name.
async fn kill_one_that_spills(cluster: &mut Cluster) -> (JoinHandle<Result<Vec<String>>>, String) {
    cluster.set("ballista.client.io_retries_times = 1").await;
    cluster.set("ballista.client.io_retry_wait_time_ms = 1").await;
    cluster.set("ballista.shuffle.sort_based.memory_limit_per_task_bytes = 200000").await;
    let job = submit(cluster, PLACES);
    let mut victim = None;
    until("an executor spills", || {
        victim = cluster.executors.iter().position(|executor| executor.spill_bytes() > 0);
        victim.is_some()
    })
    .await;

    let victim = cluster.executors.remove(victim.unwrap());
    assert!(!job.is_finished());
    drop(victim.process);
    assert_eq!(files_in(&victim.spill_dir), [] as [PathBuf; 0]);
    for file in files_in(&cluster.folder.path().join(&victim.name)) {
        assert!(file.file_name().unwrap().to_string_lossy().starts_with("data"), "{file:?}");
    }
    (job, victim.name)
}
