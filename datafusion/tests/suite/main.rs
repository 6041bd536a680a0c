//! DataFusion with memweir, against stock DataFusion with no limit.

#[cfg(feature = "datafusion-55")]
extern crate datafusion_55 as datafusion;

mod aggregates;
mod answers;
mod batches;
mod bounds;
mod cursors;
mod encodings;
mod joins;
mod lifecycle;
mod partitions;
mod plans;
mod pool;
mod query_file;
mod query_folders;
mod random_plans;
mod results;
mod rewrite;
mod scans;
mod session;
mod sorts;
mod spill_files;
mod support;
mod tables;
mod tpch;
mod tpch_queries;
mod windows;
mod writes;

#[global_allocator]
static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
