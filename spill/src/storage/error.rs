//! Why spilling failed.
//!
//! One failure can reach many waiters and outlive its query, so cloning an error allocates nothing.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use memweir_tracker::MemoryError;

use crate::os;

/// A failure of spill storage. Each message is complete without a chain of sources.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SpillError {
    /// Memory for a block was refused.
    #[error(transparent)]
    Memory(#[from] MemoryError),

    /// A store was asked of a runtime that has `spill` off.
    #[error("cannot open a spill store: the runtime was built with `spill` off")]
    Disabled,

    /// A spill directory does not exist.
    #[error("spill directory {} does not exist; create it or choose another", .directory.display())]
    DirectoryMissing {
        /// The directory as it was given.
        directory: Arc<Path>,
    },

    /// No file can be created in a spill directory.
    #[error("cannot create files in spill directory {}: {cause}", .directory.display())]
    DirectoryUnwritable {
        /// The directory as it was given.
        directory: Arc<Path>,
        /// What the system said.
        cause: Arc<io::Error>,
    },

    /// A spill directory is in RAM, and [`allow_ram`](super::SpillConfig::allow_ram) is off.
    #[error(
        "spill directory {} is in RAM, so spilling there would free no memory; \
         choose a directory on disk, or allow it with `spill_to_ram`",
        .directory.display()
    )]
    DirectoryInRam {
        /// The directory as it was given.
        directory: Arc<Path>,
    },

    /// No directory was given, and none of the usual ones will do.
    #[error(
        "found no writable directory on disk to spill to (tried {tried}); \
         name one with `spill_dirs`"
    )]
    NoDirectory {
        /// Each directory that was tried, with why it was refused.
        tried: Arc<str>,
    },

    /// The file system has no room, the default quota of 90% of its free space is used up, or the
    /// process may not make a file any larger.
    #[error("{}", describe_full(.directory, .cause))]
    DiskFull {
        /// The directory being written to.
        directory: Arc<Path>,
        /// What the system said.
        cause: Arc<io::Error>,
    },

    /// The process, or the whole system, has no file descriptor left.
    #[error(
        "too few file descriptors to open a spill file in {}: {cause}; \
         raise the limit on open files (`ulimit -n`), or close some",
        .directory.display()
    )]
    TooManyOpenFiles {
        /// The directory of the file.
        directory: Arc<Path>,
        /// What the system said.
        cause: Arc<io::Error>,
    },

    /// A block would take a query, or the whole store, past a quota that the host set.
    #[error(
        "{} of {} is used up: {} is on disk and {} more is needed; raise `spill_quota`",
        .scope.name(), ByteSize(*.quota_bytes), ByteSize(*.used_bytes),
        ByteSize(*.requested_bytes)
    )]
    QuotaExceeded {
        /// Which quota was reached.
        scope: QuotaScope,
        /// Its size.
        quota_bytes: u64,
        /// How much of it was in use.
        used_bytes: u64,
        /// The file space that the block needed.
        requested_bytes: u64,
    },

    /// A block did not come back as it was written.
    #[error(
        "spilled data in {} is corrupt: the block at offset {offset} {problem}",
        .directory.display()
    )]
    Corrupt {
        /// The directory of the file.
        directory: Arc<Path>,
        /// Where the block starts in the file.
        offset: u64,
        /// What is wrong with it.
        problem: &'static str,
    },

    /// Any other failure of a file operation.
    #[error("cannot {action} a spill file in {}: {cause}", .directory.display())]
    Io {
        /// What was being done, such as `read` or `write`.
        action: &'static str,
        /// The directory of the file.
        directory: Arc<Path>,
        /// What the system said.
        cause: Arc<io::Error>,
    },

    /// The system gave no random bytes to make a key from.
    #[error(
        "cannot get a random key for spill encryption: {cause}; \
         allow the `getrandom` system call, or turn `spill_encryption` off"
    )]
    NoKey {
        /// What the system said.
        cause: Arc<io::Error>,
    },

    /// A forked child used a store that it inherited, whose threads and key are its parent's.
    #[error("a forked child cannot use its parent's spill store; fork before the store is opened")]
    Forked,

    /// The store could not start one of its threads.
    #[error("cannot start a spill thread: {cause}")]
    Thread {
        /// What the system said.
        cause: Arc<io::Error>,
    },
}

impl SpillError {
    pub(super) fn from_io(
        action: &'static str,
        directory: &Arc<Path>,
        cause: impl Into<Arc<io::Error>>,
    ) -> Self {
        let (directory, cause) = (Arc::clone(directory), cause.into());
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::DiskFull { directory, cause }
            }
            _ if os::is_out_of_descriptors(&cause) => Self::TooManyOpenFiles { directory, cause },
            _ => Self::Io { action, directory, cause },
        }
    }

    /// The default quota is reported as a full disk, since raising it would gain little.
    pub(super) fn free_space_used_up(directory: &Arc<Path>, usable_bytes: u64) -> Self {
        let why = format!("spill data may take 90% of the free space, {}", ByteSize(usable_bytes));
        let cause = io::Error::new(ErrorKind::StorageFull, why).into();
        Self::DiskFull { directory: Arc::clone(directory), cause }
    }
}

fn describe_full(directory: &Path, cause: &io::Error) -> String {
    let (problem, advice) = match cause.kind() {
        ErrorKind::FileTooLarge => ("the limit on file size is reached", "raise `ulimit -f`"),
        _ => ("the disk is full", "free some space"),
    };
    let directory = directory.display();
    format!("{problem}: cannot spill to {directory}: {cause}; {advice} or add a spill directory")
}

/// Which quota a [`SpillError::QuotaExceeded`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaScope {
    /// One query's, given to [`SpillStore::quota`](super::SpillStore::quota).
    Query,
    /// The store's, from [`SpillConfig::quota_bytes`](super::SpillConfig::quota_bytes).
    Total,
}

impl QuotaScope {
    fn name(self) -> &'static str {
        match self {
            Self::Query => "the query's spill quota",
            Self::Total => "the total spill quota",
        }
    }
}
