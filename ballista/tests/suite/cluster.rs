//! A cluster with two tables, and ways to look at what it does.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::prelude::SessionContext;
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::timeout;
use tonic::transport::Channel;

use crate::processes::{self, HOST, Process};

pub const EXECUTOR: &str = env!("CARGO_BIN_EXE_memweir-executor");

/// Most of it goes to the code of a debug build.
pub const LIMIT_BYTES: usize = 384 << 20;

/// It only turns a hang into a failure.
pub const DEADLINE: Duration = Duration::from_secs(200);

pub struct Executor {
    pub name: String,
    pub process: Process,
    pub spill_dir: PathBuf,
    status_port: u16,
}

impl Executor {
    pub fn start(name: &str, scheduler_port: u16, folder: &Path, options: &[&str]) -> Self {
        let status_port = processes::free_port().unwrap();
        let spill_dir = folder.join(format!("{name}-spill"));
        std::fs::create_dir(&spill_dir).unwrap();
        let mut command = Command::new(EXECUTOR);
        command.arg(format!("--memory-limit={LIMIT_BYTES}")).arg("--vcores=2").args(options);
        command.arg(format!("--status={HOST}:{status_port}")).arg("--spill-dir").arg(&spill_dir);
        let process = Process::executor(&mut command, scheduler_port, folder, name).unwrap();
        Self { name: name.to_owned(), process, spill_dir, status_port }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&processes::get(self.status_port, "/snapshot.json").unwrap()).unwrap()
    }

    /// The labels of its running queries.
    pub fn tasks(&self) -> Vec<String> {
        let status = self.status();
        let queries = status["tasks"].as_array().unwrap().iter().filter(|it| it["kind"] == "query");
        queries.map(|task| task["label"].as_str().unwrap().to_owned()).collect()
    }

    pub fn spill_bytes(&self) -> u64 {
        self.status()["spill_store"]["used_bytes"].as_u64().unwrap()
    }
}

pub struct Cluster {
    pub executors: Vec<Executor>,
    pub client: SessionContext,
    pub local: SessionContext,
    pub port: u16,
    pub folder: TempDir,
}

impl Cluster {
    /// Two executors of two vcores, and the tables of [`write_tables`].
    pub async fn start(rows: usize, options: &[&str]) -> Self {
        let _ = tracing_subscriber::fmt().with_env_filter("warn").with_test_writer().try_init();
        let (folder, port) = (tempfile::tempdir().unwrap(), processes::free_port().unwrap());
        tokio::spawn(processes::run_scheduler(port));
        until("the scheduler listens", || processes::is_listening(port)).await;
        let start = |name| Executor::start(name, port, folder.path(), options);
        let executors = vec![start("first"), start("second")];

        // Six partitions make tasks of one and of two, whose numbers are not the stage's.
        let (client, local) = (processes::connect(port, 6).await.unwrap(), SessionContext::new());
        for name in write_tables(folder.path(), rows).await {
            let path = format!("{}/{name}/", folder.path().display());
            for session in [&client, &local] {
                session.register_parquet(name, &path, Default::default()).await.unwrap();
            }
        }
        Self { executors, client, local, port, folder }
    }

    pub async fn set(&self, setting: &str) {
        self.client.sql(&format!("SET {setting}")).await.unwrap();
    }

    pub async fn scheduler(&self) -> SchedulerGrpcClient<Channel> {
        SchedulerGrpcClient::connect(format!("http://{HOST}:{}", self.port)).await.unwrap()
    }

    /// Checks the rows of `sql`, and their order if it asks for one.
    pub async fn assert_right(&self, sql: &str) {
        let found = timeout(DEADLINE, rows(&self.client, sql)).await.expect(sql);
        let found = found.unwrap_or_else(|error| panic!("{sql}\n{error}"));
        let expected = rows(&self.local, sql).await.unwrap();
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert_eq!((difference, found.len()), (None, expected.len()), "{sql}");
    }

    /// Waits until no query holds memory or spill, and checks that the limit has held.
    pub async fn settle(&self) {
        for executor in &self.executors {
            until("all tasks end", || executor.tasks().is_empty()).await;
            until("all spill is freed", || executor.spill_bytes() == 0).await;
            assert!(executor.process.peak_resident_bytes().unwrap() <= LIMIT_BYTES);
        }
    }
}

/// Writes `sales` of `rows` rows and `shops` of a tenth, each as six files, and returns their names.
pub async fn write_tables(folder: &Path, rows: usize) -> [&'static str; 2] {
    let shops = rows / 10;
    let sales = format!(
        "value AS id, nullif(value * 7919 % {}, 3) AS shop, value % 5 AS kind, value * 31 % 1000 AS units,
         (value % 977)::decimal(10, 2) AS price, 'note ' || md5((value % 5003)::text) AS note",
        shops + shops / 4
    );
    let tables = [
        ("sales", rows, &*sales),
        ("shops", shops, "value AS id, 'city ' || (value % 37) AS city"),
    ];
    for (name, rows, columns) in tables {
        for part in 0..6 {
            let path = folder.join(name).join(format!("{part}.parquet"));
            let sql = format!(
                "COPY (SELECT {columns} FROM range({part}, {rows}, 6)) TO '{}'",
                path.display()
            );
            SessionContext::new().sql(&sql).await.unwrap().collect().await.unwrap();
        }
    }
    tables.map(|(name, ..)| name)
}

/// Sorted, unless the query ends in an order of its own.
pub async fn rows(context: &SessionContext, sql: &str) -> Result<Vec<String>> {
    let (mut rows, options) = (Vec::new(), FormatOptions::new().with_null("NULL"));
    for batch in context.sql(sql).await?.collect().await? {
        let columns =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let row = |row| {
            columns.iter().map(|column| format!("{}|", column.value(row))).collect::<String>()
        };
        rows.extend((0..batch.num_rows()).map(row));
    }
    if !sql.rsplit(')').next().is_some_and(|end| end.contains("ORDER BY")) {
        rows.sort_unstable();
    }
    Ok(rows)
}

pub async fn until(what: &str, mut is_true: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !is_true() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
