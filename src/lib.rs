#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod operator_index;
mod runtime;
mod settings;
#[cfg(feature = "status")]
pub mod status;
mod task_builder;

#[cfg(feature = "fault-injection")]
pub use memweir_alloc::faults;
pub use memweir_alloc::{
    Allocation, Allocator, ChunkAllocator, ChunkStats, DefaultHeap, Heap, TrackingAllocator,
};
#[cfg(feature = "jemalloc")]
pub use memweir_alloc::{Jemalloc, hook_c_malloc};
#[doc(inline)]
pub use memweir_arena as containers;
pub use memweir_arena::{Arena, BlockPool, HashTable, PartitionedHashTable, PodArray};
#[doc(inline)]
pub use memweir_spill as spill;
pub use memweir_spill::{Driver, Error, Operator, Task};
pub use memweir_tracker::{
    Action, ActionKind, Bytes, Cache, CacheRegistration, CancelReason, Cancellation, Counts,
    EndedCount, EndedTask, Entered, GroupSettings, GroupSnapshot, History, Holder, KindTotal,
    Leftover, Limit, LimitReport, Lock, MemLimiter, MemTracker, MemoryError, Printable,
    ProcessSnapshot, Reservation, Reserve, ResidentParts, Revocable, Sample, SettingsError, Size,
    SlotPolicy, Snapshot, SpillCounter, SystemMemory, TaskKind, TaskOutcome, TaskSnapshot,
    TaskState, TotalSource, Tracked, TrackedFutureExt, TrackerSnapshot, Worker, WorkloadGroup,
    carry_scope, untracked,
};
pub use runtime::{BuildError, Runtime, RuntimeBuilder};
pub use settings::Settings;
pub use task_builder::TaskBuilder;
