//! Everything that a [`Runtime`](crate::Runtime) can be told, in a form that loads from a file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use memweir_spill::{Compression, IoChoice, SpillConfig};
use memweir_tracker::{GroupSettings, MemorySettings, SettingsError, Size};
use serde::{Deserialize, Serialize};

/// The settings of a runtime. Each has a method of the same name on
/// [`RuntimeBuilder`](crate::RuntimeBuilder).
///
/// They load through serde, from any format. An unknown name is refused, and sizes may be written
/// as `1048576`, `"512MiB"`, `"2GB"` or `"80%"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Settings {
    /// The limit on the process's resident memory. A percentage is of the tightest cgroup limit,
    /// else of RAM. The default is 90%.
    pub memory_limit: Option<Size>,
    /// Instead of `memory_limit`: a limit on this runtime's own tasks. The process is not watched,
    /// so several such runtimes can run side by side, as in a host's tests.
    pub budget: Option<Size>,
    /// Lets a task pass its own limit while the process has room. Off by default.
    pub overcommit: bool,
    /// How long a reservation waits without progress before a task is cancelled. 60 s by default.
    #[serde(with = "humantime_serde")]
    pub wait_timeout: Duration,
    /// The most that the chunk cache keeps. A percentage is of `memory_limit`; 5% by default.
    pub chunk_cache: Size,
    /// Runs without the tracking allocator. Only what is counted by hand, and `Allocator` blocks of
    /// 4 KiB and more, are then charged to tasks.
    pub manual_counting: bool,
    /// Lets queries spill. On by default.
    pub spill: bool,
    /// Revokes every operator after each input batch, for tests.
    pub force_spill: bool,
    /// Where to spill. The default is a temporary directory that is on disk.
    pub spill_dirs: Vec<PathBuf>,
    /// The most spill data that all tasks may have on disk. The default is 90% of the free space.
    pub spill_quota: Option<Size>,
    /// `auto` uses io_uring where the host allows it; `threads` never does.
    pub spill_io: IoChoice,
    /// How blocks are compressed. The default is `none`.
    pub spill_compression: Compression,
    /// Encrypts spill data with a random key that lives only in this process. On by default.
    pub spill_encryption: bool,
    /// Accepts a spill directory that is in RAM.
    pub spill_to_ram: bool,
    /// Workload groups, by name.
    pub groups: BTreeMap<String, GroupSettings>,
}

impl Default for Settings {
    fn default() -> Self {
        let MemorySettings { memory_limit, budget, overcommit, spill, wait_timeout } =
            MemorySettings::default();
        let SpillConfig { directories, io, compression, encryption, allow_ram, .. } =
            SpillConfig::default();
        Self {
            memory_limit,
            budget,
            overcommit,
            wait_timeout,
            chunk_cache: Size::Percent(5.0),
            manual_counting: false,
            spill,
            force_spill: false,
            spill_dirs: directories,
            spill_quota: None,
            spill_io: io,
            spill_compression: compression,
            spill_encryption: encryption,
            spill_to_ram: allow_ram,
            groups: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub(crate) fn memory(&self) -> MemorySettings {
        let Self { memory_limit, budget, overcommit, spill, wait_timeout, .. } = *self;
        MemorySettings { memory_limit, budget, overcommit, spill, wait_timeout }
    }

    /// `None` if nothing may spill.
    pub(crate) fn storage(&self) -> Result<Option<SpillConfig>, SettingsError> {
        let refuse = |setting, problem: &str| {
            Err(SettingsError::Invalid { setting, problem: problem.to_owned() })
        };
        if self.force_spill && !self.spill {
            return refuse("force_spill", "cannot be on while `spill` is off");
        }
        let quota_bytes = match self.spill_quota {
            Some(Size::Percent(_)) => {
                return refuse("spill_quota", "must be a number of bytes, not a percentage");
            }
            quota => quota.map(|quota| quota.of(0) as u64),
        };
        Ok(self.spill.then(|| SpillConfig {
            directories: self.spill_dirs.clone(),
            quota_bytes,
            io: self.spill_io,
            compression: self.spill_compression,
            encryption: self.spill_encryption,
            allow_ram: self.spill_to_ram,
        }))
    }
}
