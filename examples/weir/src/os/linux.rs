//! Linux: the process's memory, from `/proc/self`.

use std::{fs, io};

use procfs::FromRead;
use procfs::process::{MMapPath, MemoryMaps};

/// procfs's own readers refuse a file whose name is not UTF-8.
fn read_lossy(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

/// One size in `/proc/self/status`. procfs's `Status` requires lines that not every kernel has.
fn status_bytes(name: &str) -> Option<usize> {
    let status = read_lossy("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<usize>().ok()? << 10)
}

pub fn peak_resident_bytes() -> Option<usize> {
    status_bytes("VmHWM:")
}

/// How much of the program and its libraries is mapped and not resident.
pub fn unloaded_code_bytes() -> procfs::ProcResult<usize> {
    let maps = MemoryMaps::from_read(read_lossy("/proc/self/maps")?.as_bytes())?;
    let files =
        maps.into_iter().filter(|map| map.inode != 0 && matches!(map.pathname, MMapPath::Path(_)));
    let mapped_bytes: u64 = files.map(|map| map.address.1 - map.address.0).sum();
    Ok((mapped_bytes as usize).saturating_sub(status_bytes("RssFile:").unwrap_or(0)))
}
