//! Which files of a folder are the table's.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::cannot_read;
use super::footer::ENCRYPTED_MAGIC;
use crate::error::Result;
use crate::os::explain;

/// Deeper than any real table. It also stops a loop of symbolic links.
const MAX_DEPTH: usize = 16;

/// `path` itself, or the Parquet files in and under it, by name.
pub(super) fn list(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path).map_err(|error| cannot_read(path, explain(&error)))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    // `path` may be a partition, or Iceberg's `data`, inside a table that must be refused.
    let absolute = fs::canonicalize(path).map_err(|error| cannot_read(path, explain(&error)))?;
    let parts = absolute.ancestors().take_while(|folder| {
        folder.file_name().is_some_and(|name| name == "data" || name.as_bytes().contains(&b'='))
    });
    parts.filter_map(Path::parent).try_for_each(refuse_table_format)?;
    let mut files = Vec::new();
    collect(path, 0, &mut files)?;
    if files.is_empty() {
        return Err(cannot_read(path, "the folder has no Parquet files"));
    }
    files.sort();
    Ok(files)
}

fn collect(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(cannot_read(folder, "its folders nest too deeply"));
    }
    refuse_table_format(folder)?;
    for entry in fs::read_dir(folder).map_err(|error| cannot_read(folder, explain(&error)))? {
        let entry = entry.map_err(|error| cannot_read(folder, explain(&error)))?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        // Writers mark their bookkeeping this way: `_SUCCESS`, `_metadata`, `.part-0.crc`.
        if name.starts_with(['_', '.']) && !name.contains('=') {
            continue;
        }
        // A broken link, as to an unmounted volume, is an error because rows could be missing.
        let found = fs::metadata(&path).map_err(|error| cannot_read(&path, explain(&error)))?;
        if found.is_dir() {
            if name.contains('=') && entry.file_name().to_str().is_none() {
                return Err(cannot_read(&path, "the name of this partition is not UTF-8"));
            }
            collect(&path, depth + 1, files)?;
        } else if is_parquet(&path).map_err(|error| cannot_read(&path, explain(&error)))? {
            files.push(path);
        }
    }
    Ok(())
}

/// These formats keep replaced files until they are vacuumed. Only their logs say which are live.
fn refuse_table_format(folder: &Path) -> Result<()> {
    let has = |name: &str| folder.join(name).exists();
    let is_iceberg_metadata = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.trim_start_matches('v').starts_with(|first: char| first.is_ascii_digit())
            && name.trim_end_matches(".gz").ends_with(".metadata.json")
    };
    let format = if has("_delta_log") {
        "a Delta Lake"
    } else if has(".hoodie") || has(".hoodie_partition_metadata") {
        "an Apache Hudi"
    } else if fs::read_dir(folder.join("metadata"))
        .is_ok_and(|entries| entries.flatten().any(is_iceberg_metadata))
    {
        "an Apache Iceberg"
    } else {
        return Ok(());
    };
    let problem = format_args!(
        "it is {format} table, whose files also hold deleted rows; export it to plain Parquet first"
    );
    Err(cannot_read(folder, problem))
}

/// The extension decides first, so that a damaged file is reported and not skipped. Otherwise the
/// first bytes do.
fn is_parquet(path: &Path) -> io::Result<bool> {
    let extension = path.extension().unwrap_or_default();
    if ["parquet", "parq", "pq"].iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        return Ok(true);
    }
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path)?.take(4).read_to_end(&mut start)?;
    }
    Ok(start == b"PAR1" || start == ENCRYPTED_MAGIC)
}
