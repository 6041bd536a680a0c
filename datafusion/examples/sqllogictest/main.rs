//! Runs DataFusion's sqllogictest files with and without memweir, and compares what they give.
//!
//! `scripts/sqllogictest.sh` fetches the files and runs this in their crate's folder. The results that
//! the files expect are not used: the reference is this version of DataFusion, run beside memweir.

#[cfg(feature = "datafusion-55")]
extern crate datafusion_55 as datafusion;

mod outcome;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use datafusion::prelude::{SessionConfig, SessionContext};
use memweir::Runtime;
use memweir::error::Printable;
use memweir_datafusion::SessionMemory;
use outcome::Outcome;
use sqllogictest::{Condition, DefaultColumnType, Record};

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

/// Makes tables in the place of the most used ones that the crate does not ship.
const STAND_INS: &str = include_str!("stand_ins.sql");

/// Statements whose rows or error text are not fixed, one `FILE:LINE` and a reason to a line.
const OPEN_RESULTS: &str = include_str!("open_results.txt");

/// Where the files write.
const SCRATCH: &str = "test_files/scratch";

struct Statement {
    /// `FILE:LINE`.
    place: String,
    sql: String,
}

#[derive(Debug, Default)]
struct Tally {
    statements: usize,
    failing: usize,
    replaced: usize,
    open: usize,
    differences: usize,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let files: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    ensure!(!files.is_empty(), "name some .slt files");
    for sql in STAND_INS.split_inclusive(";\n") {
        SessionContext::new().sql(sql).await?.collect().await?;
    }
    let runtime = |forced| Runtime::builder().budget(4usize << 30).force_spill(forced).build();
    let runtimes = [("by default", runtime(false)?), ("with force-spill", runtime(true)?)];

    let mut tally = Tally::default();
    for file in &files {
        eprintln!("{}", file.display());
        compare(file, &runtimes, &mut tally).await.with_context(|| file.display().to_string())?;
    }
    let Tally { statements, failing, replaced, open, differences } = tally;
    println!(
        "{statements} statements in {} files: {replaced} ran on memweir's operators, {failing} fail in \
         DataFusion too, {open} gave other rows where SQL leaves them open, and {differences} differ",
        files.len()
    );
    ensure!(failing < statements, "no statement gave a result to compare");
    Ok(ExitCode::from(u8::from(differences > 0)))
}

async fn compare(file: &Path, runtimes: &[(&str, Runtime)], tally: &mut Tally) -> Result<()> {
    let statements = statements_of(file)?;
    let expected = run(&statements, None).await?;
    if let Some(at) = expected.iter().position(Outcome::is_timeout) {
        bail!("{} did not end without memweir, so it was not compared", statements[at].place);
    }
    let (mut replaced, mut open, mut different) =
        (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (how, runtime) in runtimes {
        let found = run(&statements, Some(runtime)).await?;
        for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let Statement { place, sql } = &statements[at];
            replaced.extend(found.has_memweir_operators().then_some(at));
            let Some(difference) = found.difference_from(expected) else { continue };
            let is_listed = OPEN_RESULTS.lines().any(|line| line.split(' ').next() == Some(place));
            if found.has_dimensions_of(expected) && (is_listed || expected.is_nondeterministic()) {
                open.insert(at);
            } else if different.insert(at) {
                let report = format!("{place}, {how}:\n{sql}\n{difference}\n");
                report.split('\n').for_each(|line| println!("{}", Printable(line)));
            }
        }
    }
    tally.statements += statements.len();
    tally.failing += expected.iter().filter(|outcome| matches!(outcome, Outcome::Error(_))).count();
    tally.replaced += replaced.len();
    tally.open += open.len();
    tally.differences += different.len();
    Ok(())
}

fn statements_of(file: &Path) -> Result<Vec<Statement>> {
    let records = sqllogictest::parse_file::<DefaultColumnType>(file)?;
    let statements = records.into_iter().filter_map(|record| match record {
        Record::Statement { loc, conditions, sql, .. }
        | Record::Query { loc, conditions, sql, .. } => {
            let is_for_others =
                conditions.iter().any(|only| matches!(only, Condition::OnlyIf { .. }));
            let file = loc.file().trim_start_matches("test_files/").replace("./", "");
            (!is_for_others).then(|| Statement { place: format!("{file}:{}", loc.line()), sql })
        }
        _ => None,
    });
    Ok(statements.collect())
}

/// Runs them in a new session, as DataFusion's own runner sets one up.
async fn run(statements: &[Statement], runtime: Option<&Runtime>) -> Result<Vec<Outcome>> {
    fs::create_dir_all(SCRATCH)?;
    let config = SessionConfig::new().with_target_partitions(4);
    let mut context = SessionContext::new_with_config(config).enable_url_table();
    if let Some(runtime) = runtime {
        context = SessionMemory::new(runtime).install(context);
    }
    let mut outcomes = Vec::new();
    for Statement { sql, .. } in statements {
        outcomes.push(Outcome::of(&context, sql).await);
    }
    fs::remove_dir_all(SCRATCH)?;
    Ok(outcomes)
}
