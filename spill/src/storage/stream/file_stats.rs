//! Which files one space has blocks in, for its operator's profile.

use std::sync::{Arc, Weak};

use crate::storage::SpillStats;
use crate::storage::disk::SpillFile;

#[derive(Default)]
pub(super) struct FileStats {
    /// By file number: the space's bytes there, and the last file that had it, only to compare.
    files: Vec<(u64, Weak<SpillFile>)>,
    total_files: u64,
}

impl FileStats {
    pub fn add(&mut self, number: usize, bytes: u64, file: &Arc<SpillFile>) {
        self.files.resize_with(self.files.len().max(number + 1), Default::default);
        let (held_bytes, last_file) = &mut self.files[number];
        *held_bytes += bytes;
        if last_file.as_ptr() != Arc::as_ptr(file) {
            *last_file = Arc::downgrade(file);
            self.total_files += 1;
        }
    }

    pub fn remove(&mut self, number: usize, bytes: u64) {
        self.files[number].0 -= bytes;
    }

    pub fn added_to(&self, stats: SpillStats) -> SpillStats {
        let held = self.files.iter().map(|&(bytes, _)| bytes).filter(|&bytes| bytes > 0);
        let (disk_bytes, files) = (held.clone().sum(), held.count() as u64);
        SpillStats { disk_bytes, files, total_files: self.total_files, ..stats }
    }
}
