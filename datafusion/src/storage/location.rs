//! Finds where a session's disk manager spills.
//!
//! A `DiskManager` does not expose its mode. So it is probed: it is asked for a file, and the
//! folders that it creates show the mode.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use datafusion::common::Result;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use memweir::spill::SpillStore;
use memweir::{Lock, Runtime, untracked};

/// The prefix of the folder that a disk manager creates in each configured directory.
const OWN_FOLDER_PREFIX: &str = "datafusion-";

#[derive(Clone, Debug)]
pub(crate) enum SpillLocation {
    /// The session configures nothing, so the runtime's settings apply.
    Runtime,
    /// The session's own directories.
    Store(SpillStore),
    /// The host's `TempFileFactory`, which only DataFusion's operators can write to.
    Factory,
    /// Spilling is impossible, for this reason.
    Nowhere(Arc<str>),
}

/// Caches the location of the session's latest disk manager. `SET` replaces the manager.
#[derive(Debug)]
pub(crate) struct SpillLocator {
    runtime: Runtime,
    last: Lock<(Weak<DiskManager>, SpillLocation)>,
}

impl SpillLocator {
    /// Also returns the manager that the session should use from now on.
    ///
    /// The probe's folder lasts as long as its manager, and would survive a kill. So a manager that
    /// `is_private` to this session is replaced by an unprobed copy.
    pub(crate) fn new(
        runtime: &Runtime,
        manager: &Arc<DiskManager>,
        is_private: bool,
    ) -> (Self, Arc<DiskManager>) {
        let last = Lock::new((Weak::new(), SpillLocation::Runtime));
        let locator = Self { runtime: runtime.clone(), last };
        locator.location_of(manager);
        let is_replaced = is_private && !manager.temp_dir_paths().is_empty();
        let Some(copy) = is_replaced.then(|| unprobed_copy(manager).ok()).flatten() else {
            return (locator, Arc::clone(manager));
        };
        if locator.last.lock().0.strong_count() > 0 {
            locator.last.lock().0 = Arc::downgrade(&copy);
        }
        (locator, copy)
    }

    pub(crate) fn location_of(&self, manager: &Arc<DiskManager>) -> SpillLocation {
        let (known, location) = &mut *self.last.lock();
        if known.as_ptr() != Arc::as_ptr(manager) {
            match untracked(|| self.probe(manager)) {
                Ok(found) => (*known, *location) = (Arc::downgrade(manager), found),
                // A failure is not cached, since the directory may become usable.
                Err(cause) => {
                    let why = format!("the session's directories cannot be used: {cause}");
                    return SpillLocation::Nowhere(why.into());
                }
            }
        }
        location.clone()
    }

    fn probe(&self, manager: &Arc<DiskManager>) -> Result<SpillLocation, String> {
        if self.runtime.spill_store().is_none() {
            return Ok(SpillLocation::Runtime);
        }
        if !manager.tmp_files_enabled() {
            return Ok(SpillLocation::Nowhere("the session's DiskManager is disabled".into()));
        }
        if manager.temp_dir_paths().is_empty()
            && let Err(error) = manager.create_tmp_file("memweir")
        {
            // A manager in its default mode fails where the temporary directory is read-only.
            let (cause, default_folder) = (error.to_string(), env::temp_dir().join(".tmp"));
            let is_default = cause.contains(&*default_folder.to_string_lossy());
            return if is_default { Ok(SpillLocation::Runtime) } else { Err(cause) };
        }
        if manager.temp_dir_paths().is_empty() {
            return Ok(SpillLocation::Factory);
        }
        match &own_directories(manager)[..] {
            [] => Ok(SpillLocation::Runtime),
            own => (self.runtime.spill_store_in(own))
                .map(SpillLocation::Store)
                .map_err(|error| error.to_string()),
        }
    }
}

/// The configured directories of a manager that has been probed.
fn own_directories(manager: &DiskManager) -> Vec<PathBuf> {
    let is_own = |folder: &&PathBuf| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(OWN_FOLDER_PREFIX))
    };
    let folders = manager.temp_dir_paths();
    folders.iter().filter(is_own).filter_map(|own| own.parent()).map(Path::to_owned).collect()
}

/// A new manager with the settings of `manager`, which has been probed.
fn unprobed_copy(manager: &DiskManager) -> Result<Arc<DiskManager>> {
    let mode = match own_directories(manager) {
        own if own.is_empty() => DiskManagerMode::OsTmpDirectory,
        own => DiskManagerMode::Directories(own),
    };
    disk_manager_in_mode(manager, mode)
}

/// A new manager in `mode`, with the other settings of `manager`.
pub(crate) fn disk_manager_in_mode(
    manager: &DiskManager,
    mode: DiskManagerMode,
) -> Result<Arc<DiskManager>> {
    let builder = DiskManager::builder()
        .with_mode(mode)
        .with_max_temp_directory_size(manager.max_temp_directory_size())
        .with_max_spill_merge_fan_in(manager.max_spill_merge_fan_in());
    builder.build().map(Arc::new)
}
