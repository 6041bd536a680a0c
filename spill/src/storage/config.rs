//! What a host can choose about spill storage, and what the store reports back.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Settings for [`SpillStore::open`](super::SpillStore::open).
#[derive(Clone, Debug)]
pub struct SpillConfig {
    /// Where to spill. Writes are striped over all of them.
    ///
    /// When empty, the store takes the first that is writable and on disk of: the temporary
    /// directory, `/var/tmp`, the user's cache directory and the user's home.
    pub directories: Vec<PathBuf>,
    /// The most bytes on disk at one time, over all queries. `None` means 90% of the free space,
    /// which is measured when the store opens and again whenever that is used up.
    pub quota_bytes: Option<u64>,
    /// How to reach the disk.
    pub io: IoChoice,
    /// How to compress blocks.
    pub compression: Compression,
    /// Accepts directories in RAM (tmpfs, ramfs), where spilling frees no memory.
    pub allow_ram: bool,
    /// Encrypts every block with a random key that lives only in this process. On by default.
    /// Without it, a CRC-32 detects damage.
    pub encryption: bool,
}

impl Default for SpillConfig {
    fn default() -> Self {
        Self {
            directories: Vec::new(),
            quota_bytes: None,
            io: IoChoice::default(),
            compression: Compression::default(),
            allow_ram: false,
            encryption: true,
        }
    }
}

/// How a host asks the store to do its I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IoChoice {
    /// io_uring where both it and direct I/O work, else [`Threads`](Self::Threads).
    #[default]
    Auto,
    /// Blocking positioned I/O on a few threads.
    Threads,
}

/// How a store does its I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IoMode {
    /// Direct I/O through io_uring, on one thread.
    IoUring,
    /// Blocking positioned I/O on a few threads, direct where the file system allows it.
    Threads,
}

impl fmt::Display for IoMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::IoUring => "io_uring",
            Self::Threads => "threads",
        })
    }
}

/// How blocks are compressed, on the thread that appends them.
///
/// A block is stored as it is when it is over 1 MiB or would not take less file space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    /// No compression: the fastest choice unless the disk is slow.
    #[default]
    None,
    /// LZ4.
    Lz4,
    /// zstd at level 1.
    Zstd,
}
