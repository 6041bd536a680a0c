//! The driver, partitions and sorted runs through their public API, under real budgets.

mod backlog;
mod collections;
mod driver;
mod freeing;
mod hangs;
mod partitions;
mod pressure;
mod probe;
mod records;
mod restoring;
mod scratch;
mod sorting;
mod support;

#[global_allocator]
static ALLOC: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
