//! The counters that an operator's profile shows for its spill I/O.

use std::ops::AddAssign;
use std::time::Duration;

use serde::Serialize;

use crate::text::seconds;

/// What one operator has written to disk and read back.
///
/// A write counts when it completes, a read when its block is handed out. Transfers overlap, so
/// their times can add up to more than the time that passed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SpillStats {
    /// Blocks written.
    pub written_blocks: u64,
    /// Bytes written to disk: after compression, padded to 4 KiB a block.
    pub written_bytes: u64,
    /// Bytes in those blocks as they were appended.
    pub written_raw_bytes: u64,
    /// Blocks read.
    pub read_blocks: u64,
    /// Bytes read from disk.
    pub read_bytes: u64,
    /// Bytes in those blocks as they were handed out.
    pub read_raw_bytes: u64,
    /// The file space that its blocks hold now.
    pub disk_bytes: u64,
    /// The files that its blocks lie in now. Operators share files, so adding keeps the larger count.
    pub files: u64,
    /// The files that its blocks have ever lain in, added in the same way.
    pub total_files: u64,
    /// Time that writes spent with the kernel.
    #[serde(serialize_with = "seconds")]
    pub write_time: Duration,
    /// Time that reads spent with the kernel.
    #[serde(serialize_with = "seconds")]
    pub read_time: Duration,
    /// Time that blocks waited for an I/O thread, summed over blocks.
    #[serde(serialize_with = "seconds")]
    pub queue_time: Duration,
    /// Time to compress and encrypt, on appending threads.
    #[serde(serialize_with = "seconds")]
    pub encode_time: Duration,
    /// Time to decrypt and decompress, on reading threads.
    #[serde(serialize_with = "seconds")]
    pub decode_time: Duration,
}

impl AddAssign for SpillStats {
    fn add_assign(&mut self, other: Self) {
        self.written_blocks += other.written_blocks;
        self.written_bytes += other.written_bytes;
        self.written_raw_bytes += other.written_raw_bytes;
        self.read_blocks += other.read_blocks;
        self.read_bytes += other.read_bytes;
        self.read_raw_bytes += other.read_raw_bytes;
        self.disk_bytes += other.disk_bytes;
        self.files = self.files.max(other.files);
        self.total_files = self.total_files.max(other.total_files);
        self.write_time += other.write_time;
        self.read_time += other.read_time;
        self.queue_time += other.queue_time;
        self.encode_time += other.encode_time;
        self.decode_time += other.decode_time;
    }
}
