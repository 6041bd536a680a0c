//! Which files of a folder are the table's.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::cannot_read;
use crate::error::Result;

/// Deeper than any real layout, and the end of a loop of links.
const MAX_DEPTH: usize = 16;

/// `path` itself, or the Parquet files in and under it, by name.
pub(super) fn list(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path).map_err(|error| cannot_read(path, error))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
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
    for entry in fs::read_dir(folder).map_err(|error| cannot_read(folder, error))? {
        let entry = entry.map_err(|error| cannot_read(folder, error))?;
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        // Writers mark their bookkeeping this way: `_SUCCESS`, `_metadata`, `.part-0.crc`.
        if name.starts_with(['_', '.']) && !name.contains('=') {
            continue;
        }
        if path.is_dir() {
            collect(&path, depth + 1, files)?;
        } else if is_parquet(&path).map_err(|error| cannot_read(&path, error))? {
            files.push(path);
        }
    }
    Ok(())
}

/// By its name, so that a damaged part is reported and not skipped, or else by its first bytes.
fn is_parquet(path: &Path) -> io::Result<bool> {
    let extension = path.extension().unwrap_or_default();
    if ["parquet", "parq", "pq"].iter().any(|known| extension.eq_ignore_ascii_case(known)) {
        return Ok(true);
    }
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path)?.take(4).read_to_end(&mut start)?;
    }
    Ok(start == b"PAR1")
}

/// The `name=value` folders between `root` and `file`, which hold columns that the file lacks.
/// A value of `None` is NULL.
pub(super) fn partition_values(root: &Path, file: &Path) -> Vec<(String, Option<String>)> {
    let folders = file.parent().and_then(|parent| parent.strip_prefix(root).ok());
    let unescape =
        |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let value = |folder: &std::ffi::OsStr| {
        let (name, value) = folder.to_str()?.split_once('=')?;
        Some((
            unescape(name),
            (!matches!(value, "__HIVE_DEFAULT_PARTITION__" | "NULL")).then(|| unescape(value)),
        ))
    };
    folders.into_iter().flatten().filter_map(value).collect()
}
