//! Everything that a runtime can be told. Each crate reads the fields that concern it.

mod group;
mod size;
mod spill;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub use group::{GroupSettings, SlotPolicy};
use serde::{Deserialize, Serialize};
pub use size::Size;
pub use spill::{Compression, IoChoice};

/// The settings of a runtime. Each has a method of the same name on its builder.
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
    /// `auto` uses the page cache while memory is spare; `direct` and `threads` bypass it.
    pub spill_io: IoChoice,
    /// How blocks are compressed. The default, `auto`, does so only while the disk is too slow.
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
        Self {
            memory_limit: None,
            budget: None,
            overcommit: false,
            wait_timeout: Duration::from_secs(60),
            chunk_cache: Size::Percent(5.0),
            manual_counting: false,
            spill: true,
            force_spill: false,
            spill_dirs: Vec::new(),
            spill_quota: None,
            spill_io: IoChoice::default(),
            spill_compression: Compression::default(),
            spill_encryption: true,
            spill_to_ram: false,
            groups: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// Refuses settings that contradict each other. Sizes are checked where they are applied.
    pub fn validate(&self) -> Result<(), SettingsError> {
        let one_limit = self.budget.is_none() || self.memory_limit.is_none();
        require(one_limit, "budget", "cannot be set together with `memory_limit`")?;
        require(!self.wait_timeout.is_zero(), "wait_timeout", "is zero")?;
        require(
            self.spill || !self.force_spill,
            "force_spill",
            "cannot be on while `spill` is off",
        )?;
        let is_bytes = !matches!(self.spill_quota, Some(Size::Percent(_)));
        require(is_bytes, "spill_quota", "must be a number of bytes, not a percentage")
    }
}

/// A setting that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// The text is not a size.
    #[error("{0:?} is not a size; write one like 512MiB, 2GB or 80%")]
    NotASize(String),
    /// The setting is out of range, or contradicts another.
    #[error("`{setting}` {problem}")]
    Invalid {
        /// The setting's name.
        setting: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// The kernel's figures could not be read, or the collector's thread could not be started.
    #[error("cannot watch this process's memory: {0}")]
    System(#[source] std::io::Error),
    /// The runtime is the parent process's.
    #[error(
        "this process was forked after its runtime was built; build a new runtime in the child"
    )]
    Forked,
}

/// Refuses `setting` unless `holds`.
pub(crate) fn require(
    holds: bool,
    setting: &'static str,
    problem: impl fmt::Display,
) -> Result<(), SettingsError> {
    holds
        .then_some(())
        .ok_or_else(|| SettingsError::Invalid { setting, problem: problem.to_string() })
}
