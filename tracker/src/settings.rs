//! The settings of a [`MemoryManager`](crate::MemoryManager), and how sizes are written in them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::account::MAX_LIMIT_BYTES;
use crate::text::Bytes;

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

/// A number of bytes, or a share of what the setting is part of.
///
/// ```
/// use memweir_tracker::Size;
///
/// assert_eq!("512MiB".parse::<Size>()?, Size::Bytes(512 << 20));
/// assert_eq!("2 GB".parse::<Size>()?, Size::Bytes(2_000_000_000));
/// assert_eq!("80%".parse::<Size>()?.of(1000), 800);
/// assert!("120%".parse::<Size>().is_err());
/// # Ok::<(), memweir_tracker::SettingsError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    /// So many bytes.
    Bytes(usize),
    /// A percentage, from 0 to 100.
    Percent(f64),
}

impl Size {
    /// The size in bytes, where 100% is `whole_bytes`.
    pub fn of(self, whole_bytes: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (whole_bytes as f64 * percent / 100.0) as usize,
        }
        .min(MAX_LIMIT_BYTES)
    }
}

impl From<usize> for Size {
    fn from(bytes: usize) -> Self {
        Self::Bytes(bytes)
    }
}

impl FromStr for Size {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let size = match text.trim().strip_suffix('%') {
            Some(number) => (number.trim().parse().ok())
                .filter(|percent| (0.0..=100.0).contains(percent))
                .map(Self::Percent),
            None => (text.trim().parse::<bytesize::ByteSize>().ok())
                .and_then(|size| usize::try_from(size.as_u64()).ok())
                .map(Self::Bytes),
        };
        size.ok_or_else(|| SettingsError::NotASize(text.to_owned()))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => Bytes(bytes).fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Bytes(bytes) => bytes.serialize(serializer),
            Self::Percent(_) => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a size, like 1048576, \"512MiB\", \"2GB\" or \"80%\"")]
        enum Written {
            Number(usize),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(bytes) => Ok(Self::Bytes(bytes)),
            Written::Text(text) => text.parse().map_err(serde::de::Error::custom),
        }
    }
}

/// How much memory there is to share out, and how patiently.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemorySettings {
    /// The limit on the process's resident memory. A percentage is of the tightest cgroup limit,
    /// else of RAM. The default is 90%.
    pub memory_limit: Option<Size>,
    /// Instead of `memory_limit`: a limit on this runtime's own tasks. The process is not watched.
    pub budget: Option<Size>,
    /// Lets a task pass its own limit while the process has room. Off by default.
    pub overcommit: bool,
    /// Lets queries spill. On by default.
    pub spill: bool,
    /// How long a reservation waits without progress before a task is cancelled. 60 s by default.
    #[serde(with = "humantime_serde")]
    pub wait_timeout: Duration,
}

impl Default for MemorySettings {
    fn default() -> Self {
        Self {
            memory_limit: None,
            budget: None,
            overcommit: false,
            spill: true,
            wait_timeout: Duration::from_secs(60),
        }
    }
}
