//! One query's file space. A block counts against the query's quota and the total one, from when
//! it is appended until its space can be reused.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memweir_tracker::{SpillCounter, SpillTarget, untracked};

use super::usage::Usage;
use super::{SpillStore, Store};
use crate::storage::disk::{self, Address, Place};
use crate::storage::{QuotaScope, SpillError, SpillStats};

/// One query's share of a [`SpillStore`]. Clones share it.
#[derive(Clone)]
pub struct SpillQuota(Arc<Inner>);

struct Inner {
    store: Arc<Store>,
    usage: Usage,
    /// Only reported, like `read_bytes`, so they need no ordering.
    written_bytes: AtomicU64,
    read_bytes: AtomicU64,
    counter: Option<SpillCounter>,
}

impl SpillStore {
    /// A quota for one query. With `None`, only the store's own quota limits it.
    pub fn quota(&self, limit_bytes: Option<u64>) -> SpillQuota {
        SpillQuota::new(self, limit_bytes, None)
    }
}

impl SpillTarget for SpillStore {
    fn open_quota(&self, bytes: Option<u64>, counter: &SpillCounter) -> Arc<dyn Any + Send + Sync> {
        Arc::new(SpillQuota::new(self, bytes, Some(counter.clone())))
    }
}

impl SpillQuota {
    fn new(store: &SpillStore, limit_bytes: Option<u64>, counter: Option<SpillCounter>) -> Self {
        let usage = Usage::new(QuotaScope::Query, limit_bytes.unwrap_or(u64::MAX));
        let (store, written_bytes, read_bytes) = (Arc::clone(&store.0), 0.into(), 0.into());
        Self(untracked(|| Arc::new(Inner { store, usage, written_bytes, read_bytes, counter })))
    }

    /// The file space that the query's blocks hold now.
    pub fn used_bytes(&self) -> u64 {
        self.0.usage.used_bytes.load(Relaxed)
    }

    /// The bytes written to disk so far, through all of the query's spaces.
    pub fn written_bytes(&self) -> u64 {
        self.0.written_bytes.load(Relaxed)
    }

    /// The bytes read from disk so far, through all of the query's spaces.
    pub fn read_bytes(&self) -> u64 {
        self.0.read_bytes.load(Relaxed)
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.store
    }

    pub(crate) fn count_io(&self, stats: &SpillStats) {
        self.0.written_bytes.fetch_add(stats.written_bytes, Relaxed);
        self.0.read_bytes.fetch_add(stats.read_bytes, Relaxed);
        if let Some(counter) = &self.0.counter {
            counter.add(stats.written_bytes, stats.read_bytes);
        }
    }

    /// Takes both quotas and file space for one block, all or nothing.
    pub(crate) fn acquire(&self, bytes: u64) -> Result<(Address, Place), SpillError> {
        let Inner { usage, store, .. } = &*self.0;
        usage.take(bytes)?;
        self.take_total(bytes)
            .and_then(|()| store.disk.place(bytes).inspect_err(|_| store.total.give_back(bytes)))
            .inspect_err(|_| usage.give_back(bytes))
    }

    /// The default total quota follows the disk's free space, so that is measured again before the
    /// quota refuses. Space that was freed since the store opened then counts.
    fn take_total(&self, bytes: u64) -> Result<(), SpillError> {
        let Store { total, disk, shared, .. } = self.store();
        let taken = total.take(bytes);
        if taken.is_ok() || shared.config.quota_bytes.is_some() {
            return taken;
        }
        let used_bytes = total.used_bytes.load(Relaxed);
        let quota_bytes = disk::usable_bytes(&disk.directories, used_bytes, &shared.faults);
        total.quota_bytes.store(quota_bytes, Relaxed);
        let directory = &disk.directories[0].path;
        total.take(bytes).map_err(|_| SpillError::free_space_used_up(directory, quota_bytes))
    }

    /// Undoes [`acquire`](Self::acquire) for each block.
    pub(crate) fn release(&self, blocks: impl IntoIterator<Item = (Address, u64)>) {
        let mut sum = 0;
        self.0.store.disk.release(blocks.into_iter().inspect(|(_, bytes)| sum += bytes));
        self.0.store.total.give_back(sum);
        self.0.usage.give_back(sum);
    }
}

debug_fields!(SpillQuota, |quota| used_bytes: quota.used_bytes());
