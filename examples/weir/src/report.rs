//! What is printed: the result on standard output, and the profile on standard error.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use comfy_table::{CellAlignment, Table, presets};
use memweir::error::Printable;
use memweir::spill::{IoMode, TaskProfile};
use memweir::{Bytes, Runtime};
use memweir_operators::Collected;
use memweir_operators::arrow::datatypes::SchemaRef;
use memweir_operators::arrow::util::display::{ArrayFormatter, FormatOptions};
use serde::Serialize;

use crate::os;
use crate::sizing::Sizing;

const LONGEST_CELL_CHARACTERS: usize = 120;

fn cell(text: &str) -> String {
    match text.char_indices().nth(LONGEST_CELL_CHARACTERS) {
        Some((end, _)) => format!("{}...", Printable(&text[..end])),
        None => Printable(text).to_string(),
    }
}

/// A closed pipe, as after `head`, is not an error.
fn print(text: std::fmt::Arguments<'_>) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot print the result: {error}"))
        }
        _ => Ok(()),
    }
}

fn rows_text(rows: u64) -> String {
    format!("{rows} {}", if rows == 1 { "row" } else { "rows" })
}

pub fn print_row_count(rows: u64) -> Result<()> {
    print(format_args!("{}", rows_text(rows)))
}

pub fn print_rows(schema: &SchemaRef, rows: &Collected) -> Result<()> {
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header(schema.fields().iter().map(|field| cell(field.name())));
    let options = FormatOptions::new().with_null("NULL");
    for batch in rows.batches() {
        let columns =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        for row in 0..batch.num_rows() {
            table.add_row(columns.iter().map(|column| cell(&column.value(row).to_string())));
        }
    }
    for (column, _) in table
        .column_iter_mut()
        .zip(schema.fields())
        .filter(|(_, field)| field.data_type().is_numeric())
    {
        column.set_cell_alignment(CellAlignment::Right);
    }
    let shown = if table.row_count() < rows.total_rows() {
        format!(", the first {} shown", table.row_count())
    } else {
        String::new()
    };
    print(format_args!("{table}\n{}{shown}", rows_text(rows.total_rows() as u64)))
}

#[derive(Debug, Serialize)]
pub struct Profile {
    /// Tracked bytes, over all copies.
    peak_bytes: usize,
    peak_resident_bytes: Option<usize>,
    limit_bytes: usize,
    /// What the limit left for tasks when the query was planned.
    capacity_bytes: usize,
    /// On disk, over all copies.
    spill_written_bytes: u64,
    spill_read_bytes: u64,
    /// The part of the bytes written that went to the page cache.
    spill_cached_bytes: u64,
    spill_files: u64,
    io_mode: Option<IoMode>,
    direct_io: bool,
    elapsed_time: f64,
    threads: usize,
    most_running_copies: usize,
    tasks: Vec<TaskProfile>,
}

impl Profile {
    pub fn new(
        runtime: &Runtime,
        elapsed: Duration,
        sizing: Sizing,
        most_running_copies: usize,
        tasks: Vec<TaskProfile>,
    ) -> Self {
        let store = runtime.spill_store();
        Self {
            peak_bytes: runtime.peak_bytes(),
            peak_resident_bytes: os::peak_resident_bytes(),
            limit_bytes: runtime.limit_bytes(),
            capacity_bytes: sizing.capacity_bytes,
            spill_written_bytes: tasks.iter().map(|task| task.spill_written_bytes).sum(),
            spill_read_bytes: tasks.iter().map(|task| task.spill_read_bytes).sum(),
            spill_cached_bytes: store.map_or(0, |store| store.cache_written_bytes()),
            spill_files: store.map_or(0, |store| store.created_files()),
            io_mode: store.map(|store| store.io_mode()),
            direct_io: store.is_some_and(|store| store.is_direct()),
            elapsed_time: elapsed.as_secs_f64(),
            threads: sizing.threads,
            most_running_copies,
            tasks,
        }
    }
}

pub fn print_profile(profile: &Profile) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header([
        "operator",
        "rows in",
        "rows out",
        "busy",
        "peak memory",
        "spilled",
        "revoked",
    ]);
    for operator in profile.tasks.iter().take(1).flat_map(|task| &task.operators) {
        let unless_zero = |count: u64, text: String| if count == 0 { "-".to_owned() } else { text };
        let written_bytes = operator.spill.written_bytes;
        table.add_row([
            cell(&operator.label),
            unless_zero(operator.input_rows, operator.input_rows.to_string()),
            unless_zero(operator.output_rows, operator.output_rows.to_string()),
            format!("{:.2} s", operator.busy_time.as_secs_f64()),
            Bytes(operator.peak_bytes).to_string(),
            unless_zero(written_bytes, Bytes(written_bytes as usize).to_string()),
            unless_zero(operator.revocations, format!("{}x", operator.revocations)),
        ]);
    }
    table
        .column_iter_mut()
        .skip(1)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));

    let mut lines = vec![String::new(), table.trim_fmt(), String::new()];
    // Only operators that spilled get a tree. The table covers the others.
    let operators = profile.tasks.iter().take(1).flat_map(|task| &task.operators);
    for operator in operators.filter(|operator| operator.spilled()) {
        lines.extend(operator.to_string().lines().map(|line| format!(" {line}")));
        lines.push(String::new());
    }
    lines.push(format!(" time    {:.2} s on {} thread(s)", profile.elapsed_time, profile.threads));
    if let Some(task) = profile.tasks.first().filter(|task| !task.paused_time.is_zero()) {
        lines.push(format!(" paused  {:.2} s waiting for memory", task.paused_time.as_secs_f64()));
    }
    if profile.tasks.len() > 1 {
        lines.push(format!(
            " copies  {} finished, {} at once; the table is the first one's",
            profile.tasks.len(),
            profile.most_running_copies
        ));
    }
    let resident = profile
        .peak_resident_bytes
        .map(|bytes| format!(", {} resident", Bytes(bytes)))
        .unwrap_or_default();
    lines.push(format!(
        " memory  peak {} tracked{resident}, limit {}",
        Bytes(profile.peak_bytes),
        Bytes(profile.limit_bytes)
    ));
    lines.push(
        match (
            Bytes(profile.spill_written_bytes as usize),
            Bytes(profile.spill_read_bytes as usize),
        ) {
            (Bytes(0), _) => " spill   nothing".to_owned(),
            (written, read) => format!(" spill   {written} written, {read} read"),
        },
    );
    lines.extend(profile.io_mode.map(|mode| {
        let queued = format!("{mode}, {}", if profile.direct_io { "direct" } else { "buffered" });
        let cached = Bytes(profile.spill_cached_bytes as usize);
        match profile.spill_written_bytes.saturating_sub(profile.spill_cached_bytes) as usize {
            _ if cached.0 == 0 => format!(" I/O     {queued}"),
            0 => " I/O     page cache".to_owned(),
            rest => format!(" I/O     page cache for {cached}; {queued} for {}", Bytes(rest)),
        }
    }));
    // The result is out already, so a closed standard error does not fail the run.
    let _ = writeln!(io::stderr(), "{}", lines.join("\n"));
}

/// Where `--profile` goes.
pub struct ProfileFile(PathBuf);

impl ProfileFile {
    /// Checks before the query that `path` can be written, without changing it.
    pub fn prepare(path: &Path) -> Result<Self> {
        let (file, existed) = (Self(path.to_owned()), path.symlink_metadata().is_ok());
        OpenOptions::new()
            .append(true)
            .create(true)
            .open(path)
            .map_err(|error| file.failed(error))?;
        if !existed {
            fs::remove_file(path).map_err(|error| file.failed(error))?;
        }
        Ok(file)
    }

    pub fn write(&self, profile: &Profile) -> Result<()> {
        self.write_bytes((serde_json::to_string_pretty(profile)? + "\n").as_bytes())
    }

    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        fs::write(&self.0, bytes).map_err(|error| self.failed(error))
    }

    fn failed(&self, error: io::Error) -> anyhow::Error {
        anyhow!("cannot write {}: {error}", self.0.display())
    }
}
