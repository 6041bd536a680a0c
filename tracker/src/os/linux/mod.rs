//! Linux: `/proc` and cgroups.

mod code;
mod resident;

use std::io;
use std::path::Path;

use self::resident::ResidentReader;
use super::cgroup::Cgroups;
use super::{Machine, Probe, Resident, SystemMemory};

pub(super) fn memory() -> io::Result<SystemMemory> {
    SystemMemory::read_under("/")
}

/// Gives pages back, and leaves zeros in their place.
///
/// # Safety
///
/// They are whole pages of a private anonymous mapping, whose users allow for that.
#[cfg(not(memweir_loom))]
#[allow(unsafe_code)]
pub(super) unsafe fn discard(start: *mut libc::c_void, len: usize) {
    // SAFETY: as for this function.
    unsafe { libc::madvise(start, len, libc::MADV_DONTNEED) };
}

pub(crate) struct KernelProbe {
    cgroups: Option<Cgroups>,
    resident: ResidentReader,
}

impl KernelProbe {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { cgroups: Cgroups::find(Path::new("/"))?, resident: ResidentReader::open()? })
    }
}

impl Probe for KernelProbe {
    fn machine(&self) -> io::Result<Machine> {
        Machine::read(Path::new("/"), self.cgroups.as_ref())
    }

    fn resident(&self) -> Option<Resident> {
        self.resident.read()
    }

    fn unload_code(&self) {
        code::unload();
    }
}
