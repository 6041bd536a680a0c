//! The `memweir-executor` command.

use std::process::ExitCode;

use clap::Parser;
use memweir::error::Printable;
use memweir_ballista::command::Args;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();

// The zstd codec allocates through C's malloc.
memweir::hook_c_malloc!();

#[tokio::main]
async fn main() -> ExitCode {
    let Err(error) = Args::parse().run().await else { return ExitCode::SUCCESS };
    eprintln!("error: {}", Printable(&error.to_string()));
    ExitCode::FAILURE
}
