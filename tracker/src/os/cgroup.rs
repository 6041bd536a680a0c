//! Finds the memory cgroups over this process, and reads their limits and use.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromRead, ProcessCGroups};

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

/// What is left under the tightest limit.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// Once the kernel has dropped all page cache and reclaimable slab.
    pub(super) bytes: usize,
    /// Without the page cache that must be written first.
    pub(super) clean_bytes: usize,
}

/// mountinfo writes a space, a tab, a newline and a backslash in octal.
fn unescape(path: &str) -> String {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    escapes.iter().fold(path.to_owned(), |path, (escape, text)| path.replace(escape, text))
}

fn read_number(path: &Path) -> Option<usize> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

impl Cgroups {
    /// `root` is the file system's root. `None` where no memory controller is mounted.
    pub(super) fn find(root: &Path) -> Option<Self> {
        let memberships = ProcessCGroups::from_file(root.join("proc/self/cgroup")).ok()?.0;
        // Line by line, so that one oddly named mount does not hide the cgroups.
        let mounts = fs::read(root.join("proc/self/mountinfo")).ok()?;
        let mounts: Vec<_> = (String::from_utf8_lossy(&mounts).lines())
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

    /// Version 1 also tells of the ancestors that a container's mount does not show.
    fn hidden_limit(&self, folder: &Path) -> Option<(usize, PathBuf)> {
        let file = self.folders.last().filter(|&top| top == folder)?.join("memory.stat");
        let statistics = fs::read_to_string(&file).ok()?;
        let bytes =
            statistics.lines().find_map(|line| line.strip_prefix("hierarchical_memory_limit "))?;
        Some((bytes.trim().parse().ok()?, file))
    }

    fn limit_in(&self, folder: &Path) -> Option<(usize, PathBuf)> {
        let files = self.files.limits.iter().map(|name| folder.join(name));
        files
            .filter_map(|file| Some((read_number(&file)?, file)))
            .chain(self.hidden_limit(folder))
            .filter(|&(bytes, _)| bytes < NO_LIMIT_FROM)
            .min()
    }

    /// The tightest limit, and the file that sets it.
    pub(super) fn limit(&self) -> Option<(usize, PathBuf)> {
        self.folders.iter().filter_map(|folder| self.limit_in(folder)).min()
    }

    pub(super) fn room(&self) -> Option<Room> {
        let room_in = |folder: &PathBuf| {
            let (limit_bytes, _) = self.limit_in(folder)?;
            let usage_bytes = read_number(&folder.join(self.files.usage))?;
            let statistics = fs::read_to_string(folder.join("memory.stat")).ok()?;
            let sum = |names: &[&str]| -> usize {
                let entries = statistics.lines().filter_map(|line| line.split_once(' '));
                let wanted = entries.filter(|(name, _)| names.contains(name));
                wanted.filter_map(|(_, bytes)| bytes.trim().parse::<usize>().ok()).sum()
            };
            let kernel_bytes =
                self.files.kernel_usage.and_then(|name| read_number(&folder.join(name)));
            let slab_bytes = sum(&["slab_reclaimable"]) + kernel_bytes.unwrap_or(0);
            let room_without = |cache_bytes: usize| {
                limit_bytes.saturating_sub(usage_bytes.saturating_sub(cache_bytes + slab_bytes))
            };
            let cache_bytes = sum(&self.files.page_cache);
            let clean_bytes = room_without(cache_bytes.saturating_sub(sum(&self.files.unwritten)));
            Some(Room { bytes: room_without(cache_bytes), clean_bytes })
        };
        self.folders.iter().filter_map(room_in).reduce(|one, other| Room {
            bytes: one.bytes.min(other.bytes),
            clean_bytes: one.clean_bytes.min(other.clean_bytes),
        })
    }
}
