//! Getting bytes, with every one charged to its owner.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! - [`TrackingAllocator`] is the global allocator. It only counts, and never refuses.
//! - [`Allocator`] is the fallible interface behind every container. It checks limits first.
//! - [`ChunkAllocator`] keeps free chunks per core for it.

// Tools and tables.
#[cfg(feature = "fault-injection")]
pub mod faults;
mod os;
mod owner_map;
mod page_map;
pub mod poison;
mod prefetch;
mod sync;
mod untouched;

// The layers, lowest first. Each imports only those before it.
mod heap;

mod chunk_cache;
#[cfg(feature = "jemalloc")]
mod size_class;
#[cfg(feature = "jemalloc")]
mod slab;

mod thread_cache;

mod allocator;
mod hook;
mod reclaim;

#[cfg(feature = "jemalloc")]
#[doc(hidden)]
pub mod c_malloc;

pub use allocator::{Allocation, Allocator};
pub use chunk_cache::{ChunkAllocator, ChunkStats};
#[cfg(feature = "jemalloc")]
pub use heap::Jemalloc;
#[cfg(feature = "mimalloc")]
pub use heap::Mimalloc;
pub use heap::{DefaultHeap, Heap};
pub use hook::TrackingAllocator;
pub use prefetch::prefetch;
pub use reclaim::heap_control;
