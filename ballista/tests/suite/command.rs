//! The executor's own options, and the `cluster` example.

use std::path::Path;
use std::process::Command;

use datafusion::prelude::SessionContext;

use crate::cluster::{EXECUTOR, LIMIT_BYTES, rows, write_tables};

#[test]
fn the_size_of_ballistas_pool_and_a_tiny_limit_are_refused() {
    for (option, advice) in
        [("--memory-pool-size=1GB", "--memory-limit"), ("--memory-limit=90MiB", "needs 96.0 MiB")]
    {
        let output = Command::new(EXECUTOR).arg(option).output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && report.contains(advice), "{report}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_example_writes_its_result_and_each_executors_peak() {
    let folder = tempfile::tempdir().unwrap();
    let (data, query) = (folder.path().join("a [folder]"), folder.path().join("query.sql"));
    write_tables(folder.path(), 1000).await;
    std::fs::create_dir(&data).unwrap();
    std::fs::rename(folder.path().join("sales"), data.join("Sales")).unwrap();
    let sql = "\u{feff}-- by kind\r\nSELECT kind, count(*) n FROM sales GROUP BY 1 ORDER BY 1;\r\n";
    std::fs::write(&query, sql).unwrap();

    let result = folder.path().join("result.parquet");
    let mut example = Command::new(Path::new(EXECUTOR).with_file_name("examples/cluster"));
    example.arg("--data").arg(data).arg(format!("--memory-limit={LIMIT_BYTES}"));
    let output = example.arg("-o").arg(&result).arg(query).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    assert_eq!(report.matches("peak resident").count(), 2, "{report}");

    let local = SessionContext::new();
    local.register_parquet("result", result.to_string_lossy(), Default::default()).await.unwrap();
    let expected = Vec::from_iter((0..5).map(|kind| format!("{kind}|200|")));
    assert_eq!(rows(&local, "SELECT * FROM result").await.unwrap(), expected);
}
