//! The parts of a store that depend on its directories.

use std::collections::BTreeSet;
use std::iter;
use std::path::Path;
use std::sync::Arc;

use super::shared::Shared;
use super::total::TotalQuota;
use crate::storage::SpillError;
use crate::storage::disk::{Directory, Disk, Files};
use crate::storage::io::{Pool, Request};

pub(crate) struct Site {
    pub disk: Arc<Disk>,
    /// For each directory. Those on one device share a pool.
    pub pools: Vec<Arc<Pool>>,
    pub(super) total: Arc<TotalQuota>,
}

impl Site {
    pub(super) fn open(shared: &Shared, directories: Vec<Directory>) -> Result<Self, SpillError> {
        let is_direct =
            directories.iter().all(|d| d.allows_direct) && !shared.faults.refuses_direct_io();
        let pools = directories.iter().map(|directory| shared.pool(directory.device, is_direct));
        let (pools, total) = (pools.collect::<Result<Vec<_>, _>>()?, shared.total(&directories));
        let files = Files::new(is_direct, total.allocated_bytes());
        let devices = pools.iter().map(|pool| Arc::clone(&pool.device)).collect();
        let (io_mode, quota_bytes) = (pools[0].mode, total.quota_bytes());
        tracing::debug!(%io_mode, direct = is_direct, quota_bytes, "opened a spill store");
        let disk = Arc::new(Disk::new(files, directories, devices, shared.cache.clone()));
        Ok(Self { disk, pools, total })
    }

    /// Queues each request for its own disk.
    pub fn push(&self, requests: impl IntoIterator<Item = Request>) {
        let mut requests = requests.into_iter().peekable();
        while let Some(directory) = requests.peek().map(Request::directory) {
            let run = iter::from_fn(|| requests.next_if(|next| next.directory() == directory));
            self.pools[directory].queue.push(run);
        }
    }

    /// Stops the writes now queued from lingering.
    pub fn hurry(&self) {
        self.pools.iter().for_each(|pool| pool.queue.hurry());
    }

    pub(super) fn paths(&self) -> BTreeSet<Arc<Path>> {
        self.disk.directories.iter().map(|directory| Arc::clone(&directory.path)).collect()
    }
}
