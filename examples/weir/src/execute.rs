//! Runs a job's copies on a pool of threads, and delivers the first one's result.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use memweir::spill::TaskProfile;
use memweir::{Bytes, Runtime};
use memweir_operators::arrow::datatypes::SchemaRef;
use memweir_operators::{Collected, ParquetOutput, Plan, Resources};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::args::Options;
use crate::failure::Stopped;
use crate::job::Job;
use crate::report::{self, Profile, ProfileFile};
use crate::sizing::{self, Sizing};

enum Destination {
    File(ParquetOutput),
    Screen(SchemaRef, Collected),
}

fn plan(
    job: &Job,
    resources: Resources,
    output: Option<&Path>,
    shown_rows: usize,
) -> Result<(Plan, Destination)> {
    let plan = Plan::new(resources);
    let flow = (job.compose)(&plan)?;
    let destination = match output {
        Some(path) => Destination::File(flow.write_parquet(path)?),
        None => Destination::Screen(flow.schema().clone(), flow.collect(shown_rows)),
    };
    Ok((plan, destination))
}

pub async fn run(
    runtime: &Runtime,
    job: &Job,
    options: &Options,
    stop: impl Future<Output = Stopped>,
) -> Result<()> {
    let output = options.output.as_deref();
    let profile_file = options.profile.as_deref().map(ProfileFile::prepare).transpose()?;
    let threads = options.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
    let sizing = sizing::choose(runtime, threads, job.copies, |resources| {
        Ok(plan(job, resources, output, 0)?.0.minimum_bytes())
    })?;
    // The code that started the program and planned the query is not needed again.
    runtime.unload_code();
    let executor = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(sizing.threads)
        .thread_name("weir")
        .build()?;

    let copies = Copies {
        runtime,
        job,
        options,
        sizing,
        executor: executor.handle(),
        turns: Semaphore::new(sizing.running_copies),
        running: AtomicUsize::new(0),
        most_running: AtomicUsize::new(0),
    };
    let start = Instant::now();
    let progress = ProgressBar::new_spinner();
    // Whichever way this ends, the unfinished copies are dropped, and their drivers with them.
    let outcome = tokio::select! {
        results = futures::future::try_join_all((0..job.copies).map(|copy| copies.run_one(copy))) => results,
        stopped = stop => Err(stopped.into()),
        never = show_progress(&progress, runtime) => match never {},
    };
    progress.finish_and_clear();
    let most_running = copies.most_running.into_inner();
    executor.shutdown_background();

    let (destinations, tasks): (Vec<_>, Vec<_>) = outcome?.into_iter().unzip();
    let elapsed = start.elapsed();
    match destinations.into_iter().next() {
        Some(Destination::File(file)) => report::print_row_count(file.commit()?)?,
        Some(Destination::Screen(schema, rows)) => report::print_rows(&schema, &rows)?,
        None => {}
    }
    let profile = Profile::new(runtime, elapsed, sizing, most_running, tasks);
    report::print_profile(&profile);
    profile_file.map_or(Ok(()), |file| file.write(&profile))
}

struct Copies<'a> {
    runtime: &'a Runtime,
    job: &'a Job,
    options: &'a Options,
    sizing: Sizing,
    executor: &'a tokio::runtime::Handle,
    turns: Semaphore,
    running: AtomicUsize,
    most_running: AtomicUsize,
}

impl Copies<'_> {
    async fn run_one(&self, copy: usize) -> Result<(Destination, TaskProfile)> {
        let Self { runtime, job, options, sizing, .. } = *self;
        let label = if job.copies == 1 {
            job.label.clone()
        } else {
            format!("{} #{}", job.label, copy + 1)
        };
        let _turn = self.turns.acquire().await?;
        let query = runtime
            .query(label)
            .minimum(sizing.minimum_bytes)
            .spill(!options.no_spill)
            .start_async()
            .await?;
        self.most_running.fetch_max(self.running.fetch_add(1, Relaxed) + 1, Relaxed);

        let (output, shown_rows) =
            if copy == 0 { (options.output.as_deref(), job.shown_rows) } else { (None, 0) };
        let (plan, destination) = plan(job, sizing.resources, output, shown_rows)?;
        let mut drivers = JoinSet::new();
        for driver in plan.into_drivers(&query) {
            drivers.spawn_on(driver, self.executor);
        }
        while let Some(result) = drivers.join_next().await {
            result??;
        }
        self.running.fetch_sub(1, Relaxed);
        Ok((destination, query.profile()))
    }
}

/// Draws only on a terminal.
async fn show_progress(progress: &ProgressBar, runtime: &Runtime) -> std::convert::Infallible {
    let mut ticks = tokio::time::interval(Duration::from_millis(200));
    loop {
        ticks.tick().await;
        let on_disk = Bytes(runtime.spill_store().map_or(0, |store| store.used_bytes() as usize));
        let seconds = progress.elapsed().as_secs_f64();
        progress.set_message(format!(
            "{seconds:.1} s, {} in memory, {on_disk} on disk",
            Bytes(runtime.used_bytes())
        ));
        progress.tick();
    }
}
