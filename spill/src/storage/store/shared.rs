//! What sibling stores share: settings, threads and the total quota.
//!
//! A store adds only its directories and its key, so one that holds no block costs no thread or
//! descriptor. A disk's threads hold no handle to this, and end with the last store on that disk.

use std::collections::{BTreeSet, HashMap};
use std::process;
use std::sync::{Arc, Weak};

use memweir_tracker::Lock;

use super::total::TotalQuota;
use crate::storage::disk::{Cleaner, Directory, PageCache};
use crate::storage::encoding::Codec;
use crate::storage::faults::SpillFaults;
use crate::storage::io::Pool;
use crate::storage::{IoChoice, IoMode, SpillConfig, SpillError};

pub(crate) struct Shared {
    pub config: SpillConfig,
    pub codec: Codec,
    pub faults: SpillFaults,
    /// `None` if the settings rule it out.
    pub(super) cache: Option<Arc<PageCache>>,
    process_id: u32,
    /// By device, and by the mode that was tried first.
    pools: Lock<HashMap<(u64, IoMode), Weak<Pool>>>,
    /// A default quota is keyed by the devices whose free space it is, and one that was set by none.
    totals: Lock<HashMap<BTreeSet<u64>, Arc<TotalQuota>>>,
}

impl Shared {
    pub(super) fn new(config: SpillConfig, faults: SpillFaults) -> Self {
        let codec = Codec::new(config.compression);
        let cache = (config.io == IoChoice::Auto).then(|| Arc::new(PageCache::new(faults.clone())));
        let (pools, totals) = Default::default();
        Self { config, codec, faults, cache, process_id: process::id(), pools, totals }
    }

    /// Refuses a forked child. It has none of the threads, and would repeat its parent's nonces.
    pub fn check_process(&self) -> Result<(), SpillError> {
        if process::id() == self.process_id { Ok(()) } else { Err(SpillError::Forked) }
    }

    /// The threads for files on `device` that are direct or not, started on first use.
    pub(super) fn pool(&self, device: u64, is_direct: bool) -> Result<Arc<Pool>, SpillError> {
        let mode = IoMode::preferred(self.config.io, is_direct);
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(&(device, mode)).and_then(Weak::upgrade) {
            return Ok(pool);
        }
        let pool = Arc::new(Pool::start(mode, &Cleaner::start()?, &self.faults)?);
        pools.retain(|_, pool| pool.strong_count() > 0);
        pools.insert((device, mode), Arc::downgrade(&pool));
        Ok(pool)
    }

    /// The total quota that a store in `directories` counts against.
    pub(super) fn total(&self, directories: &[Directory]) -> Arc<TotalQuota> {
        let set_bytes = self.config.quota_bytes;
        let devices = directories.iter().filter(|_| set_bytes.is_none()).map(|d| d.device);
        let new = || Arc::new(TotalQuota::new(set_bytes, directories, &self.faults));
        Arc::clone(self.totals.lock().entry(devices.collect()).or_insert_with(new))
    }
}
