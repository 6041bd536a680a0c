//! Each container against its twin in std, with every allocation failing in turn.
//!
//! A failing test prints its seed. Set `MEMWEIR_SEED` to run with it again.

mod arena;
mod arrays;
mod block_pool;
mod byte_tables;
mod hashing;
mod int_tables;
mod raw_tables;
mod size_arithmetic;
mod trial;

#[global_allocator]
static ALLOCATOR: memweir_alloc::TrackingAllocator = memweir_alloc::TrackingAllocator::new();
