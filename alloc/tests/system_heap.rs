//! The suite, over the system allocator.

mod common;
mod suite;

use std::alloc::System;

use memweir_alloc::TrackingAllocator;

#[global_allocator]
static ALLOC: TrackingAllocator<System> = TrackingAllocator::with_heap(System);
