//! [`Runtime`]: one limit, spill storage, and the tasks that share them.

macro_rules! setters {
    ($($name:ident: $type:ty => $value:expr;)*) => {$(
        #[doc = concat!("Sets [`Settings::", stringify!($name), "`].")]
        pub fn $name(mut self, $name: $type) -> Self {
            self.settings.$name = $value;
            self
        }
    )*};
}

#[cfg(feature = "heap-profile")]
mod heap_profile;
#[cfg(feature = "spill")]
mod spill;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use memweir_tracker::{
    Cache, CacheRegistration, GroupSettings, History, MemoryManager, OperatorProfile, Printable,
    Settings, SettingsError, Size, Snapshot, TaskBuilder, TaskKind, TaskSnapshot, WorkloadGroup,
    hook, untracked,
};

/// Why a [`Runtime`] could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The program's global allocator is not memweir's, so no allocation would be counted.
    #[error(
        "memweir's allocator is not installed; add `#[global_allocator] static ALLOC: \
         memweir::TrackingAllocator = memweir::TrackingAllocator::new();` to the program, \
         or turn `manual_counting` on"
    )]
    HookMissing,
    /// A setting is out of range, or contradicts another.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// A setting of the named workload group is.
    #[error("group \"{}\": {cause}", Printable(name))]
    Group {
        /// The group's name.
        name: String,
        /// What is wrong.
        cause: SettingsError,
    },
    /// Spill storage cannot be used.
    #[cfg(feature = "spill")]
    #[error(transparent)]
    Spill(#[from] memweir_spill::SpillError),
}

/// The one object that a host builds. It is a cheap handle.
///
/// A process should have one runtime that watches it, and may have any number with a
/// [`budget`](RuntimeBuilder::budget).
#[derive(Clone, Debug)]
pub struct Runtime(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    manager: MemoryManager,
    #[cfg(feature = "spill")]
    store: Option<memweir_spill::SpillStore>,
    groups: BTreeMap<String, WorkloadGroup>,
}

impl Runtime {
    /// Starts from the default settings.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// Describes a query.
    pub fn query(&self, label: impl AsRef<str>) -> TaskBuilder {
        self.task(TaskKind::Query, label)
    }

    /// Describes a task of any kind. Its label appears in snapshots, events and its own errors.
    pub fn task(&self, kind: TaskKind, label: impl AsRef<str>) -> TaskBuilder {
        let builder = self.0.manager.task(kind, label);
        #[cfg(feature = "spill")]
        if let Some(store) = &self.0.store {
            return builder.spill_store(store.clone());
        }
        builder
    }

    /// The workload group that the settings gave this name.
    pub fn group(&self, name: &str) -> Option<&WorkloadGroup> {
        self.0.groups.get(name)
    }

    /// Registers a cache. Caches of lower `priority` are asked to shrink first.
    pub fn register_cache(&self, priority: i32, cache: Arc<dyn Cache>) -> CacheRegistration {
        self.0.manager.register_cache(priority, cache)
    }

    /// The process limit, or the budget.
    pub fn limit_bytes(&self) -> usize {
        self.0.manager.limit_bytes()
    }

    /// Changes the process limit, or the budget. A lower one acts at the tasks' next safe points.
    pub fn set_limit(&self, limit: impl Into<Size>) -> Result<(), SettingsError> {
        self.0.manager.set_limit(limit)
    }

    /// What tasks can hold together: the limit, less the rest of the process and a margin.
    pub fn capacity_bytes(&self) -> usize {
        self.0.manager.capacity_bytes()
    }

    /// The smallest limit under which tasks could now hold `bytes`.
    pub fn limit_needed_for(&self, bytes: usize) -> usize {
        self.0.manager.limit_needed_for(bytes)
    }

    /// Bytes that all tasks use, leftovers of ended ones included.
    pub fn used_bytes(&self) -> usize {
        self.0.manager.used_bytes()
    }

    /// The most that [`used_bytes`](Self::used_bytes) has been.
    pub fn peak_bytes(&self) -> usize {
        self.0.manager.peak_bytes()
    }

    /// Does now what the collector's thread does at its next sample, for example after a large
    /// allocation outside any task.
    pub fn collect(&self) {
        self.0.manager.collect();
    }

    /// Takes the program's code out of resident memory, which leaves more of the limit for tasks.
    ///
    /// Call it after a phase that will not run again, such as the start, or the planning of a
    /// program's only query. Each page comes back from the page cache when it is next touched. Room
    /// is kept for a quarter of them, and more than that at once can pass the limit.
    pub fn unload_code(&self) {
        self.0.manager.unload_code();
    }

    /// Who holds what, now.
    pub fn snapshot(&self) -> Snapshot {
        self.0.manager.snapshot()
    }

    /// A snapshot that lists only the tasks that `select` leaves in the list, in its order. Totals
    /// still cover all of them. Among thousands of tasks it is much the cheaper.
    pub fn snapshot_of(&self, select: impl FnOnce(&mut Vec<TaskSnapshot>)) -> Snapshot {
        self.0.manager.snapshot_of(select)
    }

    /// Each queued or running task, oldest first: its state, its memory and what it has spilled.
    pub fn active_tasks(&self) -> Vec<TaskSnapshot> {
        self.snapshot().tasks
    }

    /// What the operators of the running task with this id have done so far. It is empty for a task
    /// that has no stages, or has ended.
    pub fn operators(&self, task_id: u64) -> Vec<OperatorProfile> {
        self.0.manager.operators(task_id)
    }

    /// Memory over the last hour, the last things done about it, and the last tasks that ended.
    pub fn history(&self) -> History {
        self.0.manager.history()
    }

    /// Whether [`Settings::force_spill`] is on.
    pub fn forces_spill(&self) -> bool {
        self.0.manager.settings().force_spill
    }
}

/// Builds a [`Runtime`]. Each method sets the field of [`Settings`] that has its name.
#[derive(Debug, Default)]
#[must_use = "call `build`"]
pub struct RuntimeBuilder {
    settings: Settings,
    #[cfg(feature = "spill")]
    store: Option<memweir_spill::SpillStore>,
}

impl RuntimeBuilder {
    /// Replaces all settings, for example by those of a file.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    setters! {
        memory_limit: impl Into<Size> => Some(memory_limit.into());
        budget: impl Into<Size> => Some(budget.into());
        overcommit: bool => overcommit;
        wait_timeout: Duration => wait_timeout;
        chunk_cache: impl Into<Size> => chunk_cache.into();
        manual_counting: bool => manual_counting;
        spill: bool => spill;
        force_spill: bool => force_spill;
    }

    /// Adds to [`Settings::groups`].
    pub fn group(mut self, name: impl Into<String>, settings: GroupSettings) -> Self {
        self.settings.groups.insert(name.into(), settings);
        self
    }

    /// Checks the settings and the spill directories, and starts the collector and I/O threads.
    ///
    /// A directory in `spill_dirs` must be usable now. A default one is needed only when a task spills.
    pub fn build(self) -> Result<Runtime, BuildError> {
        untracked(|| {
            let settings = self.settings;
            settings.validate()?;
            if !cfg!(feature = "spill") && settings.spill && !settings.spill_dirs.is_empty() {
                let problem = "needs memweir's `spill` feature, which this program lacks".into();
                return Err(SettingsError::Invalid { setting: "spill_dirs", problem }.into());
            }
            // The store comes first, so that its threads are in the manager's first sample.
            #[cfg(feature = "spill")]
            let store = spill::open(&settings, self.store)?;
            let heap = memweir_alloc::heap_control(settings.chunk_cache);
            let manager = MemoryManager::new(settings, Some(heap))?;
            if !manager.settings().manual_counting && !hook::is_installed() {
                return Err(BuildError::HookMissing);
            }
            let groups = manager.settings().groups.iter().map(|(name, group)| {
                match manager.create_group(name, group.clone()) {
                    Ok(group) => Ok((name.clone(), group)),
                    Err(cause) => Err(BuildError::Group { name: name.clone(), cause }),
                }
            });
            let groups = groups.collect::<Result<_, _>>()?;
            Ok(Runtime(Arc::new(Parts {
                manager,
                #[cfg(feature = "spill")]
                store,
                groups,
            })))
        })
    }
}
