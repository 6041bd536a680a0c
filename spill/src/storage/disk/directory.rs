//! Choosing and checking spill directories.
//!
//! A directory is checked by creating a file in it, since permission bits say nothing of
//! read-only mounts or security modules. The same file shows whether direct I/O works.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{env, io};

use crate::os;
use crate::storage::faults::SpillFaults;
use crate::storage::{PAGE_BYTES, SpillError};

/// Room for a step of preallocation, and for what is written until the next measurement.
const NEARLY_FULL_BYTES: u64 = 128 << 20;

/// A directory that passed its checks, with what they found.
#[derive(Clone)]
pub(crate) struct Directory {
    /// Absolute, so that the host may change its working directory.
    pub path: Arc<Path>,
    /// 90% of the space that was free.
    pub usable_bytes: u64,
    /// The same, as the default quota last measured it. It only guides a choice.
    measured_bytes: Arc<AtomicU64>,
    pub in_ram: bool,
    pub allows_direct: bool,
    pub device: u64,
}

/// Checks `paths`, or finds the default directory if there are none.
pub(crate) fn check_directories(
    paths: &[PathBuf],
    allow_ram: bool,
    faults: &SpillFaults,
) -> Result<Vec<Directory>, SpillError> {
    if paths.is_empty() {
        let places = faults.default_directories().unwrap_or_else(usual_places);
        return Ok(vec![first_fit(&places, allow_ram)?]);
    }
    paths.iter().map(|path| Directory::check(path, allow_ram)).collect()
}

/// The default quota for `directories`: 90% of their free space and of the `own_bytes` that spill
/// files have there. Each file system counts once, and with its first figure if it gives none now.
pub(crate) fn usable_bytes(directories: &[Directory], own_bytes: u64, faults: &SpillFaults) -> u64 {
    let mut devices = HashMap::new();
    for directory in directories {
        let bytes = devices.entry(directory.device).or_insert_with(|| {
            let found = faults.free_bytes().or_else(|| os::free_bytes(&directory.path).ok());
            found.map_or(directory.usable_bytes, usable_part)
        });
        directory.measured_bytes.store(*bytes, Relaxed);
    }
    devices.into_values().fold(usable_part(own_bytes), u64::saturating_add)
}

fn usable_part(free_bytes: u64) -> u64 {
    free_bytes / 10 * 9
}

fn usual_places() -> Vec<PathBuf> {
    let home = env::home_dir();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(home.as_ref()?.join(".cache")));
    [Some(env::temp_dir()), Some("/var/tmp".into()), cache, home].into_iter().flatten().collect()
}

/// The first usable place on disk. One in RAM is the last resort, even when it is allowed.
fn first_fit(places: &[PathBuf], allow_ram: bool) -> Result<Directory, SpillError> {
    let mut in_ram = None;
    let mut refusals = Vec::new();
    for place in places {
        let why = match Directory::check(place, true) {
            Ok(directory) if !directory.in_ram => return Ok(directory),
            Ok(directory) => {
                in_ram.get_or_insert(directory);
                "in RAM".to_owned()
            }
            Err(SpillError::DirectoryUnwritable { cause, .. }) => cause.kind().to_string(),
            Err(SpillError::DiskFull { .. }) => "the disk is full".to_owned(),
            Err(SpillError::DirectoryMissing { .. }) => "missing".to_owned(),
            // A lack of descriptors would fail every other place too.
            Err(error) => return Err(error),
        };
        refusals.push(format!("{}: {why}", place.display()));
    }
    in_ram
        .filter(|_| allow_ram)
        .ok_or_else(|| SpillError::NoDirectory { tried: refusals.join(", ").into() })
}

impl Directory {
    pub(super) fn is_nearly_full(&self) -> bool {
        self.measured_bytes.load(Relaxed) < NEARLY_FULL_BYTES
    }

    fn check(path: &Path, allow_ram: bool) -> Result<Self, SpillError> {
        let directory = Arc::from(path);
        match Self::inspect(path) {
            Ok(found) if found.in_ram && !allow_ram => {
                Err(SpillError::DirectoryInRam { directory })
            }
            Ok(found) => Ok(found),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.exists() => {
                Err(SpillError::DirectoryMissing { directory })
            }
            Err(cause) => Err(match SpillError::from_io("create", &directory, cause) {
                SpillError::Io { cause, .. } => {
                    SpillError::DirectoryUnwritable { directory, cause }
                }
                shortage => shortage,
            }),
        }
    }

    fn inspect(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let probe = create_file(&path)?;
        let in_ram = os::is_in_ram(&probe)?;
        let usable_bytes = usable_part(os::free_bytes(&path)?);
        Ok(Self {
            usable_bytes,
            measured_bytes: Arc::new(usable_bytes.into()),
            path: path.into(),
            in_ram,
            allows_direct: !in_ram && allows_direct(&probe),
            device: probe.metadata()?.dev(),
        })
    }
}

/// Creates a file that has no name, so that it goes with its descriptor however the process ends.
pub(super) fn create_file(directory: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(directory)?;
    // This fails on file systems without modes. Even there, no path leads to the file.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Whether `probe` takes direct I/O in units of a page.
fn allows_direct(probe: &File) -> bool {
    #[repr(align(4096))]
    struct Page([u8; PAGE_BYTES]);

    let fits_a_page = |alignment| (1..=PAGE_BYTES as u32).contains(&alignment);
    os::make_direct(probe).is_ok()
        && match os::direct_alignments(probe) {
            // Zero means that the file system would silently use the page cache.
            Some(alignments) => alignments.into_iter().all(fits_a_page),
            None if os::max_file_bytes() < PAGE_BYTES as u64 => false,
            None => probe.write_all_at(&Page([0; PAGE_BYTES]).0, 0).is_ok(),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_measurement_tells_whether_a_directory_is_nearly_full() {
        let (folder, faults) = (tempfile::tempdir().unwrap(), SpillFaults::new());
        let directories = [(); 2].map(|()| Directory::check(folder.path(), true).unwrap());
        for (free_bytes, expected) in [(1 << 20, true), (1 << 30, false)] {
            faults.set_free_bytes(free_bytes);
            usable_bytes(&directories, 0, &faults);
            assert_eq!(directories.each_ref().map(Directory::is_nearly_full), [expected; 2]);
        }
    }

    #[test]
    fn when_no_place_will_do_the_error_says_why_for_each() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let absent = file.path().with_extension("absent");
        let message = first_fit(&[absent, file.path().into()], true).err().unwrap().to_string();
        assert!(message.contains("absent: missing, ") && message.contains(": not a directory"));
    }
}
