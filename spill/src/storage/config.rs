//! What a host can choose about spill storage.

use std::path::PathBuf;

use memweir_tracker::{Compression, IoChoice, Settings};

/// Settings for [`SpillStore::open`](super::SpillStore::open).
#[derive(Clone, Debug)]
pub struct SpillConfig {
    /// Where to spill. Writes are striped over all of them.
    ///
    /// When empty, the store takes the first that is writable and on disk of: the temporary
    /// directory, `/var/tmp`, the user's cache directory and the user's home. If none will do, it
    /// searches again when something spills.
    pub directories: Vec<PathBuf>,
    /// The most bytes on disk at one time, over all queries. `None` means 90% of the free space,
    /// which is measured again as queries spill.
    pub quota_bytes: Option<u64>,
    /// How to reach the disk.
    pub io: IoChoice,
    /// How to compress blocks.
    pub compression: Compression,
    /// Accepts directories in RAM (tmpfs, ramfs), where spilling frees no memory.
    pub allow_ram: bool,
    /// Encrypts every block with a random key that lives only in this process. On by default.
    /// Without it, a CRC-32 detects damage.
    pub encryption: bool,
}

impl Default for SpillConfig {
    fn default() -> Self {
        Self::from(&Settings::default())
    }
}

impl From<&Settings> for SpillConfig {
    fn from(settings: &Settings) -> Self {
        Self {
            directories: settings.spill_dirs.clone(),
            quota_bytes: settings.spill_quota.map(|quota| quota.of(0) as u64),
            io: settings.spill_io,
            compression: settings.spill_compression,
            encryption: settings.spill_encryption,
            allow_ram: settings.spill_to_ram,
        }
    }
}
