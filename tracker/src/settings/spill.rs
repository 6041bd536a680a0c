//! The choices that spill storage offers in [`Settings`](super::Settings).

use serde::{Deserialize, Serialize};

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
