//! What a long-running server does to a process limit. A test of resident memory has its own process.
//!
//! Without `--release` they take minutes.

mod bookkeeping;
mod overhead;
mod process;
mod service;
mod soak;
mod support;
mod threads;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
