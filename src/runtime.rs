//! [`Runtime`]: one limit, one spill store, and the tasks that share them.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use memweir_spill::{Compression, IoChoice, SpillError, SpillStore};
use memweir_tracker::{
    Cache, CacheRegistration, GroupSettings, MemoryManager, Printable, SettingsError, Size,
    Snapshot, TaskKind, WorkloadGroup, untracked,
};

use crate::settings::Settings;
use crate::task_builder::TaskBuilder;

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
    #[error(transparent)]
    Spill(#[from] SpillError),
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
    store: Option<SpillStore>,
    groups: BTreeMap<String, WorkloadGroup>,
    force_spill: bool,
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

    /// Describes a task of any kind. Its label appears in snapshots, errors and events.
    pub fn task(&self, kind: TaskKind, label: impl AsRef<str>) -> TaskBuilder {
        TaskBuilder::new(self.0.manager.task(kind, label), self.0.store.clone(), self.0.force_spill)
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

    /// Who holds what, now.
    pub fn snapshot(&self) -> Snapshot {
        self.0.manager.snapshot()
    }

    /// Where tasks spill. `None` if `spill` is off.
    pub fn spill_store(&self) -> Option<&SpillStore> {
        self.0.store.as_ref()
    }
}

/// Builds a [`Runtime`]. Each method sets the field of [`Settings`] that has its name.
#[derive(Debug, Default)]
#[must_use = "call `build`"]
pub struct RuntimeBuilder {
    settings: Settings,
    store: Option<SpillStore>,
}

macro_rules! setters {
    ($($name:ident: $type:ty => $value:expr;)*) => {$(
        #[doc = concat!("Sets [`Settings::", stringify!($name), "`].")]
        pub fn $name(mut self, $name: $type) -> Self {
            self.settings.$name = $value;
            self
        }
    )*};
}

impl RuntimeBuilder {
    /// Replaces all settings, for example by those of a file.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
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
        spill_dirs: impl IntoIterator<Item: Into<PathBuf>> => spill_dirs.into_iter().map(Into::into).collect();
        spill_quota: impl Into<Size> => Some(spill_quota.into());
        spill_io: IoChoice => spill_io;
        spill_compression: Compression => spill_compression;
        spill_to_ram: bool => spill_to_ram;
    }

    /// Adds to [`Settings::groups`].
    pub fn group(mut self, name: impl Into<String>, settings: GroupSettings) -> Self {
        self.settings.groups.insert(name.into(), settings);
        self
    }

    /// Spills to a store that is open already, such as one with injected faults, whatever the
    /// `spill_` settings say.
    pub fn spill_store(self, store: SpillStore) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Checks the settings and the spill directories, and starts the collector and I/O threads.
    pub fn build(self) -> Result<Runtime, BuildError> {
        untracked(|| {
            let Self { settings, store } = self;
            // The store comes first, so that its threads are in the manager's first sample.
            let store = settings
                .storage()?
                .map(|config| store.map_or_else(|| SpillStore::open(config), Ok))
                .transpose()?;
            let manager = MemoryManager::new(
                settings.memory(),
                Some(memweir_alloc::heap_control(settings.chunk_cache)),
            )?;
            if !settings.manual_counting && !hook_counts(&manager) {
                return Err(BuildError::HookMissing);
            }
            let groups = settings.groups.into_iter().map(|(name, group)| {
                match manager.create_group(&name, group) {
                    Ok(group) => Ok((name, group)),
                    Err(cause) => Err(BuildError::Group { name, cause }),
                }
            });
            let groups = groups.collect::<Result<_, _>>()?;
            Ok(Runtime(Arc::new(Parts {
                manager,
                store,
                groups,
                force_spill: settings.force_spill,
            })))
        })
    }
}

/// Allocates in a scope, and sees whether that was counted.
fn hook_counts(manager: &MemoryManager) -> bool {
    manager.task(TaskKind::Global, "hook check").start().is_ok_and(|check| {
        let _block = check.in_scope(|| black_box(Box::new(0u8)));
        check.used_bytes() > 0
    })
}
