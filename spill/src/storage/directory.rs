//! Choosing and checking spill directories.
//!
//! A directory is checked by creating a file in it, since permission bits say nothing of
//! read-only mounts or security modules. The same file shows whether direct I/O works.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, io};

use rustix::fs::{AtFlags, OFlags, StatxFlags};
use rustix::process::{Resource, getrlimit};

use super::faults::SpillFaults;
use super::{PAGE_BYTES, SpillError};

/// `TMPFS_MAGIC` and `RAMFS_MAGIC` of `statfs(2)`.
const RAM_FILE_SYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// A directory that passed its checks, with what they found.
#[derive(Clone)]
pub(super) struct Directory {
    /// Absolute, so that the host may change its working directory.
    pub path: Arc<Path>,
    /// 90% of the space that was free.
    pub usable_bytes: u64,
    pub in_ram: bool,
    pub allows_direct: bool,
    pub device: u64,
}

/// Checks `paths`, or finds the default directory if there are none.
pub(super) fn resolve(paths: &[PathBuf], allow_ram: bool) -> Result<Vec<Directory>, SpillError> {
    if paths.is_empty() {
        return Ok(vec![first_fit(&usual_places(), allow_ram)?]);
    }
    paths.iter().map(|path| Directory::check(path, allow_ram)).collect()
}

/// What spill data may take in `directories`, where it has `used_bytes` already: 90% of what would
/// be free without it. Each file system counts once, and one that cannot be asked as it last did.
pub(super) fn usable_bytes(
    directories: &[Directory],
    used_bytes: u64,
    faults: &SpillFaults,
) -> u64 {
    let devices: HashMap<_, _> = directories.iter().map(|d| (d.device, d)).collect();
    let free = devices.into_values().map(|directory| {
        let found = faults.on_free_space(free_bytes(&directory.path));
        found.map_or(directory.usable_bytes, usable_part)
    });
    free.fold(usable_part(used_bytes), u64::saturating_add)
}

fn usable_part(free_bytes: u64) -> u64 {
    free_bytes / 10 * 9
}

fn free_bytes(path: &Path) -> io::Result<u64> {
    let space = rustix::fs::statvfs(path)?;
    Ok(match space.f_blocks {
        // ramfs and some FUSE file systems report no size at all.
        0 => u64::MAX,
        _ => space.f_bavail.saturating_mul(space.f_frsize),
    })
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
            // No other place would do better.
            Err(error) => return Err(error),
        };
        refusals.push(format!("{}: {why}", place.display()));
    }
    in_ram
        .filter(|_| allow_ram)
        .ok_or_else(|| SpillError::NoDirectory { tried: refusals.join(", ").into() })
}

impl Directory {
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
            Err(cause) => {
                let cause = Arc::new(cause);
                let shortage = SpillError::shortage(&directory, &cause);
                Err(shortage.unwrap_or(SpillError::DirectoryUnwritable { directory, cause }))
            }
        }
    }

    fn inspect(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        let probe = create_file(&path)?;
        let in_ram = RAM_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(&probe)?.f_type as u32));
        Ok(Self {
            usable_bytes: usable_part(free_bytes(&path)?),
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
    // Some file systems have no modes. Without a name, the file is out of reach even there.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// The process's limit on a file's size. Passing it raises a signal that kills the process.
pub(super) fn max_file_bytes() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub(super) fn make_direct(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fcntl_setfl(file, rustix::fs::fcntl_getfl(file)? | OFlags::DIRECT)?)
}

/// Whether `probe` takes direct I/O in units of a page.
fn allows_direct(probe: &File) -> bool {
    #[repr(align(4096))]
    struct Page([u8; PAGE_BYTES]);

    if make_direct(probe).is_err() {
        return false;
    }
    match rustix::fs::statx(probe, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
        Ok(found) if found.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
            // Zero means that the file system would quietly go through the page cache.
            [found.stx_dio_mem_align, found.stx_dio_offset_align]
                .iter()
                .all(|&align| (1..=PAGE_BYTES).contains(&(align as usize)))
        }
        _ => {
            max_file_bytes() >= PAGE_BYTES as u64
                && probe.write_all_at(&Page([0; PAGE_BYTES]).0, 0).is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn when_no_place_will_do_the_error_says_why_for_each() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let absent = file.path().with_extension("absent");
        let message = first_fit(&[absent, file.path().into()], true).err().unwrap().to_string();
        assert!(message.contains("absent: missing, ") && message.contains(": not a directory"));
    }
}
