//! The choices that spill storage offers in [`Settings`](super::Settings).

use serde::{Deserialize, Serialize};

/// How a host asks the store to do its I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IoChoice {
    /// Through the page cache while the container has memory to spare beyond the limit, and
    /// otherwise as [`Direct`](Self::Direct).
    #[default]
    Auto,
    /// Direct I/O through io_uring where both work, else [`Threads`](Self::Threads).
    Direct,
    /// Blocking positioned I/O on a few threads, direct where the file system allows it.
    Threads,
}

/// How blocks are compressed, on the thread that appends them.
///
/// A block is stored as it is when it is over 1 MiB or would not take less file space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    /// LZ4, but only while an operator waits for the disk and the measured rates say that it pays.
    #[default]
    Auto,
    /// No compression.
    None,
    /// LZ4.
    Lz4,
    /// zstd at level 1.
    Zstd,
}
