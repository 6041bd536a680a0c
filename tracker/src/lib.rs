//! Who owns which bytes, and who may have more.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! - A [`MemoryManager`] holds one limit, for the whole process or for its own tasks alone.
//! - A [`Task`] is a query or the like, and may have a limit. A [`MemTracker`] marks a hot spot
//!   inside it. A thread enters either, and the allocator charges that scope through [`hook`].
//! - A [`Reservation`] is memory set aside ahead of use. When one does not fit, the manager trims
//!   [caches](Cache), asks [`Revocable`] holders to spill, waits, and last cancels a task.
//!
//! ```
//! use memweir_tracker::{MemoryManager, TaskKind};
//!
//! let manager = MemoryManager::with_budget(64 << 20)?;
//! let query = manager.task(TaskKind::Query, "q1").limit(8 << 20).start()?;
//! let reservation = query.try_reserve(6 << 20)?;
//! assert!(query.try_reserve(6 << 20).is_err());
//!
//! query.consume(4 << 20); // draws the reservation down
//! assert_eq!((query.used_bytes(), query.reserved_bytes()), (4 << 20, 2 << 20));
//! # drop(reservation);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(unsafe_code)]

// Plain types, and the kernel's figures.
mod error;
mod lock;
mod os;
mod profile;
mod settings;
mod sync;
mod text;

// The layers, lowest first. Each imports only those before it.
mod account;

mod heap_profile;

mod root;
mod task;

mod arbiter;

mod history;

mod collector;

mod handle;
mod snapshot;

mod manager;

#[cfg(all(test, memweir_loom))]
mod loom_tests;
#[cfg(all(test, not(memweir_loom)))]
mod testing;

pub use account::{Entered, hook, untracked};
pub use error::{CancelReason, Cancellation, Growth, Holder, Limit, LimitReport, MemoryError};
pub use handle::{
    Checked, EnteredOwned, MemTracker, Reservation, Reserve, Revocable, Run, SpillTarget, Stage,
    Task, TaskBuilder, Tracked, TrackedFutureExt, Worker, WorkloadGroup, admit, carry_scope,
};
pub use heap_profile::{CallSite, Frame, HeapProfile, ProfileMoment};
pub use history::{Action, ActionKind, Counts, EndedCount, EndedTask, History, Sample};
pub use lock::Lock;
pub use manager::MemoryManager;
pub use os::{SpillCache, SystemMemory, TotalSource};
pub use profile::{OperatorProfile, Profiled, SpillStats, TaskProfile};
pub use root::{Cache, CacheRegistration, HeapControl};
pub use settings::{
    Compression, GroupSettings, IoChoice, Settings, SettingsError, Size, SlotPolicy,
};
pub use snapshot::{
    GroupSnapshot, KindTotal, Leftover, ProcessSnapshot, ResidentParts, Snapshot, TaskSnapshot,
    TrackerSnapshot,
};
pub use task::{SpillCounter, TaskKind, TaskOutcome, TaskState};
pub use text::{Bytes, Printable};
