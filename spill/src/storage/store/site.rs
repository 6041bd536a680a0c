//! The parts of a store that depend on its directories.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use super::shared::Shared;
use super::total::TotalQuota;
use crate::storage::SpillError;
use crate::storage::disk::{Directory, Disk, Files};
use crate::storage::io::Pool;

pub(crate) struct Site {
    pub disk: Arc<Disk>,
    pub pool: Arc<Pool>,
    pub(super) total: Arc<TotalQuota>,
}

impl Site {
    pub(super) fn open(shared: &Shared, directories: Vec<Directory>) -> Result<Self, SpillError> {
        let is_direct =
            directories.iter().all(|d| d.allows_direct) && !shared.faults.refuses_direct_io();
        let (pool, total) = (shared.pool(is_direct)?, shared.total(&directories));
        let (cleaner, allocated_bytes) = (shared.cleaner.clone(), total.allocated_bytes());
        let files =
            Files { is_direct, cleaner, open: 0.into(), created: 0.into(), allocated_bytes };
        let (io_mode, quota_bytes) = (pool.mode, total.quota_bytes());
        tracing::debug!(%io_mode, direct = is_direct, quota_bytes, "opened a spill store");
        Ok(Self { disk: Arc::new(Disk::new(files, directories)), pool, total })
    }

    pub(super) fn paths(&self) -> BTreeSet<Arc<Path>> {
        self.disk.directories.iter().map(|directory| Arc::clone(&directory.path)).collect()
    }
}
