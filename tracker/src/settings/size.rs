//! How a size is written in a setting.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::SettingsError;
use crate::account::MAX_LIMIT_BYTES;
use crate::text::Bytes;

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
