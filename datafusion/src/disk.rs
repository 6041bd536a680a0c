//! Where a session's disk manager says that its queries spill.
//!
//! A `DiskManager` does not tell its mode. It is asked for a file, and what it made for that shows it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use datafusion::common::Result;
use datafusion::execution::disk_manager::{DiskManager, DiskManagerMode};
use memweir::spill::SpillStore;
use memweir::{Lock, Runtime, untracked};

/// Starts the name of the folder that a manager makes in each directory that it was given.
const OWN_FOLDER_PREFIX: &str = "datafusion-";

#[derive(Clone, Debug)]
pub(crate) enum SpillPlace {
    /// The session has no wish, so the runtime's settings hold.
    Runtime,
    /// The session's own directories.
    Store(SpillStore),
    /// The host's `TempFileFactory`, which only DataFusion's operators can write to.
    Factory,
    /// With the reason.
    Nowhere(Arc<str>),
}

/// Remembers the place of the last manager, which `SET` replaces.
#[derive(Debug)]
pub(crate) struct SessionDisk {
    runtime: Runtime,
    last: Lock<(Weak<DiskManager>, SpillPlace)>,
}

impl SessionDisk {
    /// Returns it with the manager to use from now on. The folder that asking made lasts as long as
    /// the manager, and would outlast a kill, so one that `is_private` is replaced by its like.
    pub(crate) fn new(
        runtime: &Runtime,
        manager: &Arc<DiskManager>,
        is_private: bool,
    ) -> (Self, Arc<DiskManager>) {
        let last = Lock::new((Weak::new(), SpillPlace::Runtime));
        let disk = Self { runtime: runtime.clone(), last };
        disk.place_of(manager);
        let is_replaced = is_private && !manager.temp_dir_paths().is_empty();
        let Some(unasked) = is_replaced.then(|| like(manager).ok()).flatten() else {
            return (disk, Arc::clone(manager));
        };
        if disk.last.lock().0.strong_count() > 0 {
            disk.last.lock().0 = Arc::downgrade(&unasked);
        }
        (disk, unasked)
    }

    pub(crate) fn place_of(&self, manager: &Arc<DiskManager>) -> SpillPlace {
        let (known, place) = &mut *self.last.lock();
        if known.as_ptr() != Arc::as_ptr(manager) {
            match untracked(|| self.find(manager)) {
                Ok(found) => (*known, *place) = (Arc::downgrade(manager), found),
                // It is not remembered, since the directory may be mended.
                Err(cause) => {
                    let why = format!("the session's directories cannot be used: {cause}");
                    return SpillPlace::Nowhere(why.into());
                }
            }
        }
        place.clone()
    }

    fn find(&self, manager: &Arc<DiskManager>) -> Result<SpillPlace, String> {
        if self.runtime.spill_store().is_none() {
            return Ok(SpillPlace::Runtime);
        }
        if !manager.tmp_files_enabled() {
            return Ok(SpillPlace::Nowhere("the session's DiskManager is disabled".into()));
        }
        if manager.temp_dir_paths().is_empty()
            && let Err(error) = manager.create_tmp_file("memweir")
        {
            // A manager in its default mode fails where the temporary directory is read-only.
            let (cause, default_folder) = (error.to_string(), env::temp_dir().join(".tmp"));
            let is_default = cause.contains(&*default_folder.to_string_lossy());
            return if is_default { Ok(SpillPlace::Runtime) } else { Err(cause) };
        }
        if manager.temp_dir_paths().is_empty() {
            return Ok(SpillPlace::Factory);
        }
        match &own_directories(manager)[..] {
            [] => Ok(SpillPlace::Runtime),
            own => (self.runtime.spill_store_in(own))
                .map(SpillPlace::Store)
                .map_err(|error| error.to_string()),
        }
    }
}

/// The directories that a manager was given, once it has made a file.
fn own_directories(manager: &DiskManager) -> Vec<PathBuf> {
    let is_own = |folder: &&PathBuf| {
        folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(OWN_FOLDER_PREFIX))
    };
    let folders = manager.temp_dir_paths();
    folders.iter().filter(is_own).filter_map(|own| own.parent()).map(Path::to_owned).collect()
}

/// A new manager with the settings of one that has made a file in a directory.
fn like(manager: &DiskManager) -> Result<Arc<DiskManager>> {
    let mode = match own_directories(manager) {
        own if own.is_empty() => DiskManagerMode::OsTmpDirectory,
        own => DiskManagerMode::Directories(own),
    };
    with_mode(manager, mode)
}

/// A new manager in `mode`, with the other settings of `manager`.
pub(crate) fn with_mode(manager: &DiskManager, mode: DiskManagerMode) -> Result<Arc<DiskManager>> {
    let builder = DiskManager::builder()
        .with_mode(mode)
        .with_max_temp_directory_size(manager.max_temp_directory_size())
        .with_max_spill_merge_fan_in(manager.max_spill_merge_fan_in());
    builder.build().map(Arc::new)
}
