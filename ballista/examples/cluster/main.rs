//! Starts a Ballista cluster on loopback, runs one SQL query on it, and checks each executor's memory.

mod console;
mod processes;
mod script;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use ballista_core::config::BallistaConfig;
use clap::Parser;
use datafusion::common::TableReference;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;
use memweir::{Bytes, Size};
use memweir_operators::parquet::ParquetWriter;
use processes::Process;
use script::{Script, gives_result};
use tokio::signal::unix::{SignalKind, signal};

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

// The zstd codec allocates through C's malloc.
memweir::hook_c_malloc!();

/// This program is also the scheduler and each executor, where this variable says so.
const ROLE: &str = "MEMWEIR_CLUSTER_ROLE";

const ROW_GROUP_BYTES: usize = 16 << 20;

/// Starts a Ballista cluster on loopback, runs one SQL query on it, and checks each executor's memory.
#[derive(Parser)]
struct Args {
    /// The folder of tables: NAME.parquet, or a folder NAME of such files, for each
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// How many executors to start
    #[arg(long, value_name = "N", default_value = "2")]
    executors: NonZeroUsize,
    /// The most resident memory that each executor may take, such as 256MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory_limit: usize,
    /// How many partitions each executor runs at once
    #[arg(long, value_name = "N", default_value = "2")]
    vcores: NonZeroUsize,
    /// Write the result to this Parquet file, and not its first rows to standard output
    #[arg(short, long, value_name = "OUT.parquet")]
    output: Option<PathBuf>,
    /// Run this `ballista-executor` instead, with a pool of 70% of the limit
    #[arg(long, value_name = "PROGRAM")]
    stock: Option<PathBuf>,
    /// Start no cluster, and run stock DataFusion in this process, with no limit
    #[arg(long, conflicts_with = "stock")]
    local: bool,
    /// The file that holds the query
    #[arg(value_name = "QUERY.sql")]
    query: PathBuf,
}

fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    match text.parse() {
        Ok(Size::Bytes(bytes)) => Ok(bytes),
        _ => Err("write a size like 256MiB or 2GB"),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match env::var(ROLE) {
        Ok(role) => play(&role).await,
        Err(_) => tokio::select! {
            biased;
            Ok(()) = tokio::signal::ctrl_c() => return ExitCode::from(130),
            Some(()) = async { signal(SignalKind::terminate()).ok()?.recv().await } => {
                return ExitCode::from(143);
            }
            outcome = run(Args::parse()) => outcome,
        },
    };
    outcome.map_or_else(|error| console::report(&error), |()| ExitCode::SUCCESS)
}

/// `role` is a scheduler's port, or else an executor.
async fn play(role: &str) -> Result<()> {
    // Standard input closes when the parent ends, even if that is killed.
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1)
    });
    match role.parse() {
        Ok(port) => processes::run_scheduler(port).await,
        Err(_) => Ok(memweir_ballista::command::Args::parse().run().await?),
    }
}

fn in_role(role: impl ToString) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(ROLE, role.to_string());
    Ok(command)
}

async fn run(args: Args) -> Result<()> {
    let script = Script::open(&args.data, &args.query)?;
    if args.local {
        let config = SessionConfig::new().with_option_extension(BallistaConfig::default());
        let context = SessionContext::new_with_config(config);
        return run_script(&script, &context, args.output.as_deref()).await;
    }
    let (folder, port) = (tempfile::tempdir()?, processes::free_port()?);
    let log = folder.path().join("scheduler.log");
    let mut cluster =
        vec![Process::start(&mut in_role(port)?, log, || processes::is_listening(port))?];
    for number in 1..=args.executors.get() {
        let (mut command, memory) = match &args.stock {
            Some(stock) => {
                (Command::new(stock), format!("--memory-pool-size={}", args.memory_limit / 10 * 7))
            }
            None => (in_role("executor")?, format!("--memory-limit={}", args.memory_limit)),
        };
        command.arg(memory).arg(format!("--vcores={}", args.vcores));
        cluster.push(Process::executor(
            &mut command,
            port,
            folder.path(),
            &format!("executor-{number}"),
        )?);
    }

    let context = processes::connect(port, args.executors.get() * args.vcores.get()).await?;
    let outcome = tokio::select! {
        outcome = run_script(&script, &context, args.output.as_deref()) => outcome,
        death = first_death(&mut cluster) => return Err(death),
    };
    let mut highest_bytes = 0;
    for (number, executor) in cluster.iter().enumerate().skip(1) {
        let peak_bytes = executor.peak_resident_bytes()?;
        eprintln!("executor {number}: peak resident {}", Bytes(peak_bytes));
        highest_bytes = highest_bytes.max(peak_bytes);
    }
    outcome?;
    let limit = Bytes(args.memory_limit);
    ensure!(highest_bytes <= args.memory_limit, "an executor passed its limit of {limit}");
    Ok(())
}

/// The scheduler would notice only after minutes.
async fn first_death(cluster: &mut [Process]) -> anyhow::Error {
    loop {
        match cluster.iter_mut().try_for_each(Process::check) {
            Ok(()) => tokio::time::sleep(Duration::from_millis(100)).await,
            Err(death) => return death,
        }
    }
}

async fn run_script(
    script: &Script,
    context: &SessionContext,
    output: Option<&Path>,
) -> Result<()> {
    let (start, mut rows) = (Instant::now(), 0);
    for statement in &script.statements {
        let plan =
            script.plan(context, statement, |name, path| register(context, name, path)).await?;
        let batches = context.execute_logical_plan(plan).await?.execute_stream().await?;
        match (gives_result(statement), output) {
            (true, Some(path)) => rows = write(batches, path).await?,
            (true, None) => rows = console::print(batches).await?,
            (false, _) => batches.try_for_each(async |_| Ok(())).await?,
        }
    }
    eprintln!("{rows} rows in {:.3} s", start.elapsed().as_secs_f64());
    Ok(())
}

async fn register(context: &SessionContext, name: TableReference, path: PathBuf) -> Result<()> {
    // As a URL, the path cannot be taken for a pattern.
    let url = match path.is_dir() {
        true => url::Url::from_directory_path(&path),
        false => url::Url::from_file_path(&path),
    };
    let url = url.ok().with_context(|| format!("{} is no absolute path", path.display()))?;
    let table = context.register_parquet(name, url, Default::default()).await;
    table.with_context(|| format!("cannot read {}", path.display()))
}

/// The file appears whole or not at all.
async fn write(mut batches: SendableRecordBatchStream, path: &Path) -> Result<usize> {
    let mut writer = ParquetWriter::create(path, &batches.schema(), ROW_GROUP_BYTES)?;
    while let Some(batch) = batches.try_next().await? {
        writer.write(&batch)?;
    }
    Ok(writer.commit()? as usize)
}
