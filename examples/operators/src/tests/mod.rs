//! Whole plans, run under a budget and compared with naive oracles.
//!
//! A failing test prints its seed. Set `MEMWEIR_SEED` to run with the same data and settings again.

mod aggregate;
mod data;
mod disk;
mod harness;
mod join;
mod keys;
mod limits;
mod oracle;
mod order;
mod parquet_folders;
mod parquet_metadata;
mod parquet_pages;
mod parquet_read;
mod parquet_types;
mod parquet_write;
mod payload;
mod restored;
mod runtime_filter;
mod skew;
mod small_builds;
mod window;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
