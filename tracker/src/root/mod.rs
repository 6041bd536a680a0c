//! The root limit: how much all tasks may hold together, and reclaiming idle memory to raise it.
//!
//! With a budget it is a constant. With a process limit, the [`ProcessMonitor`] moves it as the rest
//! of the process grows and shrinks.

mod cache;
mod monitor;

use std::sync::Arc;

use cache::Caches;
pub use cache::{Cache, CacheRegistration, HeapControl};
pub(crate) use monitor::ProcessMonitor;
use monitor::margin_bytes;

use crate::account::{
    Account, AccountPin, Demand, Shortage, UNLIMITED, claim_frees, retired_bytes, untracked,
};
use crate::os::{Claim, Probe, SystemMemory};
use crate::settings::{SettingsError, Size, require};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::text::Bytes;

/// How often idle memory is reclaimed in a row, so that a cache that refills cannot stall a request.
pub(crate) const RECLAIM_PASSES: usize = 16;

pub(crate) struct Root {
    pub(crate) account: AccountPin,
    /// Adopts the blocks of ended tasks that are no longer listed one by one.
    pub(crate) leftovers: AccountPin,
    /// `None` with a budget.
    pub(crate) monitor: Option<ProcessMonitor>,
    pub(crate) caches: Caches,
    setting: Mutex<Size>,
    /// The setting, or less if the container has no room for that. The account's own limit is what
    /// this leaves for tasks.
    limit_bytes: AtomicUsize,
    claim: Claim,
}

impl Root {
    /// Without a `probe`, the limit is a budget.
    pub(crate) fn new(
        probe: Option<Box<dyn Probe>>,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> Result<Self, SettingsError> {
        let account = AccountPin::open(None, None);
        let claim = Claim::new(probe.is_none());
        let monitor = probe.map(|probe| ProcessMonitor::new(probe, heap)).transpose();
        Ok(Self {
            leftovers: AccountPin::open(Some(&account), Some(&account)),
            account,
            monitor: monitor.map_err(SettingsError::System)?,
            setting: Mutex::new(Size::Percent(100.0)),
            caches: Caches::default(),
            limit_bytes: AtomicUsize::new(UNLIMITED),
            claim,
        })
    }

    pub(crate) fn is(&self, account: &Account) -> bool {
        std::ptr::eq(account, *self.account)
    }

    pub(crate) fn heap(&self) -> Option<&dyn HeapControl> {
        self.monitor.as_ref()?.heap.as_deref()
    }

    pub(crate) fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    /// The limit of `level` as it was set, before the process's overhead is taken from it.
    pub(crate) fn nominal_limit(&self, level: &Account) -> usize {
        if self.is(level) { self.limit_bytes() } else { level.limit() }
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        let limit_bytes = self.limit_bytes();
        self.monitor.as_ref().map_or(limit_bytes, |monitor| monitor.capacity_bytes(limit_bytes))
    }

    /// Checks and stores a new limit. It takes effect when the arbiter is told that limits changed.
    pub(crate) fn set_limit(&self, limit: Size) -> Result<(), SettingsError> {
        let (setting, bytes) = match (&self.monitor, limit) {
            (Some(monitor), _) => {
                let SystemMemory { total_bytes, source, .. } = monitor.system();
                let (bytes, total) = (limit.of(total_bytes), Bytes(total_bytes));
                let problem = format_args!("of {limit} is more than the {total} of {source}");
                require(bytes <= total_bytes, "memory_limit", problem)?;
                ("memory_limit", bytes)
            }
            (None, Size::Bytes(_)) => ("budget", limit.of(0)),
            (None, Size::Percent(_)) => {
                let system = SystemMemory::read().map_err(SettingsError::System)?;
                ("budget", limit.of(system.total_bytes))
            }
        };
        require(bytes > 0, setting, "is zero")?;
        *self.setting.lock() = if self.monitor.is_some() { limit } else { bytes.into() };
        self.fit_limit();
        Ok(())
    }

    /// Fits the limit to the container as it was last read, and says whether that changed it.
    pub(crate) fn fit_limit(&self) -> bool {
        let setting = self.setting.lock();
        let bytes = self.monitor.as_ref().map_or(setting.of(0), |monitor| monitor.fit(*setting));
        self.claim.set(bytes);
        self.limit_bytes.swap(bytes, Relaxed) != bytes
    }

    /// How much lower than its setting the limit is, for what else the container holds.
    pub(crate) fn container_cut_bytes(&self) -> usize {
        let total_bytes = self.monitor.as_ref().map_or(0, |monitor| monitor.system().total_bytes);
        self.setting.lock().of(total_bytes).saturating_sub(self.limit_bytes())
    }

    /// Whether the process is near its limit, and memweir's bookkeeping for all tasks is a real cause.
    pub(crate) fn is_full_of_tasks(&self) -> bool {
        self.sample_if_due(0);
        let limit_bytes = self.limit_bytes();
        let bytes = || self.account.bookkeeping_bytes.load(Relaxed) + retired_bytes();
        self.stays(|monitor| {
            monitor.is_nearly_full(limit_bytes) && bytes() > margin_bytes(limit_bytes) / 2
        })
    }

    /// The same for the trackers of one task, whose account is `task`. It holds as soon as tasks are
    /// short of memory, or another would be cancelled first.
    pub(crate) fn is_full_of_trackers(&self, task: &Account) -> bool {
        let limit_bytes = self.limit_bytes();
        let is_short = || self.account.committed_bytes() > self.account.limit();
        task.bookkeeping_bytes.load(Relaxed) > limit_bytes / 8
            && self.stays(|monitor| monitor.is_nearly_full(limit_bytes) || is_short())
    }

    /// Whether `is_full` holds for the process, also once idle memory has been reclaimed.
    fn stays(&self, is_full: impl Fn(&ProcessMonitor) -> bool) -> bool {
        self.monitor.as_ref().filter(|monitor| is_full(monitor)).is_some_and(|monitor| {
            self.reclaim_idle(self.limit_bytes() / 16);
            is_full(monitor)
        })
    }

    /// The part of every safe point that keeps the root's limit fresh enough for `bytes` more.
    #[inline]
    pub(crate) fn sample_if_due(&self, bytes: usize) {
        if self.account.is_sample_due(bytes) {
            self.sample_now();
        }
    }

    #[cold]
    fn sample_now(&self) {
        match &self.monitor {
            Some(monitor) => untracked(|| monitor.refresh(self)),
            None => self.account.bytes_until_sample.store(isize::MAX, Relaxed),
        }
    }

    /// The reclaim steps that cost no task anything, cheapest first. Says whether they helped.
    ///
    /// It runs hosts' code, so no lock may be held. A new step also belongs in
    /// [`may_have_idle`](Self::may_have_idle), and in `Arbiter::ease_pressure` to run ahead of need.
    pub(crate) fn reclaim_idle(&self, missing_bytes: usize) -> bool {
        untracked(|| {
            let purge = || self.monitor.as_ref().map_or(0, |monitor| monitor.purge(self));
            let gained_bytes = purge();
            if gained_bytes >= missing_bytes {
                return true;
            }
            let released = self.caches.release(missing_bytes - gained_bytes);
            if released {
                // What the caches freed is resident until the heap returns it too.
                purge();
            }
            released
        })
    }

    /// Whether [`reclaim_idle`](Self::reclaim_idle) might free `bytes`. It runs no host code.
    pub(crate) fn may_have_idle(&self, bytes: usize) -> bool {
        let idle_bytes = self.monitor.as_ref().map_or(0, ProcessMonitor::idle_bytes);
        idle_bytes >= bytes || self.caches.any_registered()
    }

    /// Where a request of `scope` still does not fit once idle memory has been reclaimed for it. The
    /// caller has closed the leases.
    pub(crate) fn shortage_after_reclaim(
        &self,
        scope: &'static Account,
        bytes: usize,
        demand: Demand,
    ) -> Option<Shortage> {
        scope.shortage(bytes, demand)?;
        claim_frees();
        for _ in 0..RECLAIM_PASSES {
            let shortage = scope.shortage(bytes, demand)?;
            // No cache is worth losing for a request that can never fit.
            if !self.is(shortage.account) || bytes > self.limit_bytes() {
                return Some(shortage);
            }
            if !self.reclaim_idle(shortage.missing_bytes) {
                break;
            }
        }
        scope.shortage(bytes, demand)
    }
}
