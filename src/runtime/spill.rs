//! A runtime's spill storage.

use std::path::PathBuf;

use memweir_spill::{SpillConfig, SpillError, SpillStore};
use memweir_tracker::{Compression, IoChoice, Settings, Size};

use super::{Runtime, RuntimeBuilder};

/// The store that the host has `given`, or else one by the settings. `None` if `spill` is off.
pub(super) fn open(
    settings: &Settings,
    given: Option<SpillStore>,
) -> Result<Option<SpillStore>, SpillError> {
    let open = || given.map_or_else(|| SpillStore::open(SpillConfig::from(settings)), Ok);
    settings.spill.then(open).transpose()
}

impl Runtime {
    /// Where tasks spill by default. `None` if `spill` is off.
    ///
    /// On a host with no usable default directory, it has no [directories](SpillStore::directories)
    /// until a spill finds one.
    pub fn spill_store(&self) -> Option<&SpillStore> {
        self.0.store.as_ref()
    }

    /// A store in other `directories`, with this runtime's spill settings, for
    /// [`TaskBuilder::spill_store`](crate::TaskBuilder::spill_store). With no directories, it is the runtime's own.
    ///
    /// The same directories give the same store, which closes with its last handle. All stores
    /// share the runtime's I/O threads and its `spill_quota`.
    ///
    /// Fails if `spill` is off, or if a directory is missing, unwritable or in RAM.
    pub fn spill_store_in(&self, directories: &[PathBuf]) -> Result<SpillStore, SpillError> {
        self.spill_store().ok_or(SpillError::Disabled)?.sibling_in(directories)
    }
}

impl RuntimeBuilder {
    setters! {
        spill_dirs: impl IntoIterator<Item: Into<PathBuf>> => spill_dirs.into_iter().map(Into::into).collect();
        spill_quota: impl Into<Size> => Some(spill_quota.into());
        spill_io: IoChoice => spill_io;
        spill_compression: Compression => spill_compression;
        spill_encryption: bool => spill_encryption;
        spill_to_ram: bool => spill_to_ram;
    }

    /// Spills to a store that is open already, such as one with injected faults, whatever the
    /// `spill_` settings say.
    pub fn spill_store(self, store: SpillStore) -> Self {
        Self { store: Some(store), ..self }
    }
}
