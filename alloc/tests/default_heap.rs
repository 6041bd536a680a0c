//! The suite, over the default heap, which is jemalloc unless that feature is off.

mod common;
mod suite;

use memweir_alloc::TrackingAllocator;

#[global_allocator]
static ALLOC: TrackingAllocator = TrackingAllocator::new();
