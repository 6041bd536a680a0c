//! Limits on file space, per query and in total.
//!
//! A block counts against both from when it is appended until its space can be reused. The
//! counters guard no other data, so they need no ordering.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use memweir_tracker::{SpillCounter, SpillTarget, untracked};

use super::disk::{Address, Place};
use super::store::Store;
use super::{QuotaScope, SpillError, SpillSpace, SpillStats, SpillStore, directory};

/// Bytes in use under one limit.
pub(super) struct Meter {
    scope: QuotaScope,
    quota_bytes: AtomicU64,
    used_bytes: AtomicU64,
}

impl Meter {
    pub fn new(scope: QuotaScope, quota_bytes: u64) -> Self {
        Self { scope, quota_bytes: quota_bytes.into(), used_bytes: AtomicU64::new(0) }
    }

    pub fn quota_bytes(&self) -> u64 {
        self.quota_bytes.load(Relaxed)
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    fn take(&self, requested_bytes: u64) -> Result<(), SpillError> {
        let (scope, quota_bytes) = (self.scope, self.quota_bytes());
        let add = |used: u64| used.checked_add(requested_bytes).filter(|&sum| sum <= quota_bytes);
        self.used_bytes.try_update(Relaxed, Relaxed, add).map(drop).map_err(|used_bytes| {
            SpillError::QuotaExceeded { scope, quota_bytes, used_bytes, requested_bytes }
        })
    }

    fn give_back(&self, bytes: u64) {
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }
}

/// Takes `bytes` of the store's total quota. The default one is the disk's free space, so it is
/// measured again before it refuses: space that was freed since counts, without a restart.
fn take_total(store: &Store, bytes: u64) -> Result<(), SpillError> {
    let Store { meter, disk, engine, .. } = store;
    let taken = meter.take(bytes);
    if taken.is_ok() || engine.config.quota_bytes.is_some() {
        return taken;
    }
    let usable_bytes =
        directory::usable_bytes(&disk.directories, meter.used_bytes(), &engine.faults);
    meter.quota_bytes.store(usable_bytes, Relaxed);
    (meter.take(bytes))
        .map_err(|_| SpillError::free_space_used_up(&disk.directories[0].path, usable_bytes))
}

/// One query's share of a [`SpillStore`]. Clones share it.
#[derive(Clone)]
pub struct SpillQuota(Arc<Inner>);

struct Inner {
    store: SpillStore,
    meter: Meter,
    written_bytes: AtomicU64,
    read_bytes: AtomicU64,
    counter: Option<SpillCounter>,
}

impl SpillQuota {
    pub(super) fn new(
        store: SpillStore,
        limit_bytes: Option<u64>,
        counter: Option<SpillCounter>,
    ) -> Self {
        let meter = Meter::new(QuotaScope::Query, limit_bytes.unwrap_or(u64::MAX));
        let (written_bytes, read_bytes) = Default::default();
        let inner = Inner { store, meter, written_bytes, read_bytes, counter };
        Self(untracked(|| Arc::new(inner)))
    }

    /// A new space for one operator, whose blocks count against this quota.
    pub fn space(&self) -> SpillSpace {
        SpillSpace::new(self.clone())
    }

    /// The file space that the query's blocks hold now.
    pub fn used_bytes(&self) -> u64 {
        self.0.meter.used_bytes()
    }

    /// The bytes written to disk so far, through all of the query's spaces.
    pub fn written_bytes(&self) -> u64 {
        self.0.written_bytes.load(Relaxed)
    }

    /// The bytes read from disk so far, through all of the query's spaces.
    pub fn read_bytes(&self) -> u64 {
        self.0.read_bytes.load(Relaxed)
    }

    pub(super) fn store(&self) -> &Store {
        self.0.store.inner()
    }

    pub(super) fn record(&self, stats: &SpillStats) {
        self.0.written_bytes.fetch_add(stats.written_bytes, Relaxed);
        self.0.read_bytes.fetch_add(stats.read_bytes, Relaxed);
        if let Some(counter) = &self.0.counter {
            counter.add(stats.written_bytes, stats.read_bytes);
        }
    }

    /// Takes both quotas and file space for one block, all or nothing.
    pub(super) fn acquire(&self, bytes: u64) -> Result<(Address, Place), SpillError> {
        let (own, store) = (&self.0.meter, self.store());
        own.take(bytes)?;
        take_total(store, bytes)
            .and_then(|()| store.disk.place(bytes).inspect_err(|_| store.meter.give_back(bytes)))
            .inspect_err(|_| own.give_back(bytes))
    }

    /// Undoes [`acquire`](Self::acquire) for each block.
    pub(super) fn release(&self, blocks: impl Iterator<Item = (Address, u64)>) {
        let mut total_bytes = 0;
        self.store().disk.release(blocks.inspect(|(_, bytes)| total_bytes += bytes));
        self.store().meter.give_back(total_bytes);
        self.0.meter.give_back(total_bytes);
    }
}

impl SpillTarget for SpillStore {
    fn open_quota(
        &self,
        quota_bytes: Option<u64>,
        counter: &SpillCounter,
    ) -> Arc<dyn Any + Send + Sync> {
        Arc::new(SpillQuota::new(self.clone(), quota_bytes, Some(counter.clone())))
    }
}

impl fmt::Debug for SpillQuota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillQuota").field("used_bytes", &self.used_bytes()).finish_non_exhaustive()
    }
}
