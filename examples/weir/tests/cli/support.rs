//! Runs `weir` in a folder of its own, and makes and reads its files.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::properties::WriterProperties;
use tempfile::TempDir;

pub struct Sandbox(TempDir);

#[derive(Debug)]
pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces. Generated data is shared by all tests, and by later runs.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_weir"));
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
        command.args(line.split(' ')).current_dir(self.0.path()).env("XDG_CACHE_HOME", cache);
        command
    }

    pub fn run(&self, line: &str) -> Run {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Run { status: output.status.code(), stdout, stderr }
    }

    /// Runs a command that must succeed, and returns its output and its profile.
    pub fn succeed(&self, line: &str) -> (String, serde_json::Value) {
        let run = self.run(&format!("{line} --profile profile.json"));
        assert_eq!(run.status, Some(0), "weir {line}: {}", run.stderr);
        (
            run.stdout,
            serde_json::from_reader(File::open(self.path("profile.json")).unwrap()).unwrap(),
        )
    }

    /// Runs a command that must fail with one line, and returns the line.
    pub fn fail(&self, line: &str) -> String {
        let run = self.run(line);
        assert_eq!(
            (run.status, &run.stdout[..], run.stderr.lines().count()),
            (Some(1), "", 1),
            "weir {line}: {run:?}"
        );
        assert!(
            run.stderr.starts_with("weir: ") && !run.stderr.contains("internal error"),
            "{run:?}"
        );
        run.stderr
    }

    pub fn write(&self, name: &str, batch: &RecordBatch) {
        let properties =
            WriterProperties::builder().set_max_row_group_row_count(Some(20_000)).build();
        let mut writer = ArrowWriter::try_new(
            File::create(self.path(name)).unwrap(),
            batch.schema(),
            Some(properties),
        )
        .unwrap();
        writer.write(batch).unwrap();
        writer.close().unwrap();
    }

    pub fn read(&self, name: &str) -> RecordBatch {
        let reader =
            ParquetRecordBatchReaderBuilder::try_new(File::open(self.path(name)).unwrap()).unwrap();
        let schema = Arc::clone(reader.schema());
        let batches: Vec<_> = reader.build().unwrap().map(Result::unwrap).collect();
        arrow::compute::concat_batches(&schema, &batches).unwrap()
    }

    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// `rows` distinct ids in a scattered order, each with 500 bytes of text.
pub fn wide_rows(rows: i64) -> RecordBatch {
    let ids = (0..rows).map(|row| row * 7919 % rows);
    let texts = StringArray::from_iter_values(ids.clone().map(|id| format!("{id:0500}")));
    RecordBatch::try_from_iter([
        ("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef),
        ("text", Arc::new(texts)),
    ])
    .unwrap()
}

/// The printed table, as one string of cells for each row, the header first.
pub fn cells(stdout: &str) -> Vec<String> {
    let rows = stdout.lines().filter(|line| line.starts_with("| "));
    rows.map(|line| line.trim_matches('|').split('|').map(str::trim).collect::<Vec<_>>().join(","))
        .collect()
}
