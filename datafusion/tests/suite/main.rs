//! DataFusion with memweir, against stock DataFusion with no limit.

mod answers;
mod lifecycle;
mod partitions;
mod plans;
mod pool;
mod query_file;
mod query_folders;
mod results;
mod session;
mod spill_files;
mod support;
mod tables;
mod tpch;
mod tpch_queries;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
