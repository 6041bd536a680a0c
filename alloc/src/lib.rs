//! Getting bytes, with every one charged to its owner.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! - [`TrackingAllocator`] is the global allocator. It only counts, and never refuses.
//! - [`Allocator`] is the fallible interface behind every container. It checks limits first.
//! - [`ChunkAllocator`] keeps free chunks per core for it.

mod address_map;
mod allocator;
#[cfg(feature = "jemalloc")]
#[doc(hidden)]
pub mod c_malloc;
mod cores;
#[cfg(feature = "fault-injection")]
pub mod faults;
mod heap;
mod hook;
mod mapping;
mod owner_map;
pub mod poison;
mod prefetch;

pub use allocator::{Allocation, Allocator, ChunkAllocator, ChunkStats};
#[cfg(feature = "jemalloc")]
pub use heap::Jemalloc;
pub use heap::{DefaultHeap, Heap, heap_control};
pub use hook::TrackingAllocator;
pub use prefetch::prefetch;
