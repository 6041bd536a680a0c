//! Generates TPC-H tables into the user's cache folder, once.
//!
//! The generator holds 300 MiB of text, so it runs as a process of its own, outside the limit.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use arrow::array::RecordBatchReader;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tpchgen::generators::{CustomerGenerator, LineItemGenerator, OrderGenerator};
use tpchgen_arrow::{CustomerArrow, LineItemArrow, OrderArrow};

use super::Table;

const ROW_GROUP_ROWS: usize = 1 << 17;
const SUCCESS: &str = "done";

/// The arguments of the child process.
#[derive(Debug, clap::Args)]
pub struct Request {
    scale: f64,
    folder: PathBuf,
    #[arg(value_enum)]
    tables: Vec<Table>,
}

/// The folder that holds `tables` at `scale`, after generating those that it lacks.
pub fn ensure(scale: f64, tables: &[Table]) -> Result<PathBuf> {
    let cache = dirs::cache_dir()
        .context("there is no cache folder to generate the data in; set HOME, or use --data")?;
    let folder = cache.join("memweir").join(format!("tpch-scale-{scale}"));
    if tables.iter().all(|table| folder.join(table.name()).exists()) {
        return Ok(folder);
    }
    eprintln!("generating TPC-H at scale {scale}, once, in {}", folder.display());
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("generate")
        .arg(scale.to_string())
        .arg(&folder)
        .args(tables.iter().map(|table| table.name()));
    // The child is never waited for, since the kernel would then report its peak memory as this
    // process's.
    #[allow(clippy::zombie_processes)]
    let mut generator = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let answer = generator.stdout.take().map(io::read_to_string).transpose()?.unwrap_or_default();
    match answer.trim() {
        SUCCESS => Ok(folder),
        "" => {
            bail!("the process that generates TPC-H was stopped; it needs about 500 MiB of memory")
        }
        problem => bail!("cannot generate TPC-H in {}: {problem}", folder.display()),
    }
}

/// The main function of the child process. It prints `SUCCESS` or an error.
pub fn serve(request: &Request) -> ExitCode {
    // Standard input closes when the parent exits.
    std::thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    let result = generate(request);
    println!("{}", result.as_ref().map_or_else(ToString::to_string, |()| SUCCESS.to_owned()));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn generate(Request { scale, folder, tables }: &Request) -> Result<()> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.join(".lock"))?;
    lock.lock()?;
    let parts = std::thread::available_parallelism()?.get().min(scale.ceil() as usize * 4) as i32;
    // A table gets its name only when it is whole, so an interrupted run leaves none half made.
    let partial = folder.join(".partial");
    for &table in tables.iter().filter(|table| !folder.join(table.name()).exists()) {
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        std::thread::scope(|scope| {
            let partial = &partial;
            let writers: Vec<_> = (1..=parts)
                .map(|part| scope.spawn(move || write_part(table, *scale, part, parts, partial)))
                .collect();
            writers.into_iter().try_for_each(|writer| {
                writer.join().map_err(|_| anyhow!("the generator failed"))?
            })
        })?;
        fs::rename(&partial, folder.join(table.name()))?;
    }
    Ok(())
}

fn write_part(table: Table, scale: f64, part: i32, parts: i32, folder: &Path) -> Result<()> {
    let batches: Box<dyn RecordBatchReader> = match table {
        Table::Lineitem => Box::new(LineItemArrow::new(LineItemGenerator::new(scale, part, parts))),
        Table::Orders => Box::new(OrderArrow::new(OrderGenerator::new(scale, part, parts))),
        Table::Customer => Box::new(CustomerArrow::new(CustomerGenerator::new(scale, part, parts))),
    };
    let file = File::create(folder.join(format!("{}.{part}.parquet", table.name())))?;
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS));
    let mut writer = ArrowWriter::try_new(file, batches.schema(), Some(properties.build()))?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    Ok(writer.into_inner()?.sync_all()?)
}
