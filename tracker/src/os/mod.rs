//! What the kernel says about this process and the machine: `/proc` and cgroups.

mod cgroup;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use procfs::process::{MMPermissions, MemoryMaps, StatM};
use procfs::{FromRead, Meminfo};
use serde::Serialize;

use self::cgroup::Cgroups;
use crate::text::Printable;

/// What sets the most memory that this process can get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TotalSource {
    /// The machine's RAM.
    Ram,
    /// The limit in this cgroup file.
    Cgroup(PathBuf),
}

impl fmt::Display for TotalSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ram => f.write_str("RAM"),
            Self::Cgroup(file) => Printable(&file.to_string_lossy()).fmt(f),
        }
    }
}

/// The memory of the machine or container that this process runs in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SystemMemory {
    /// The tightest cgroup limit over the process, version 1 or 2, else RAM.
    pub total_bytes: usize,
    /// Which of them it is.
    pub source: TotalSource,
    /// What could still be allocated, counting clean page cache as free.
    pub available_bytes: usize,
}

impl SystemMemory {
    /// Reads the current figures.
    pub fn read() -> io::Result<Self> {
        Self::read_under("/")
    }

    /// Reads them from the `proc` and `sys` folders under `root`.
    pub fn read_under(root: impl AsRef<Path>) -> io::Result<Self> {
        Self::read_with(root.as_ref(), Cgroups::find(root.as_ref()).as_ref())
    }

    fn read_with(root: &Path, cgroups: Option<&Cgroups>) -> io::Result<Self> {
        let machine = Meminfo::from_file(root.join("proc/meminfo")).map_err(io::Error::other)?;
        let ram_bytes = machine.mem_total as usize;
        let (total_bytes, source) = match cgroups.and_then(Cgroups::limit) {
            Some((limit_bytes, file)) if limit_bytes < ram_bytes => {
                (limit_bytes, TotalSource::Cgroup(file))
            }
            _ => (ram_bytes, TotalSource::Ram),
        };
        let in_cgroup = cgroups.and_then(Cgroups::available_bytes).unwrap_or(usize::MAX);
        let available_bytes =
            in_cgroup.min(machine.mem_available.unwrap_or(machine.mem_free) as usize);
        Ok(Self { total_bytes, source, available_bytes })
    }
}

/// The process's resident memory, without data files that it has mapped.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Resident {
    pub(crate) bytes: usize,
    /// The part that is the program and its libraries.
    pub(crate) code_bytes: usize,
}

/// The source of samples. `None` is a read that failed, in which case the last sample is kept.
pub(crate) trait Probe: Send + Sync {
    /// As it was when the probe was opened.
    fn system(&self) -> &SystemMemory;
    fn resident(&self) -> Option<Resident>;
    fn available_bytes(&self) -> Option<usize>;
}

pub(crate) struct KernelProbe {
    system: SystemMemory,
    cgroups: Option<Cgroups>,
    /// Kept open: safe points read it, and must not depend on a free descriptor.
    statm: File,
    mapped_code_bytes: usize,
}

impl KernelProbe {
    pub(crate) fn open() -> io::Result<Self> {
        let cgroups = Cgroups::find(Path::new("/"));
        let maps = MemoryMaps::from_file("/proc/self/maps").map_err(io::Error::other)?;
        let is_code = |map: &&procfs::process::MemoryMap| {
            map.inode != 0 && map.perms.contains(MMPermissions::EXECUTE)
        };
        let programs: BTreeSet<_> =
            maps.iter().filter(is_code).map(|map| (map.dev, map.inode)).collect();
        let of_programs = maps.iter().filter(|map| programs.contains(&(map.dev, map.inode)));
        Ok(Self {
            system: SystemMemory::read_with(Path::new("/"), cgroups.as_ref())?,
            cgroups,
            statm: File::open("/proc/self/statm")?,
            mapped_code_bytes: of_programs
                .map(|map| (map.address.1 - map.address.0) as usize)
                .sum(),
        })
    }
}

impl Probe for KernelProbe {
    fn system(&self) -> &SystemMemory {
        &self.system
    }

    fn resident(&self) -> Option<Resident> {
        let mut text = [0; 256];
        let length = self.statm.read_at(&mut text, 0).ok()?;
        let pages = StatM::from_read(&text[..length]).ok()?;
        let bytes = |pages: u64| (pages * procfs::page_size()) as usize;
        // File pages beyond the size of the code are mapped data: page cache, not ours to limit.
        let code_bytes = bytes(pages.shared).min(self.mapped_code_bytes);
        Some(Resident {
            bytes: bytes(pages.resident.saturating_sub(pages.shared)) + code_bytes,
            code_bytes,
        })
    }

    fn available_bytes(&self) -> Option<usize> {
        let system = SystemMemory::read_with(Path::new("/"), self.cgroups.as_ref()).ok()?;
        Some(system.available_bytes)
    }
}
