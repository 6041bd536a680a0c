//! [`MemoryManager`]: puts the layers together, for one limit and the tasks that share it.

use std::fmt;
use std::sync::Arc;

use crate::account::untracked;
use crate::arbiter::{Arbiter, View};
use crate::collector::{self, Collector};
use crate::handle::{ManagerCore, TaskBuilder, WorkloadGroup};
use crate::heap_profile::{HeapProfile, ProfileMoment};
use crate::history::{History, Recorder};
use crate::os::{KernelProbe, Probe};
use crate::profile::OperatorProfile;
use crate::root::{Cache, CacheRegistration, HeapControl, Root};
use crate::settings::{GroupSettings, Settings, SettingsError, Size};
use crate::snapshot::{self, Snapshot, TaskSnapshot};
use crate::task::{Registry, TaskKind};

/// Shares out one limit among tasks, and runs the collector thread that guards it.
///
/// A process should have one that watches it, and may have any number with a budget. The thread
/// ends when the manager and all its tasks are gone.
#[derive(Clone)]
pub struct MemoryManager(pub(crate) Arc<ManagerCore>);

impl MemoryManager {
    /// Starts a manager. `heap` lets it reclaim the allocator's idle memory.
    pub fn new(
        settings: Settings,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> Result<Self, SettingsError> {
        untracked(|| {
            let probe: Option<Box<dyn Probe>> = match settings.budget {
                Some(_) => None,
                None => Some(Box::new(KernelProbe::open().map_err(SettingsError::System)?)),
            };
            // The manager keeps its settings, and the caller's may be charged to a task.
            let manager = Self::without_collector(settings.clone(), probe, heap)?;
            collector::spawn(&manager.0.arbiter, &manager.0.history)
                .map_err(SettingsError::System)?;
            Ok(manager)
        })
    }

    /// Starts a manager with default settings and a budget for its own tasks.
    pub fn with_budget(budget_bytes: usize) -> Result<Self, SettingsError> {
        Self::new(Settings { budget: Some(budget_bytes.into()), ..Default::default() }, None)
    }

    pub(crate) fn without_collector(
        settings: Settings,
        probe: Option<Box<dyn Probe>>,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> Result<Self, SettingsError> {
        settings.validate()?;
        let limit = settings.budget.or(settings.memory_limit).unwrap_or(Size::Percent(90.0));
        let history = Arc::new(Recorder::new());
        let arbiter = Arbiter::new(Root::new(probe, heap)?, settings.wait_timeout, history.clone());
        let manager = Self(Arc::new(ManagerCore { arbiter: Arc::new(arbiter), history, settings }));
        manager.set_limit(limit)?;
        Ok(manager)
    }

    fn root(&self) -> &Root {
        &self.0.arbiter.root
    }

    /// Runs `work` outside every task. A forked child gets the default, since it has none of the tasks.
    fn unless_forked<R: Default>(&self, work: impl FnOnce(&Arbiter) -> R) -> R {
        if self.0.arbiter.is_forked() { R::default() } else { untracked(|| work(&self.0.arbiter)) }
    }

    /// The settings that it was started with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Describes a new task. Its label appears in snapshots, events and its own errors.
    pub fn task(&self, kind: TaskKind, label: impl AsRef<str>) -> TaskBuilder {
        TaskBuilder::new(&self.0, kind, label.as_ref())
    }

    /// Creates a workload group. Groups' limits may add up to more than the runtime's.
    pub fn create_group(
        &self,
        name: impl AsRef<str>,
        settings: GroupSettings,
    ) -> Result<WorkloadGroup, SettingsError> {
        WorkloadGroup::new(&self.0, name.as_ref(), settings)
    }

    /// Registers a cache. Caches of lower `priority` are asked to shrink first.
    pub fn register_cache(&self, priority: i32, cache: Arc<dyn Cache>) -> CacheRegistration {
        self.root().caches.register(priority, cache)
    }

    /// The process limit, or the budget.
    pub fn limit_bytes(&self) -> usize {
        self.root().limit_bytes()
    }

    /// Changes the process limit, or the budget. A lower one acts at the tasks' next safe points.
    pub fn set_limit(&self, limit: impl Into<Size>) -> Result<(), SettingsError> {
        self.0.check_not_forked()?;
        untracked(|| self.root().set_limit(limit.into()))?;
        self.0.arbiter.limits_changed();
        Ok(())
    }

    /// What tasks can hold together: the limit, less the rest of the process and a margin.
    pub fn capacity_bytes(&self) -> usize {
        self.root().capacity_bytes()
    }

    /// The smallest process limit or budget under which tasks could now hold `bytes`.
    pub fn limit_needed_for(&self, bytes: usize) -> usize {
        self.root().monitor.as_ref().map_or(bytes, |monitor| monitor.limit_needed_for(bytes))
    }

    /// Bytes that all tasks use, leftovers included.
    pub fn used_bytes(&self) -> usize {
        self.root().account.used_bytes()
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.used_bytes().max(self.root().account.peak_bytes())
    }

    /// Does now what the collector's thread does at its next sample.
    pub fn collect(&self) {
        self.unless_forked(|arbiter| {
            let now = arbiter.now();
            Collector::new(&self.0.history, now).tick(arbiter, now);
        });
    }

    /// Takes the program's code out of resident memory, until each page is next touched.
    pub fn unload_code(&self) {
        self.unless_forked(|_| {
            let root = self.root();
            root.monitor.iter().for_each(|monitor| monitor.unload_code(root));
        });
    }

    /// Reads every figure. Tasks go on meanwhile, so the figures need not add up to the byte.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_of(|_| {})
    }

    /// A snapshot that lists only the tasks that `select` leaves in the list, in its order. Totals
    /// still cover all of them.
    ///
    /// Trackers are read afterwards, and only for those tasks, which makes this much the cheaper
    /// way to watch a few among thousands.
    pub fn snapshot_of(&self, select: impl FnOnce(&mut Vec<TaskSnapshot>)) -> Snapshot {
        self.unless_forked(|arbiter| snapshot::read(arbiter, &self.0.history, select))
    }

    /// What the operators of the running task with this id have done so far.
    pub fn operators(&self, task_id: u64) -> Vec<OperatorProfile> {
        let find = |view: View<'_>| view.registry().running.get(&task_id).cloned();
        self.unless_forked(|arbiter| {
            let task = arbiter.inspect(arbiter.now(), find);
            task.map_or_else(Vec::new, |task| task.operator_profiles())
        })
    }

    fn in_registry<R: Default>(&self, read: impl FnOnce(&Registry) -> R) -> R {
        self.unless_forked(|arbiter| arbiter.inspect(arbiter.now(), |view| read(view.registry())))
    }

    /// Samples the allocations of every task that has no switch of its own. Their call stacks need the
    /// `heap-profile` feature.
    pub fn set_heap_sampling(&self, is_on: bool) {
        self.unless_forked(|_| self.root().account.set_sampling(is_on));
    }

    /// What [`set_heap_sampling`](Self::set_heap_sampling) last set.
    pub fn is_heap_sampling(&self) -> bool {
        self.root().account.is_sampling()
    }

    /// Overrides the manager's switch for one task. Returns false if no such task is queued or running.
    pub fn set_task_heap_sampling(&self, task_id: u64, is_on: bool) -> bool {
        // Under the lock, or it could turn on a task that has just ended.
        self.in_registry(|registry| {
            registry.task(task_id).inspect(|task| task.account.set_sampling(is_on)).is_some()
        })
    }

    /// Whether this task is queued or running, and is being sampled.
    pub fn is_task_heap_sampling(&self, task_id: u64) -> bool {
        self.in_registry(|registry| {
            registry.task(task_id).is_some_and(|task| task.account.is_sampling())
        })
    }

    /// Which code holds the memory of a running or recently ended task, if it was sampled.
    pub fn heap_profile(&self, task_id: u64, moment: ProfileMoment) -> Option<HeapProfile> {
        let heap = self.in_registry(|registry| match registry.task(task_id) {
            Some(task) => task.heap().map(Arc::new),
            None => registry.ended_heaps.get(task_id),
        })?;
        untracked(|| heap.profile(moment))
    }

    /// Memory over the last hour, the last things done about it, and the last tasks that ended.
    pub fn history(&self) -> History {
        self.unless_forked(|arbiter| {
            // A task can see its cancellation before the arbiter has reported it and released its lock.
            arbiter.inspect(arbiter.now(), |_| ());
            self.0.history.read()
        })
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
