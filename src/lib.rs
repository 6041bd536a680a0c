//! memweir knows which query owns every byte, holds the process under a memory limit, and lets
//! operators finish on disk.
//!
//! # 1. Install the allocator, and build a runtime
//!
//! [`TrackingAllocator`] counts every block and never refuses one. A [`Runtime`] holds the limit, which
//! is 90% of the container's memory unless the [`Settings`] give another.
//!
//! # 2. Start a task for each query
//!
//! A [`Task`] is a scope, and so is each [`MemTracker`] that marks a hot spot in it. What a thread
//! allocates in a scope is charged to it, and credited to it wherever it is freed.
//!
//! [`task.run(future).await`](MemTracker::run) runs a future in a scope, and drops it with a [`MemoryError`]
//! if the task passes its limit, times out or is cancelled. [`checked`](MemTracker::checked) lets a reader,
//! a writer or an iterator stop its consumer in the same way. Threads take a scope with [`carry_scope`].
//! The `tower` feature gives each HTTP request a task, and `tokio` and `rayon` follow the work that it spawns.
//!
//! # 3. Reserve, then allocate
//!
//! Limits act at safe points: a [reservation](MemTracker::reserve), a
//! [checkpoint](MemTracker::checkpoint), or the growth of a container such as [`PodArray`] or
//! [`Arena`]. If a request does not fit, the runtime trims each [`Cache`], asks operators to spill,
//! waits, and last cancels a task with a [`MemoryError`].
//!
//! ```
//! #[global_allocator]
//! static ALLOC: memweir::TrackingAllocator = memweir::TrackingAllocator::new();
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let runtime = memweir::Runtime::builder().memory_limit(512 << 20).build()?;
//!     let query = runtime.query("q1").limit(64 << 20).start()?;
//!
//!     let reservation = query.reserve_blocking(8 << 20)?;
//!     let rows = query.in_scope(|| vec![0u8; 8 << 20]);
//!     drop(reservation);
//!     assert!(query.used_bytes() >= rows.len());
//!     assert!(query.try_reserve(60 << 20).is_err());
//!     Ok(())
//! }
//! ```
//!
//! # 4. Let operators spill
//!
//! A `Driver` is a future over a chain of `Operator`s, and tells each when to give memory back. The
//! `spill` module has the parts to build them from: a partitioner, sorted runs and streams on disk.
//!
//! # 5. See who holds what
//!
//! [`Runtime::snapshot`] gives each task's figures now, [`Runtime::history`] the last hour, and
//! [`Task::profile`] each operator's work. The `status` feature serves them as a page and as metrics.
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `jemalloc` | yes | jemalloc as the default heap, and `hook_c_malloc!` |
//! | `spill` | yes | The `spill` module, `Driver`, `Operator`, `Error`, and a runtime's spill storage |
//! | `mimalloc` | | `heap::Mimalloc`, which is the default heap when `jemalloc` is off |
//! | `shared-library` | | A build that `dlopen` can load, for a Python extension or a plug-in |
//! | `heap-profile` | | `Runtime::heap_profile`: the lines of code that hold a task's memory |
//! | `status` | | The `status` module, and `heap-profile` |
//! | `fault-injection` | | Chosen allocations and spill I/O that fail, for a host's tests |
//!
//! The manual is in the `docs` folder of this crate's source.

#![forbid(unsafe_code)]

#[cfg(feature = "rayon")]
pub mod rayon;
mod runtime;
#[cfg(feature = "status")]
pub mod status;
#[cfg(feature = "tokio")]
pub mod tokio;
#[cfg(feature = "tower")]
pub mod tower;

#[cfg(feature = "fault-injection")]
pub use memweir_alloc::faults;
#[cfg(feature = "jemalloc")]
pub use memweir_alloc::hook_c_malloc;
pub use memweir_alloc::{Allocator, ChunkAllocator, Heap, TrackingAllocator};
#[doc(inline)]
pub use memweir_arena as containers;
pub use memweir_arena::{Arena, PodArray};
#[cfg(feature = "spill")]
#[doc(inline)]
pub use memweir_spill as spill;
#[cfg(feature = "spill")]
pub use memweir_spill::collections::{self, CollectionsExt};
#[cfg(feature = "spill")]
pub use memweir_spill::{Driver, Error, Operator};
pub use memweir_tracker::{
    Bytes, Cache, GroupSettings, Lock, MemTracker, MemoryError, Settings, Size, SlotPolicy,
    Snapshot, Task, TaskBuilder, TaskKind, TrackedFutureExt, Worker, carry_scope, untracked,
};
#[cfg(feature = "heap-profile")]
pub use memweir_tracker::{HeapProfile, ProfileMoment};
pub use runtime::{Runtime, RuntimeBuilder};

/// The heaps under [`TrackingAllocator`], and what [`Allocator`] and [`ChunkAllocator`] return.
pub mod heap {
    #[cfg(feature = "jemalloc")]
    pub use memweir_alloc::Jemalloc;
    #[cfg(feature = "mimalloc")]
    pub use memweir_alloc::Mimalloc;
    pub use memweir_alloc::{Allocation, ChunkStats, DefaultHeap};
}

/// The guards, futures and wrappers that keep work in a scope.
pub mod scope {
    pub use memweir_tracker::{Checked, Entered, EnteredOwned, Run, Tracked};
}

/// Reservations, revocable memory, workload groups, and the machine's own limit.
pub mod limits {
    pub use memweir_tracker::{
        CacheRegistration, Reservation, Reserve, Revocable, SystemMemory, TotalSource,
        WorkloadGroup,
    };
}

/// The details of a [`MemoryError`], why a runtime cannot be built, and users' text in messages.
pub mod error {
    pub use memweir_tracker::{
        CancelReason, Cancellation, Growth, Holder, Limit, LimitReport, Printable, SettingsError,
    };

    pub use crate::runtime::BuildError;
}

/// The parts of a [`Snapshot`]: who holds what now.
pub mod snapshot {
    pub use memweir_tracker::{
        GroupSnapshot, KindTotal, Leftover, OperatorProfile, ProcessSnapshot, ResidentParts,
        TaskSnapshot, TaskState, TrackerSnapshot,
    };
}

/// What [`Runtime::heap_profile`] gives: the lines of code that hold a task's memory.
#[cfg(feature = "heap-profile")]
pub mod heap_profile {
    pub use memweir_tracker::{CallSite, Frame, HeapProfile, ProfileMoment};
}

/// What [`Runtime::history`] gives: memory over time, what was done about it, and how tasks ended.
pub mod history {
    pub use memweir_tracker::{
        Action, ActionKind, Counts, EndedCount, EndedTask, History, Sample, TaskOutcome,
    };
}

#[cfg(all(doctest, feature = "spill"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/services.md")]
struct Services;

#[cfg(all(doctest, feature = "heap-profile"))]
#[doc = include_str!("../docs/heap-profile.md")]
struct HeapProfiles;
