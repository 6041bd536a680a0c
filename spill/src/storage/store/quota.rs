//! One query's file space. A block counts against the query's quota and the total one, from when
//! it is appended until its space can be reused.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memweir_tracker::{SpillCounter, SpillTarget, untracked};

use super::usage::Usage;
use super::{Site, SpillStore, Store};
use crate::storage::disk::{Address, Place};
use crate::storage::{QuotaScope, SpillError, SpillStats};

/// One query's share of a [`SpillStore`]. Clones share it.
#[derive(Clone)]
pub struct SpillQuota(Arc<Inner>);

struct Inner {
    store: Arc<Store>,
    usage: Usage,
    has_spilled: AtomicBool,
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
        let has_spilled = AtomicBool::new(false);
        let inner = Inner { store, usage, has_spilled, written_bytes, read_bytes, counter };
        Self(untracked(|| Arc::new(inner)))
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
        let Inner { usage, store, has_spilled, .. } = &*self.0;
        let Site { disk, total, .. } = store.find_site()?;
        usage.take(bytes)?;
        let is_first_block = !has_spilled.swap(true, Relaxed);
        let place =
            || disk.place(bytes, total.quota_bytes()).inspect_err(|_| total.give_back(bytes));
        (total.take(bytes, is_first_block, &disk.directories, &store.shared.faults))
            .and_then(|()| place())
            .inspect_err(|_| usage.give_back(bytes))
    }

    /// Undoes [`acquire`](Self::acquire) for each block.
    pub(crate) fn release(&self, blocks: impl IntoIterator<Item = (Address, u64)>) {
        let Some(Site { disk, total, .. }) = self.0.store.site() else { return };
        let mut sum = 0;
        disk.release(blocks.into_iter().inspect(|(_, bytes)| sum += bytes));
        total.give_back(sum);
        self.0.usage.give_back(sum);
    }
}

debug_fields!(SpillQuota, |quota| used_bytes: quota.used_bytes());
