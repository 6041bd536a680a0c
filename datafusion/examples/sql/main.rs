//! Runs one SQL query on a folder of Parquet tables, with DataFusion, inside a memory limit.

#[cfg(feature = "datafusion-55")]
extern crate datafusion_55 as datafusion;

mod job;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use datafusion::prelude::SessionContext;
use job::Job;
use memweir::{Bytes, Runtime, Size};
use memweir_datafusion::SessionMemory;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

// Parquet's zstd codec allocates through C's malloc.
memweir::hook_c_malloc!();

/// With this much, the 35 MiB that unloading code gains are not worth the 10 ms that it takes.
const AMPLE_BYTES: usize = 1 << 30;

/// Runs one SQL query on a folder of Parquet tables, with DataFusion, inside a memory limit.
#[derive(Parser)]
struct Args {
    /// The folder of tables: NAME.parquet, or a folder NAME of such files, for each
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The most resident memory that the process may take, such as 256MiB
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<Size>,
    /// Write the result to this Parquet file, and not its first rows to standard output
    #[arg(short, long, value_name = "OUT.parquet")]
    output: Option<PathBuf>,
    /// Where to spill
    #[arg(long, value_name = "DIR")]
    spill_dir: Vec<PathBuf>,
    /// Spill after every batch, however much memory is free
    #[arg(long)]
    force_spill: bool,
    /// Run the query in this many sessions at once, and give the first one's result
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    sessions: u16,
    /// The file that holds the query
    #[arg(value_name = "QUERY.sql")]
    query: PathBuf,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    tokio::select! {
        outcome = run(args) => outcome.map_or_else(|error| job::console::report(&error), |()| ExitCode::SUCCESS),
        _ = tokio::signal::ctrl_c() => ExitCode::from(130),
    }
}

async fn run(args: Args) -> Result<()> {
    job::os::survive_file_size_limit()?;
    let mut builder = Runtime::builder().force_spill(args.force_spill).spill_dirs(args.spill_dir);
    if let Some(limit) = args.memory_limit {
        builder = builder.memory_limit(limit);
    }
    let (runtime, mut job, start) =
        (builder.build()?, Job::open(&args.data, &args.query)?, Instant::now());
    job.runtime = Some(runtime.clone());
    job.unloads_code = args.sessions == 1 && runtime.capacity_bytes() < AMPLE_BYTES;

    let sessions = (0..args.sessions).map(|number| {
        let memory = SessionMemory::new(&runtime).label(args.query.to_string_lossy());
        let context = memory.install(SessionContext::new());
        let output = match (number, &args.output) {
            (0, Some(path)) => job::Output::File(path),
            (0, None) => job::Output::Print,
            _ => job::Output::Discard,
        };
        job.run(context, output)
    });
    let rows = futures::future::try_join_all(sessions).await?[0];

    let spilled = Bytes(runtime.snapshot().spill_written_bytes as usize);
    eprintln!("{}, spilled {spilled}", job::summary(rows, start)?);
    Ok(())
}
