//! [`MemoryManager`]: one limit, and the tasks that share it.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use crate::account::{AccountPin, UNLIMITED};
use crate::arbiter::{self, State};
use crate::cache::{Caches, HeapControl};
use crate::collector;
use crate::effects::Effects;
use crate::history::SpillTotals;
use crate::process::{KernelProbe, Probe, SystemMemory, Watch};
use crate::scope::untracked;
use crate::settings::{MemorySettings, SettingsError, Size, require};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::text::Bytes;

/// Shares out one limit among tasks, and runs the collector thread that guards it.
///
/// A process should have one that watches it, and may have any number with a budget. The thread
/// ends when the manager and all its tasks are gone.
#[derive(Clone)]
pub struct MemoryManager {
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) root: AccountPin,
    pub(crate) settings: MemorySettings,
    /// `None` with a budget.
    pub(crate) watch: Option<Watch>,
    pub(crate) caches: Caches,
    pub(crate) state: Mutex<State>,
    pub(crate) spilled: Arc<SpillTotals>,
    /// Some waiter depends on memory being freed.
    pub(crate) contended: AtomicBool,
    pub(crate) collector: OnceLock<Thread>,
    limit_bytes: AtomicUsize,
    next_id: AtomicU64,
}

impl MemoryManager {
    /// Starts a manager. `heap` lets it give back the allocator's idle memory.
    pub fn new(
        settings: MemorySettings,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> Result<Self, SettingsError> {
        untracked(|| {
            let probe: Option<Box<dyn Probe>> = match settings.budget {
                Some(_) => None,
                None => Some(Box::new(KernelProbe::open().map_err(SettingsError::System)?)),
            };
            let manager = Self::without_collector(settings, probe, heap)?;
            collector::spawn(&manager.shared).map_err(SettingsError::System)?;
            Ok(manager)
        })
    }

    /// Starts a manager with default settings and a budget for its own tasks.
    pub fn with_budget(budget_bytes: usize) -> Result<Self, SettingsError> {
        Self::new(MemorySettings { budget: Some(budget_bytes.into()), ..Default::default() }, None)
    }

    pub(crate) fn without_collector(
        settings: MemorySettings,
        probe: Option<Box<dyn Probe>>,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> Result<Self, SettingsError> {
        let one_limit = settings.budget.is_none() || settings.memory_limit.is_none();
        require(one_limit, "budget", "cannot be set together with `memory_limit`")?;
        require(!settings.wait_timeout.is_zero(), "wait_timeout", "is zero")?;
        let limit = settings.budget.or(settings.memory_limit).unwrap_or(Size::Percent(90.0));
        let shared = Shared {
            root: AccountPin::open(None),
            settings,
            watch: probe.map(|probe| Watch::new(probe, heap)),
            caches: Caches::default(),
            state: Mutex::default(),
            spilled: Arc::default(),
            contended: AtomicBool::new(false),
            collector: OnceLock::new(),
            limit_bytes: AtomicUsize::new(UNLIMITED),
            next_id: AtomicU64::new(1),
        };
        let manager = Self { shared: Arc::new(shared) };
        manager.set_limit(limit)?;
        Ok(manager)
    }

    /// The process limit, or the budget.
    pub fn limit_bytes(&self) -> usize {
        self.shared.limit_bytes()
    }

    /// What tasks can hold together: the limit, less the rest of the process and a margin.
    pub fn capacity_bytes(&self) -> usize {
        self.shared.capacity_bytes()
    }

    /// The smallest process limit or budget under which tasks could now hold `bytes`.
    pub fn limit_needed_for(&self, bytes: usize) -> usize {
        self.shared.watch.as_ref().map_or(bytes, |watch| watch.limit_needed_for(bytes))
    }

    /// Bytes that all tasks use, leftovers included.
    pub fn used_bytes(&self) -> usize {
        self.shared.root.used_bytes()
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.used_bytes().max(self.shared.root.peak_bytes())
    }

    /// Does now what the collector's thread does at its next sample.
    pub fn collect(&self) {
        let now = std::time::Instant::now();
        untracked(|| collector::Collector::new(now).tick(&self.shared, now));
    }

    /// Changes the process limit, or the budget. A lower one acts at the tasks' next safe points.
    pub fn set_limit(&self, limit: impl Into<Size>) -> Result<(), SettingsError> {
        let limit = limit.into();
        let limit_bytes = untracked(|| match (&self.shared.watch, limit) {
            (Some(watch), _) => {
                let SystemMemory { total_bytes, source, .. } = watch.system();
                let bytes = limit.of(*total_bytes);
                let total = Bytes(*total_bytes);
                let problem = format_args!("of {limit} is more than the {total} of {source}");
                require(bytes <= *total_bytes, "memory_limit", problem)?;
                require(bytes > 0, "memory_limit", "is zero").map(|()| bytes)
            }
            (None, _) => {
                let bytes = match limit {
                    Size::Bytes(_) => limit.of(0),
                    Size::Percent(_) => {
                        limit.of(SystemMemory::read().map_err(SettingsError::System)?.total_bytes)
                    }
                };
                require(bytes > 0, "budget", "is zero").map(|()| bytes)
            }
        })?;
        self.shared.limit_bytes.store(limit_bytes, Relaxed);
        self.shared.limits_changed();
        Ok(())
    }
}

impl Shared {
    pub(crate) fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    pub(crate) fn capacity_bytes(&self) -> usize {
        let limit_bytes = self.limit_bytes();
        self.watch.as_ref().map_or(limit_bytes, |watch| watch.capacity_bytes(limit_bytes))
    }

    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Runs `change` under the lock and outside any task's scope, then carries out its effects.
    pub(crate) fn decide<R>(&self, change: impl FnOnce(&mut State, &mut Effects) -> R) -> R {
        untracked(|| {
            let mut effects = Effects::default();
            let mut state = self.state.lock();
            let result = change(&mut state, &mut effects);
            effects.note_in(&mut state.history);
            drop(state);
            effects.carry_out();
            result
        })
    }

    /// Brings every threshold in line with the limits as they are now set.
    pub(crate) fn limits_changed(&self) {
        self.decide(|state, _| {
            let limit_bytes = self.limit_bytes();
            if self.watch.is_none() {
                self.root.limit_bytes.store(limit_bytes, Relaxed);
                self.root.pressure_bytes.store(arbiter::pressure_bytes(limit_bytes), Relaxed);
            }
            state.registry.resize(limit_bytes);
        });
        if let Some(watch) = &self.watch {
            untracked(|| watch.limit_changed(self));
        }
        self.arbitrate();
    }

    pub(crate) fn wake_collector(&self) {
        if let Some(collector) = self.collector.get() {
            collector.unpark();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.wake_collector();
    }
}

impl fmt::Debug for MemoryManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryManager")
            .field("limit_bytes", &self.limit_bytes())
            .field("used_bytes", &self.used_bytes())
            .finish()
    }
}
