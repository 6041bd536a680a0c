//! The 22 TPC-H queries on the `sql` example and on stock DataFusion, each in a fresh process.
//!
//! With `--operators`, it runs one short query for each operator instead.
//!
//! This program is also the stock engine, which is why it runs on plain jemalloc.

#[cfg(feature = "datafusion-55")]
extern crate datafusion_55 as datafusion;

#[path = "../../examples/sql/job/mod.rs"]
#[allow(dead_code, reason = "the stock engine always writes a file")]
mod job;
mod operators;
#[path = "../../tests/suite/tpch_queries.rs"]
mod tpch_queries;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use memweir::Size;
use tempfile::TempDir;

#[global_allocator]
static ALLOC: memweir::heap::Jemalloc = memweir::heap::Jemalloc;

const SUPPLIERS_PER_SCALE: f64 = 10_000.0;

#[derive(Parser)]
struct Args {
    /// A folder of Parquet tables from `tpchgen-cli`. At scale 1, the official answers are checked
    #[arg(long, required_unless_present = "operators")]
    data: Option<PathBuf>,
    /// Time each operator on generated tables
    #[arg(long, conflicts_with_all = ["data", "queries"])]
    operators: bool,
    #[arg(long)]
    memory_limit: Option<Size>,
    /// For the example
    #[arg(long)]
    force_spill: bool,
    /// The median of this many runs counts
    #[arg(long, default_value_t = 3)]
    runs: usize,
    /// The queries to run, if not all
    #[arg(long, value_delimiter = ',')]
    queries: Vec<i32>,
    #[arg(long, hide = true)]
    bench: bool,
    /// Be the stock engine, and run this file
    #[arg(hide = true, requires = "output")]
    query: Option<PathBuf>,
    #[arg(short, hide = true)]
    output: Option<PathBuf>,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match (&args.data, &args.query, &args.output) {
        (Some(data), Some(query), Some(output)) => run_stock(&args, data, query, output),
        (Some(data), ..) => Engines::build().and_then(|engines| compare(&args, data, &engines)),
        (None, ..) => Engines::build().and_then(|engines| operators::compare(&args, &engines)),
    };
    outcome.map_or_else(|error| job::console::report(&error), |()| ExitCode::SUCCESS)
}

#[tokio::main]
async fn run_stock(args: &Args, data: &Path, query: &Path, output: &Path) -> Result<()> {
    let mut environment = RuntimeEnvBuilder::new();
    if let Some(limit) = args.memory_limit {
        environment = environment.with_memory_pool(Arc::new(FairSpillPool::new(limit.of(0))));
    }
    let (job, start) = (job::Job::open(data, query)?, Instant::now());
    let context =
        SessionContext::new_with_config_rt(SessionConfig::new(), environment.build_arc()?);
    let rows = job.run(context, job::Output::File(output)).await?;
    eprintln!("{}", job::summary(rows, start)?);
    Ok(())
}

struct Finished {
    seconds: f64,
    peak_mib: f64,
    rows: Vec<Vec<String>>,
}

/// `None` if the engine ran out of memory.
fn measure(engine: &mut Command, output: &Path) -> Result<Option<Finished>> {
    let report = String::from_utf8(engine.output()?.stderr)?;
    if report.contains("Resources exhausted") {
        return Ok(None);
    }
    let word_after =
        |word| report.split([' ', ',', '\n']).skip_while(move |other| *other != word).skip(1);
    let figure = |word| word_after(word).next().and_then(|figure| figure.parse::<f64>().ok());
    let (seconds, peak) = figure("in").zip(figure("resident")).with_context(|| report.clone())?;
    let peak_mib = if word_after("resident").nth(1) == Some("GiB") { peak * 1024.0 } else { peak };

    let mut rows = Vec::new();
    for batch in ParquetRecordBatchReaderBuilder::try_new(File::open(output)?)?.build()? {
        let batch = batch?;
        for row in 0..batch.num_rows() {
            let values = batch.columns().iter().map(|column| array_value_to_string(column, row));
            rows.push(values.collect::<Result<_, _>>()?);
        }
    }
    Ok(Some(Finished { seconds, peak_mib, rows }))
}

/// The official answers are rounded to two places, and trimmed.
fn agree(ours: &[Vec<String>], theirs: &[Vec<String>]) -> bool {
    let same = |(ours, theirs): (&String, &String)| match (
        ours.parse::<f64>(),
        theirs.trim().parse::<f64>(),
    ) {
        (Ok(ours), Ok(theirs)) => (ours - theirs).abs() <= 0.0051,
        _ => ours.trim() == theirs.trim(),
    };
    let same_row = |(ours, theirs): (&Vec<_>, &Vec<_>)| {
        ours.len() == theirs.len() && ours.iter().zip(theirs).all(same)
    };
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(same_row)
}

fn official_answer(number: i32) -> Vec<Vec<String>> {
    let answer = tpchgen::q_and_a::answers_sf1::answer(number).unwrap_or_default();
    // Query 17's is 2,438,842.38 / 7, which the official file gives three cents too low.
    let answer = answer.replace("348406.02", "348406.05");
    answer.trim().lines().skip(1).map(|row| row.split('|').map(str::to_owned).collect()).collect()
}

/// The example and this program, and the file of the query that they run.
struct Engines {
    programs: [PathBuf; 2],
    query: PathBuf,
    folder: TempDir,
}

impl Engines {
    fn build() -> Result<Self> {
        let build = ["build", "--release", "-p", env!("CARGO_PKG_NAME"), "--example", "sql"];
        let mut cargo = Command::new(env!("CARGO"));
        // Build scripts watch these, which Cargo has set for this package, and would all run again.
        let inherited = std::env::vars_os().map(|(name, _)| name).filter(|name| {
            let name = name.to_string_lossy();
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        });
        inherited.for_each(|name| _ = cargo.env_remove(name));
        ensure!(cargo.args(build).status()?.success(), "the example does not build");
        let stock = std::env::current_exe()?;
        let example = stock.ancestors().nth(2).context("no target folder")?.join("examples/sql");
        let folder = tempfile::tempdir()?;
        Ok(Self { programs: [example, stock], query: folder.path().join("query.sql"), folder })
    }

    /// The median run of each, in turn.
    fn run(&self, args: &Args, data: &Path) -> Result<[Option<Finished>; 2]> {
        let (mut runs, output) =
            ([Vec::new(), Vec::new()], self.folder.path().join("result.parquet"));
        for _ in 0..args.runs {
            for (program, runs) in self.programs.iter().zip(&mut runs) {
                let mut engine = Command::new(program);
                engine.arg("--data").arg(data).arg("-o").args([&output, &self.query]);
                engine.args(args.memory_limit.map(|limit| format!("--memory-limit={limit}")));
                engine.args(args.force_spill.then_some("--force-spill"));
                runs.push(measure(&mut engine, &output)?);
            }
        }
        Ok(runs.map(median))
    }
}

fn compare(args: &Args, data: &Path, engines: &Engines) -> Result<()> {
    let suppliers =
        ParquetRecordBatchReaderBuilder::try_new(File::open(data.join("supplier.parquet"))?)?;
    let scale = suppliers.metadata().file_metadata().num_rows() as f64 / SUPPLIERS_PER_SCALE;

    println!("| Query | With memweir: s | MiB | Stock: s | MiB |\n|---|---|---|---|---|");
    let mut results = Vec::new();
    for number in tpch_queries::NUMBERS
        .filter(|number| args.queries.is_empty() || args.queries.contains(number))
    {
        fs::write(&engines.query, tpch_queries::sql(number, scale))?;
        let [mut ours, stock] = engines.run(args, data)?;
        let expected = if scale == 1.0 {
            Some(official_answer(number))
        } else {
            stock.as_ref().map(|run| run.rows.clone())
        };
        if let Some((ours, mut expected)) = ours.as_mut().zip(expected) {
            if number == 11 {
                // `tpchgen` ships this answer without the last two digits of each key.
                let lost_digits = if scale == 1.0 { 2 } else { 0 };
                for key in ours.rows.iter_mut().map(|row| &mut row[0]) {
                    key.truncate(key.len().saturating_sub(lost_digits));
                }
                // Its order leaves ties open.
                for rows in [&mut ours.rows, &mut expected] {
                    rows.sort_by_key(|row| [0, 1].map(|at| row[at].trim().to_owned()));
                }
            }
            ensure!(
                agree(&ours.rows, &expected),
                "query {number} gave a wrong answer: {:.300}",
                format!("{:?}", ours.rows)
            );
        }
        let figures = [ours, stock].map(|run| run.map(|run| (run.seconds, run.peak_mib)));
        let [ours, stock] = figures.map(|run| {
            run.map_or("failed | ".into(), |(seconds, peak)| format!("{seconds:.2} | {peak:.0}"))
        });
        println!("| {number} | {ours} | {stock} |");
        results.push(figures);
    }
    print_totals(&results);
    Ok(())
}

/// The run with the median time, with the highest peak of all. One failure fails it.
fn median(runs: Vec<Option<Finished>>) -> Option<Finished> {
    let mut runs: Vec<_> = runs.into_iter().collect::<Option<_>>()?;
    let peak_mib = runs.iter().map(|run| run.peak_mib).fold(0.0, f64::max);
    runs.sort_by(|one, other| one.seconds.total_cmp(&other.seconds));
    let middle = runs.len() / 2;
    runs.into_iter().nth(middle).map(|run| Finished { peak_mib, ..run })
}

fn print_totals(results: &[[Option<(f64, f64)>; 2]]) {
    for (engine, name) in ["with memweir", "stock"].into_iter().enumerate() {
        let finished = || results.iter().filter_map(|result| result[engine]);
        let (seconds, peak) = (
            finished().map(|run| run.0).sum::<f64>(),
            finished().map(|run| run.1).fold(0.0, f64::max),
        );
        println!(
            "{name}: {} of {} finished, in {seconds:.1} s and at most {peak:.0} MiB",
            finished().count(),
            results.len()
        );
    }
    let both = || results.iter().filter_map(|&[ours, stock]| Some((ours?.0, stock?.0)));
    let total = both().map(|pair| pair.0).sum::<f64>() / both().map(|pair| pair.1).sum::<f64>();
    let mean = (both().map(|(ours, stock)| (ours / stock).ln()).sum::<f64>()
        / both().count() as f64)
        .exp();
    println!(
        "where both finished: {total:.2}x stock's time in total, {mean:.2}x as a geometric mean"
    );
}
