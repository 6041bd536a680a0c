//! `weir`: queries on Parquet files that finish within a memory limit.

#![deny(unsafe_code)]

mod args;
mod columns;
mod execute;
mod failure;
mod heap_profile;
mod job;
mod os;
mod report;
mod sizing;
mod status;
mod tpch;

use std::process::ExitCode;

use anyhow::Result;
use args::{Args, Command};
use clap::Parser;
use job::Job;
use tokio::signal::unix::{SignalKind, signal};

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

// Parquet's zstd codec allocates through C's malloc.
memweir::hook_c_malloc!();

fn main() -> ExitCode {
    let args = Args::parse().checked();
    failure::record_panics();
    if let Command::Generate(request) = &args.command {
        return tpch::generate::serve(request);
    }
    let may_spill = !args.options.no_spill;
    run(args).unwrap_or_else(|error| failure::report(&error, may_spill))
}

fn run(args: Args) -> Result<ExitCode> {
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = control.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        // With a handler, a write past the limit on file size fails instead of killing the process.
        let _file_too_large = signal(os::FILE_TOO_LARGE)?;
        let mut stop = std::pin::pin!(async {
            tokio::select! {
                _ = interrupt.recv() => failure::Stopped::Interrupted,
                _ = terminate.recv() => failure::Stopped::Terminated,
            }
        });
        let Args { command, options } = args;
        // A bad limit or spill folder is reported before any data is generated.
        let runtime = options.runtime()?;
        if let Some(address) = options.status {
            status::serve(&runtime, address).await?;
        }
        let result = async {
            let heap_file = options
                .heap_profile
                .as_ref()
                .map(|path| heap_profile::start(&runtime, path))
                .transpose()?;
            let job = tokio::select! {
                job = tokio::task::spawn_blocking(move || Job::open(command)) => job??,
                stopped = &mut stop => return Err(stopped.into()),
            };
            let result = execute::run(&runtime, &job, &options, &mut stop).await;
            let written = heap_file.map_or(Ok(()), |file| heap_profile::write(&runtime, &file));
            result.and(written)
        }
        .await;
        let Err(error) = result else { return Ok(ExitCode::SUCCESS) };
        let code = failure::report(&error, !options.no_spill);
        if options.status.is_some() {
            status::show_failure(&runtime, &error, stop).await;
        }
        Ok(code)
    });
    // After a signal, the thread that opens the input may still be waiting for the generator.
    control.shutdown_background();
    result
}
