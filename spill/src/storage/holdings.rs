//! Which files one space has blocks in, for its operator's profile.

use std::sync::{Arc, Weak};

use super::SpillStats;
use super::disk::Disk;
use super::file::SpillFile;
use super::index::Entry;

#[derive(Default)]
pub(super) struct Holdings {
    /// By directory, since each has one file at a time.
    shares: Vec<Share>,
    total_files: u64,
}

#[derive(Default)]
struct Share {
    /// The file last written to. It is only compared, and must not keep the file open.
    file: Weak<SpillFile>,
    bytes: u64,
}

impl Holdings {
    pub fn add(&mut self, disk: &Disk, entry: &Entry, file: &Arc<SpillFile>) {
        self.shares.resize_with(disk.directories.len(), Share::default);
        let share = &mut self.shares[disk.split(entry.address).0];
        share.bytes += entry.disk_bytes() as u64;
        if share.file.as_ptr() != Arc::as_ptr(file) {
            share.file = Arc::downgrade(file);
            self.total_files += 1;
        }
    }

    pub fn remove(&mut self, disk: &Disk, entries: &[Entry]) {
        for entry in entries.iter().filter(|entry| entry.raw_bytes() > 0) {
            self.shares[disk.split(entry.address).0].bytes -= entry.disk_bytes() as u64;
        }
    }

    pub fn added_to(&self, stats: SpillStats) -> SpillStats {
        SpillStats {
            disk_bytes: self.shares.iter().map(|share| share.bytes).sum(),
            files: self.shares.iter().filter(|share| share.bytes > 0).count() as u64,
            total_files: self.total_files,
            ..stats
        }
    }
}
