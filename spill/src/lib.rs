//! The toolkit that lets operators finish on disk. It knows no batch format and no async runtime.
//!
//! Most programs use this crate through `memweir`, which re-exports it.
//!
//! | Layer | Types |
//! |---|---|
//! | Synchronous code | [`collections`] |
//! | Running operators | [`Task`], [`Driver`], [`Operator`], [`AsyncOperator`] |
//! | Key-value [`Record`]s that spill | [`RowLayout`], [`Partitioner`], [`Partition`], [`PartitionQueue`], [`Sorter`], [`Merger`] |
//! | Blocks on disk | [`SpillStore`], [`SpillStream`], [`Block`] |

#[macro_use]
mod debug;
pub mod collections;
mod driver;
mod error;
mod latch;
mod os;
mod partition;
mod per_thread;
mod record;
mod row_layout;
mod sort;
mod storage;
pub mod varint;

pub use driver::{
    AsyncOperator, Driver, Freeing, Operator, OperatorContext, Phase, Port, Pull, Revocation,
    Spillable,
};
pub use error::Error;
pub use latch::{Latch, LatchGuard};
pub use memweir_tracker::{OperatorProfile, SpillCounter, Stage, Task, TaskProfile};
pub use partition::{
    Backlog, BacklogReader, Partition, PartitionQueue, PartitionReader, Partitioner, Partitioning,
    Restored, Restorer, SpillLayout,
};
pub use record::{Record, Records};
pub use row_layout::RowLayout;
pub use sort::{KeyRange, Merger, ReadAhead, Sorter};
pub use storage::*;
