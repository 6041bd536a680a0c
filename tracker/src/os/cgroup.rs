//! Finds the memory cgroups over this process, and reads their limits and use.

use std::path::{Path, PathBuf};
use std::{fs, io};

use procfs_core::process::MountInfo;
use procfs_core::{FromRead, ProcessCGroups};

use super::spill_cache::SpillCache;

/// Version 1 writes "no limit" as the largest number of whole pages.
const NO_LIMIT_FROM: usize = 1 << 62;

/// What the two versions call the same things.
#[derive(Debug)]
struct Files {
    /// Version 2 kills at `memory.max` and throttles at `memory.high`; either one is a limit.
    limits: &'static [&'static str],
    usage: &'static str,
    page_cache: [&'static str; 2],
    unwritten: [&'static str; 2],
    /// Version 1 does not tell which kernel memory is reclaimable. Most is dentries and inodes, which are.
    kernel_usage: Option<&'static str>,
}

const V1: Files = Files {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    page_cache: ["total_inactive_file", "total_active_file"],
    unwritten: ["total_dirty", "total_writeback"],
    kernel_usage: Some("memory.kmem.usage_in_bytes"),
};

const V2: Files = Files {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    page_cache: ["inactive_file", "active_file"],
    unwritten: ["file_dirty", "file_writeback"],
    kernel_usage: None,
};

/// The process's own cgroup and every visible ancestor.
#[derive(Debug)]
pub(super) struct Cgroups {
    folders: Vec<PathBuf>,
    files: &'static Files,
}

#[derive(Default)]
pub(super) struct Limits {
    /// With the file that sets it.
    pub(super) tightest: Option<(usize, PathBuf)>,
    pub(super) room: Option<Room>,
}

/// The least that is left under any limit.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// Once the kernel has dropped all page cache and reclaimable slab.
    pub(super) bytes: usize,
    /// Without the page cache that must be written first, unless spill files hold it.
    pub(super) clean_bytes: usize,
}

/// mountinfo writes a space, a tab, a newline and a backslash in octal.
fn unescape(path: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(path.to_owned(), |path, (escape, text)| path.replace(escape, text))
}

/// A file that is missing or forbidden sets no limit. Any other failure, such as a lack of descriptors,
/// must not be taken for that.
fn or_empty<T: Default>(contents: io::Result<T>) -> io::Result<T> {
    use io::ErrorKind::{NotFound, PermissionDenied};
    match contents {
        Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => Ok(T::default()),
        contents => contents,
    }
}

fn read(path: &Path) -> io::Result<String> {
    or_empty(fs::read_to_string(path))
}

fn read_number(path: &Path) -> io::Result<Option<usize>> {
    Ok(read(path)?.trim().parse().ok())
}

/// The sum of the named lines of a `memory.stat`, if it has any of them.
fn statistic(text: &str, names: &[&str]) -> Option<usize> {
    let wanted = text
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, bytes)| bytes.trim().parse::<usize>().ok()).reduce(usize::saturating_add)
}

/// A cgroup's usage, and statistics that were read while it moved by at most `tolerance_bytes`, if a few
/// tries give such. Page cache that is dropped between the two files would seem to be in use.
/// Of two usages it gives the higher, so that the room is never overstated.
fn read_together(
    mut usage: impl FnMut() -> io::Result<Option<usize>>,
    mut statistics: impl FnMut() -> io::Result<String>,
    tolerance_bytes: usize,
) -> io::Result<Option<(usize, String)>> {
    let (mut before, mut reading) = (usage()?, None);
    for _ in 0..3 {
        let Some(before_bytes) = before else { break };
        let text = statistics()?;
        let after_bytes = usage()?.unwrap_or(before_bytes);
        (before, reading) = (Some(after_bytes), Some((before_bytes.max(after_bytes), text)));
        if before_bytes.abs_diff(after_bytes) <= tolerance_bytes {
            break;
        }
    }
    Ok(reading)
}

impl Cgroups {
    /// `root` is the file system's root. `None` where no memory controller is mounted.
    pub(super) fn find(root: &Path) -> io::Result<Option<Self>> {
        let memberships = or_empty(fs::read(root.join("proc/self/cgroup")))?;
        let mounts = or_empty(fs::read(root.join("proc/self/mountinfo")))?;
        Ok(Self::parse(root, &memberships, &mounts))
    }

    fn parse(root: &Path, memberships: &[u8], mounts: &[u8]) -> Option<Self> {
        let memberships = ProcessCGroups::from_read(memberships).ok()?.0;
        // Line by line, so that one oddly named mount does not hide the cgroups.
        let mounts: Vec<_> = (String::from_utf8_lossy(mounts).lines())
            .filter_map(|line| MountInfo::from_line(line).ok())
            .collect();
        // Where both versions are mounted, a version 1 memory controller is the one in force.
        let v1 =
            memberships.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
        let membership = v1.or_else(|| memberships.iter().find(|group| group.hierarchy == 0))?;
        let mut mounts = mounts.iter().filter(|mount| match v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        });
        // A container's mount may show only a subtree, which then is the process's or above it.
        let (mount, below) = mounts.find_map(|mount| {
            Some((mount, Path::new(&membership.pathname).strip_prefix(unescape(&mount.root)).ok()?))
        })?;
        let top = root.join(unescape(mount.mount_point.to_str()?).strip_prefix('/')?);
        let folders = below.ancestors().map(|below| top.join(below)).collect();
        Some(Self { folders, files: if v1.is_some() { &V1 } else { &V2 } })
    }

    fn limit_in(&self, folder: &Path) -> io::Result<Option<(usize, PathBuf)>> {
        let mut limits = Vec::new();
        for file in self.files.limits.iter().map(|name| folder.join(name)) {
            limits.extend(read_number(&file)?.map(|bytes| (bytes, file)));
        }
        // Version 1 also tells of the ancestors that a container's mount does not show.
        if self.folders.last().is_some_and(|top| top == folder) {
            let file = folder.join("memory.stat");
            limits.extend(
                statistic(&read(&file)?, &["hierarchical_memory_limit"]).map(|bytes| (bytes, file)),
            );
        }
        Ok(limits.into_iter().filter(|&(bytes, _)| bytes < NO_LIMIT_FROM).min())
    }

    fn room_in(&self, folder: &Path, limit_bytes: usize) -> io::Result<Option<Room>> {
        let reading = read_together(
            || read_number(&folder.join(self.files.usage)),
            || read(&folder.join("memory.stat")),
            limit_bytes / 256,
        );
        let Some((usage_bytes, statistics)) = reading? else { return Ok(None) };
        let sum = |names: &[&str]| statistic(&statistics, names).unwrap_or(0);
        let kernel_bytes = self.files.kernel_usage.map(|name| read_number(&folder.join(name)));
        let slab_bytes =
            sum(&["slab_reclaimable"]) + kernel_bytes.transpose()?.flatten().unwrap_or(0);
        let room_without = |cache_bytes: usize| {
            limit_bytes.saturating_sub(usage_bytes.saturating_sub(cache_bytes + slab_bytes))
        };
        let cache_bytes = sum(&self.files.page_cache);
        // Spill storage writes its own pages back when room is short, so no task is cancelled for them.
        let unwritten_bytes =
            sum(&self.files.unwritten).saturating_sub(SpillCache::dirty_bytes() as usize);
        let clean_bytes = room_without(cache_bytes.saturating_sub(unwritten_bytes));
        Ok((!statistics.is_empty()).then(|| Room { bytes: room_without(cache_bytes), clean_bytes }))
    }

    pub(super) fn read(&self) -> io::Result<Limits> {
        let mut all = Limits::default();
        for folder in &self.folders {
            let Some(limit) = self.limit_in(folder)? else { continue };
            let rooms = all.room.into_iter().chain(self.room_in(folder, limit.0)?);
            all.room = rooms.reduce(|one, other| Room {
                bytes: one.bytes.min(other.bytes),
                clean_bytes: one.clean_bytes.min(other.clean_bytes),
            });
            all.tightest = all.tightest.into_iter().chain([limit]).min();
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn page_cache_that_is_dropped_during_a_reading_does_not_count_as_use() {
        // The usage is 100 and the cache. Each read is one tick, and the cache goes at `dropped_at`.
        for dropped_at in 0..6 {
            let ticks = std::cell::Cell::new(0);
            let cache = || if ticks.replace(ticks.get() + 1) < dropped_at { 50 } else { 0 };
            let reading = read_together(|| Ok(Some(100 + cache())), || Ok(cache().to_string()), 1);
            let (usage_bytes, statistics) = reading.unwrap().unwrap();
            assert_eq!(usage_bytes - statistics.parse::<usize>().unwrap(), 100, "{dropped_at}");
        }
    }

    #[test]
    fn a_usage_that_never_settles_is_not_understated() {
        for (usages, expected) in [([10, 20, 30, 40], 40), ([40, 30, 20, 10], 20)] {
            let mut usages = usages.into_iter();
            let reading = read_together(|| Ok(usages.next()), || Ok(String::new()), 1);
            assert_eq!(reading.unwrap().unwrap().0, expected);
        }
    }
}
