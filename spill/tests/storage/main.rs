//! Spill storage through its public API, on real files, in every I/O mode.

mod block;
mod cache;
mod compression;
mod directories;
mod encryption;
mod faults;
mod memory;
mod process;
mod siblings;
mod streams;
mod support;

#[global_allocator]
static ALLOC: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
