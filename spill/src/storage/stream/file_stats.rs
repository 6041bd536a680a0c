//! Which files one space has blocks in, for its operator's profile.

use std::sync::{Arc, Weak};

use crate::storage::SpillStats;
use crate::storage::disk::SpillFile;

#[derive(Default)]
pub(super) struct FileStats {
    /// For each directory: the space's bytes there, and the file last written to, only to compare.
    directories: Vec<(u64, Weak<SpillFile>)>,
    total_files: u64,
}

impl FileStats {
    pub fn add(&mut self, directory: usize, bytes: u64, file: &Arc<SpillFile>) {
        self.directories.resize_with(self.directories.len().max(directory + 1), Default::default);
        let (held_bytes, last_file) = &mut self.directories[directory];
        *held_bytes += bytes;
        if last_file.as_ptr() != Arc::as_ptr(file) {
            *last_file = Arc::downgrade(file);
            self.total_files += 1;
        }
    }

    pub fn remove(&mut self, directory: usize, bytes: u64) {
        self.directories[directory].0 -= bytes;
    }

    pub fn added_to(&self, stats: SpillStats) -> SpillStats {
        let held = self.directories.iter().map(|&(bytes, _)| bytes).filter(|&bytes| bytes > 0);
        let (disk_bytes, files) = (held.clone().sum(), held.count() as u64);
        SpillStats { disk_bytes, files, total_files: self.total_files, ..stats }
    }
}
