//! What sibling stores share: settings, threads and the total quota.
//!
//! A store adds only its directories to this, so one that holds no block costs no thread, ring or
//! descriptor. The threads hold no handle to the engine, and end when its last store is dropped.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::{Arc, Weak};

use super::cipher::Cipher;
use super::codec::Codec;
use super::directory::{self, Directory};
use super::disk::Disk;
use super::faults::SpillFaults;
use super::file::Files;
use super::io::Pool;
use super::janitor::Janitor;
use super::quota::Meter;
use super::store::Store;
use super::{IoChoice, QuotaScope, SpillConfig, SpillError};
use crate::lock::Mutex;

pub(super) struct Engine {
    pub config: SpillConfig,
    pub codec: Codec,
    pub faults: SpillFaults,
    janitor: Janitor,
    process_id: u32,
    /// No store may be dropped under this lock, since its drop takes it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stores: BTreeMap<BTreeSet<Arc<Path>>, Weak<Store>>,
    /// By whether io_uring was tried, which is only for direct I/O.
    pools: BTreeMap<bool, Arc<Pool>>,
    /// A default quota is by the devices whose free space it is. One that was set has none.
    quotas: BTreeMap<BTreeSet<u64>, Arc<Meter>>,
}

impl Engine {
    pub fn start(config: SpillConfig, faults: SpillFaults) -> Result<Arc<Self>, SpillError> {
        let (codec, janitor) = (Codec::new(config.compression), Janitor::start()?);
        let (process_id, state) = (process::id(), Mutex::default());
        Ok(Arc::new(Self { config, codec, faults, janitor, process_id, state }))
    }

    /// Refuses a forked child. It has none of the threads, and would repeat its parent's nonces.
    pub fn check_process(&self) -> Result<(), SpillError> {
        if process::id() == self.process_id { Ok(()) } else { Err(SpillError::Forked) }
    }

    /// The store that is open on `paths`, or else a new one.
    pub fn store(self: &Arc<Self>, paths: &[PathBuf]) -> Result<Arc<Store>, SpillError> {
        self.check_process()?;
        // Checking a directory creates a file, which a store that is open can do without.
        let set = paths.iter().map(|path| path.canonicalize().ok().map(Arc::from));
        if let Some(store) = set.collect::<Option<_>>().and_then(|set| self.state.lock().find(&set))
        {
            return Ok(store);
        }
        let directories = directory::resolve(paths, self.config.allow_ram)?;
        let cipher = Cipher::new(self.config.encryption)?;
        let set = set_of(&directories);
        let mut state = self.state.lock();
        if let Some(store) = state.find(&set) {
            return Ok(store);
        }

        let direct =
            directories.iter().all(|d| d.allows_direct) && !self.faults.refuses_direct_io();
        let pool = state.pool(direct && self.config.io == IoChoice::Auto, &self.faults)?;
        let meter = state.quota(self.config.quota_bytes, &directories, &self.faults);
        let (io_mode, quota_bytes) = (pool.mode, meter.quota_bytes());
        let janitor = self.janitor.clone();
        let files = Files { direct, janitor, open: 0.into(), created: 0.into() };
        let disk = Arc::new(Disk::new(files, directories, quota_bytes));
        let store = Arc::new(Store { disk, cipher, meter, pool, engine: Arc::clone(self) });
        state.stores.insert(set, Arc::downgrade(&store));
        drop(state);
        tracing::debug!(%io_mode, direct, quota_bytes, "opened a spill store");
        Ok(store)
    }

    pub fn stores(&self) -> Vec<Arc<Store>> {
        self.state.lock().stores.values().filter_map(Weak::upgrade).collect()
    }

    /// Forgets a store that was dropped, unless another has been opened in its place.
    pub fn forget(&self, directories: &[Directory]) {
        if let Entry::Occupied(entry) = self.state.lock().stores.entry(set_of(directories))
            && entry.get().strong_count() == 0
        {
            entry.remove();
        }
    }
}

impl State {
    fn find(&self, set: &BTreeSet<Arc<Path>>) -> Option<Arc<Store>> {
        self.stores.get(set)?.upgrade()
    }

    fn pool(&mut self, try_ring: bool, faults: &SpillFaults) -> Result<Arc<Pool>, SpillError> {
        Ok(Arc::clone(match self.pools.entry(try_ring) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(Pool::start(try_ring, faults)?)),
        }))
    }

    fn quota(
        &mut self,
        quota_bytes: Option<u64>,
        directories: &[Directory],
        faults: &SpillFaults,
    ) -> Arc<Meter> {
        let devices = directories.iter().filter(|_| quota_bytes.is_none()).map(|d| d.device);
        Arc::clone(self.quotas.entry(devices.collect()).or_insert_with(|| {
            let bytes =
                quota_bytes.unwrap_or_else(|| directory::usable_bytes(directories, 0, faults));
            Arc::new(Meter::new(QuotaScope::Total, bytes))
        }))
    }
}

fn set_of(directories: &[Directory]) -> BTreeSet<Arc<Path>> {
    directories.iter().map(|directory| Arc::clone(&directory.path)).collect()
}
