//! An output file that has no name until it is whole, so that not even a kill leaves a part of it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::cannot_write;
use crate::error::Result;
use crate::os::{self, explain};

const HIDDEN_PREFIX: &str = ".partial-";

#[derive(Debug)]
pub(super) struct PartialFile {
    destination: PathBuf,
    /// The temporary name, on a file system without unnamed files. Dropping it removes the file.
    hidden: Option<TempPath>,
}

impl PartialFile {
    pub(super) fn create(path: &Path) -> Result<(Self, File)> {
        // Following a link replaces the file that it points to, and keeps the link.
        let destination = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let existing = fs::metadata(&destination).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(cannot_write(path, "it exists, and is not a regular file"));
        }
        let permissions =
            existing.map_or_else(|| Permissions::from_mode(0o666), |file| file.permissions());
        let (file, hidden) = open(folder_of(&destination), permissions.mode())
            .map_err(|error| cannot_write(path, explain(&error)))?;
        Ok((Self { destination, hidden }, file))
    }

    /// Flushes `file` to disk, and gives it its name.
    pub(super) fn commit(self, file: &File) -> io::Result<()> {
        file.sync_all()?;
        let link = |name: &Path| os::link(file, name);
        let hidden = match self.hidden {
            Some(hidden) => hidden,
            None if link(&self.destination).is_ok() => return Ok(()),
            // `link` cannot replace an existing file, so link under a hidden name and rename.
            None => with_hidden_name(folder_of(&self.destination), link)?.1,
        };
        Ok(hidden.persist(&self.destination)?)
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn open(folder: &Path, mode: u32) -> io::Result<(File, Option<TempPath>)> {
    if let Some(file) = os::create_unnamed(folder, mode) {
        return Ok((file, None));
    }
    let create = |name: &Path| File::options().write(true).create_new(true).mode(mode).open(name);
    with_hidden_name(folder, create).map(|(file, hidden)| (file, Some(hidden)))
}

fn with_hidden_name<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    Ok(Builder::new().prefix(HIDDEN_PREFIX).make_in(folder, make)?.into_parts())
}
