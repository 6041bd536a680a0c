//! `COPY` and `INSERT` within a budget.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::support::{MIB, Rig, has_answer, rows, rows_of, stock};

const BUDGET_BYTES: usize = 24 * MIB;

/// For each folder under `root`, the contents of its files. Their names are random.
fn contents(root: &Path) -> BTreeMap<PathBuf, Vec<Vec<String>>> {
    let (mut found, mut folders) = (BTreeMap::<_, Vec<_>>::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
                continue;
            }
            let files = found.entry(folder.strip_prefix(root).unwrap().to_owned()).or_default();
            files.push(lines(&path));
            files.sort();
        }
    }
    found
}

fn lines(path: &Path) -> Vec<String> {
    if path.extension().is_none_or(|extension| extension != "parquet") {
        return fs::read_to_string(path).unwrap().lines().map(str::to_owned).collect();
    }
    let file = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
    let order = file.metadata().row_groups().first().map(|group| group.sorting_columns());
    let header = format!("{:?} {order:?}", file.schema());
    let rows = file.build().unwrap().flat_map(|batch| rows_of(&batch.unwrap()));
    [header].into_iter().chain(rows).collect()
}

/// Runs `statements` with an empty folder for `@`, and compares counts and files with stock's.
async fn check(statements: &[&str]) {
    let rig = Rig::new(BUDGET_BYTES);
    let mut outcomes = Vec::new();
    for context in [rig.session(1), stock(1)] {
        let (folder, mut counts) = (tempfile::tempdir().unwrap(), Vec::new());
        for sql in statements {
            let sql = sql.replace('@', &folder.path().display().to_string());
            counts
                .push(rows(&context, &sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")));
        }
        outcomes.push((counts, contents(folder.path())));
    }
    assert_eq!(outcomes[0].0, outcomes[1].0, "{statements:?}");
    assert!(outcomes[0].1 == outcomes[1].1, "{statements:?}");
    let peak_bytes = rig.settle().await.peak_bytes;
    assert!(peak_bytes <= BUDGET_BYTES, "{statements:?} took {peak_bytes} bytes");
}

#[tokio::test(flavor = "multi_thread")]
async fn many_partitions_keep_their_rows_in_order() {
    let table = "SELECT value, (value % 150)::text a, value % 2 = 0 b FROM range(9000)";
    // The second order is by a column that is not written.
    for (format, order) in
        [("parquet", "value DESC"), ("csv", "value * 7 % 9001"), ("json", "a, value")]
    {
        let copy = format!(
            "COPY ({table} ORDER BY {order}) TO '@/' STORED AS {format} PARTITIONED BY (b, a)"
        );
        check(&[&copy]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_rows_hold_the_limit() {
    let table = "SELECT value, value % 2 k, repeat(value::text, 30000) s FROM range(100, 400)";
    let plain = "OPTIONS (compression uncompressed)";
    check(&[&format!("COPY ({table}) TO '@/t.parquet' {plain}")]).await;
    check(&[&format!("COPY ({table}) TO '@/' STORED AS PARQUET PARTITIONED BY (k) {plain}")]).await;
    check(&[&format!("COPY ({table}) TO '@/t.csv'")]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wide_table_holds_the_limit() {
    let columns: Vec<_> = (0..400).map(|at| format!("value + {at} c{at}")).collect();
    check(&[&format!("COPY (SELECT {} FROM range(3000)) TO '@/t.parquet'", columns.join(", "))])
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn inserts_append_and_empty_inputs_give_the_same_files() {
    let insert = "INSERT INTO t SELECT value, (value % 3)::text FROM range(50)";
    for format in ["parquet", "csv"] {
        let create = format!(
            "CREATE EXTERNAL TABLE t (n BIGINT, k TEXT) STORED AS {format} PARTITIONED BY (k) LOCATION '@/'"
        );
        check(&[&create, insert, insert, "SELECT count(*), sum(n) FROM t"]).await;
        let nothing = "SELECT value, value k FROM range(9) WHERE value > 9";
        check(&[&format!("COPY ({nothing}) TO '@/t.{format}'")]).await;
        check(&[&format!("COPY ({nothing}) TO '@/' STORED AS {format} PARTITIONED BY (k)")]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_of_the_input_and_of_the_sink_reach_the_host() {
    let (rig, folder) = (Rig::new(BUDGET_BYTES), tempfile::tempdir().unwrap());
    for (table, partitioning, cause) in [
        ("SELECT value, [value] k FROM range(9)", "PARTITIONED BY (k)", "hive partitions"),
        (
            "/* 55 accepts these */ SELECT value, nullif(value, 5) k FROM range(9)",
            "PARTITIONED BY (k)",
            "NULL values",
        ),
        ("SELECT 1 / (200000 - value) FROM range(200001)", "", "Divide by zero"),
        ("SELECT [value] FROM range(200000)", "", "Nested type"),
    ]
    .into_iter()
    .filter(|(table, ..)| has_answer(table))
    {
        let path = folder.path().display();
        let sql = format!("COPY ({table}) TO '{path}/' STORED AS CSV {partitioning}");
        let error = rows(&rig.session(1), &sql).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{sql}: {error}");
        rig.settle().await;
    }
}
