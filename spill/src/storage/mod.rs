//! Spill storage: streams of blocks in shared, unlinked files.
//!
//! A [`SpillStore`] owns the files in a set of directories, and shares I/O threads with its
//! siblings. It hands out a [`SpillQuota`] per query, which hands out a [`SpillSpace`] per
//! operator. An operator fills [`Block`]s, appends them to [`SpillStream`]s, and gets them back
//! from [`SpillReader`]s.
//!
//! A file holds encrypted payload only. Where each block lies, its length and its tag stay in memory,
//! in the stream's index, since spill data never outlives its process.
//!
//! Blocks and indexes are charged to the scope that made them. All other bookkeeping can outlive
//! a query, so it is charged to the process account.
//!
//! Locks nest in one order: a reader's inbox, a space, the disk. Wakers run outside all of them.

mod block;
mod cipher;
mod codec;
mod config;
mod directory;
mod disk;
mod engine;
mod error;
mod extents;
#[cfg_attr(not(feature = "fault-injection"), path = "no_faults.rs")]
mod faults;
mod file;
mod holdings;
mod inbox;
mod index;
mod io;
mod janitor;
mod quota;
mod ranges;
mod reader;
mod space;
mod store;
mod stream;

pub use block::Block;
pub use config::{IoMode, SpillConfig};
pub use error::{QuotaScope, SpillError};
#[cfg(feature = "fault-injection")]
pub use faults::{IoPause, SpillFaults, WriteFault};
pub use memweir_tracker::{Compression, IoChoice, SpillStats};
pub use quota::SpillQuota;
pub use reader::SpillReader;
pub use space::SpillSpace;
pub use store::SpillStore;
pub use stream::SpillStream;

/// The unit of file space, and the alignment of every buffer, offset and length given to the
/// kernel. Direct writes smaller than a file system block would be serialised.
const PAGE_BYTES: usize = 4096;
