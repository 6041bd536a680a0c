//! Who owns which bytes, and who may have more.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! - A [`MemoryManager`] holds one limit, for the whole process or for its own tasks alone.
//! - A [`MemLimiter`] stands for one task. A [`MemTracker`] marks a hot spot inside it. A thread
//!   enters either, and the allocator reports each block to the entered scope through [`hook`].
//! - A [`Reservation`] is memory promised ahead of use. When one does not fit, the manager gives
//!   back [caches](Cache), asks [`Revocable`] holders to spill, waits, and last cancels a task.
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

#![forbid(unsafe_code)]

mod account;
mod arbiter;
mod cache;
mod collector;
mod effects;
mod error;
mod group;
mod history;
pub mod hook;
mod limiter;
mod lock;
mod manager;
mod process;
mod registry;
mod reservation;
mod revocable;
mod scope;
mod settings;
mod snapshot;
mod sync;
mod task;
mod text;
mod tracked;
mod tracker;
mod worker;

#[cfg(all(test, memweir_loom))]
mod loom_tests;
#[cfg(all(test, not(memweir_loom)))]
mod testing;

pub use cache::{Cache, CacheRegistration, HeapControl};
pub use error::{CancelReason, Cancellation, Holder, Limit, LimitReport, MemoryError};
pub use group::{GroupSettings, SlotPolicy, WorkloadGroup};
pub use history::{
    Action, ActionKind, Counts, EndedCount, EndedTask, History, Sample, SpillCounter, TaskOutcome,
};
pub use limiter::{MemLimiter, TaskBuilder};
pub use lock::Lock;
pub use manager::MemoryManager;
pub use process::{SystemMemory, TotalSource};
pub use reservation::{Reservation, Reserve};
pub use revocable::Revocable;
pub use scope::{Entered, untracked};
pub use settings::{MemorySettings, SettingsError, Size};
pub use snapshot::{
    GroupSnapshot, KindTotal, Leftover, ProcessSnapshot, ResidentParts, Snapshot, TaskSnapshot,
    TrackerSnapshot,
};
pub use task::{TaskKind, TaskState};
pub use text::{Bytes, Printable};
pub use tracked::{Tracked, TrackedFutureExt, carry_scope};
pub use tracker::MemTracker;
pub use worker::Worker;
