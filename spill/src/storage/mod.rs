//! Spill storage: streams of blocks in shared, unlinked files.
//!
//! A [`SpillStore`] gives a [`SpillQuota`] to each query, which gives a [`SpillSpace`] to each
//! operator. An operator appends [`Block`]s to [`SpillStream`]s and gets them back from
//! [`SpillReader`]s. A file holds only payload: each block's address, length and tag stay in
//! memory, since spill data never outlives its process.
//!
//! Blocks and indexes are charged to the scope that made them. All other bookkeeping can outlive
//! a query, so it is charged to the process account.
//!
//! A space's lock is taken before the disk's, and wakers run outside both.

// Plain types and helpers.
mod block;
mod config;
mod error;
// Without the feature, only the hooks are used, and they do nothing.
#[cfg_attr(not(feature = "fault-injection"), expect(dead_code))]
mod faults;
mod thread;

// The layers, lowest first. Each imports only those before it.
mod encoding;

mod disk;

mod io;

mod store;

mod stream;

pub use block::Block;
pub use config::SpillConfig;
pub use error::{QuotaScope, SpillError};
#[cfg(feature = "fault-injection")]
pub use faults::{IoPause, SpillFaults, WriteFault};
pub use io::IoMode;
pub use memweir_tracker::{Compression, IoChoice, SpillStats};
pub use store::{SpillQuota, SpillStore};
pub use stream::{SpillReader, SpillSpace, SpillStream};

/// The unit of file space, and the alignment of every buffer, offset and length given to the
/// kernel. Direct writes smaller than a file system block would be serialised.
const PAGE_BYTES: usize = 4096;
