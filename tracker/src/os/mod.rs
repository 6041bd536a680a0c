//! What the kernel says about this process and the machine.
//!
//! `linux` and `macos` define the same names. `/proc` and cgroups are parsed on either, for
//! [`SystemMemory::read_under`].

mod cgroup;
pub(crate) mod fork;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
#[cfg(not(memweir_loom))]
pub(crate) mod pages;
mod spill_cache;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("memweir supports Linux and macOS only");

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fmt, fs, io};

use serde::Serialize;

use self::cgroup::{Cgroups, Limits};
#[cfg(target_os = "linux")]
use self::linux as system;
#[cfg(target_os = "macos")]
use self::macos as system;
pub(crate) use self::spill_cache::Claim;
pub use self::spill_cache::SpillCache;
pub(crate) use self::system::KernelProbe;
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
    /// What could still be allocated, counting as free clean page cache, reclaimable slab and what
    /// [spill files have cached](SpillCache).
    pub available_bytes: usize,
}

impl SystemMemory {
    /// Reads the current figures.
    pub fn read() -> io::Result<Self> {
        system::memory()
    }

    /// As [`read`](Self::read), but the cgroups are found once, since that parses every mount.
    fn poll() -> io::Result<Self> {
        static CGROUPS: OnceLock<Option<Cgroups>> = OnceLock::new();
        if !cfg!(target_os = "linux") {
            return Self::read();
        }
        let root = Path::new("/");
        let cgroups = match CGROUPS.get() {
            Some(cgroups) => cgroups,
            None => Cgroups::find(root).map(|found| CGROUPS.get_or_init(|| found))?,
        };
        Ok(Machine::read(root, cgroups.as_ref())?.system)
    }

    /// Reads them from the `proc` and `sys` folders under `root`.
    pub fn read_under(root: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Machine::read(root.as_ref(), Cgroups::find(root.as_ref())?.as_ref())?.system)
    }
}

/// One reading of everything outside the process.
pub(crate) struct Machine {
    pub(crate) system: SystemMemory,
    /// What is left under the cgroups' limits if the kernel drops all that it can, dirty pages too.
    pub(crate) container_room_bytes: Option<usize>,
}

impl Machine {
    fn read(root: &Path, cgroups: Option<&Cgroups>) -> io::Result<Self> {
        // procfs's `Meminfo` requires lines that gVisor lacks.
        let meminfo = fs::read(root.join("proc/meminfo"))?;
        let ram_bytes = kib_field(&meminfo, "MemTotal:")
            .ok_or_else(|| io::Error::other("/proc/meminfo has no MemTotal"))?;
        let free = ["MemAvailable:", "MemFree:"].iter().find_map(|name| kib_field(&meminfo, name));
        let Limits { tightest, room } = cgroups.map(Cgroups::read).transpose()?.unwrap_or_default();
        let (total_bytes, source) = match tightest {
            Some((limit_bytes, file)) if limit_bytes < ram_bytes => {
                (limit_bytes, TotalSource::Cgroup(file))
            }
            _ => (ram_bytes, TotalSource::Ram),
        };
        let available_bytes =
            free.unwrap_or(ram_bytes).min(room.map_or(usize::MAX, |room| room.clean_bytes));
        let container_room_bytes =
            room.filter(|_| source != TotalSource::Ram).map(|room| room.bytes);
        Ok(Self {
            system: SystemMemory { total_bytes, source, available_bytes },
            container_room_bytes,
        })
    }
}

/// The bytes in a line such as `MemTotal:  1024 kB`.
fn kib_field(text: &[u8], name: &str) -> Option<usize> {
    let rest =
        text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()))?;
    str::from_utf8(rest).ok()?.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

#[allow(unsafe_code)]
fn page_bytes() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Private and shared memory, and code. Mapped data files are page cache, and are left out.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Resident {
    pub(crate) bytes: usize,
    /// The part that is the program and its libraries.
    pub(crate) code_bytes: usize,
}

/// The source of samples. After a read that failed, the last sample is kept.
pub(crate) trait Probe: Send + Sync {
    fn machine(&self) -> io::Result<Machine>;
    fn resident(&self) -> Option<Resident>;
    fn unload_code(&self) {}
}
