//! macOS: the machine's RAM, and the process's physical footprint in place of its resident size.
//!
//! The footprint is the process's dirty memory, compressed or not. It leaves out code, and pages that
//! a heap has marked as reusable, which the resident size would count until another process took them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::{Machine, Probe, Resident, SystemMemory, TotalSource};

/// A number of 4 or 8 bytes. Either starts with its low bytes, since every Mac is little-endian.
fn sysctl(name: &CStr) -> io::Result<usize> {
    let (mut value, mut len) = (0_usize, size_of::<usize>());
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    let code = unsafe {
        libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut len, null_mut(), 0)
    };
    if code == 0 { Ok(value) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn memory() -> io::Result<SystemMemory> {
    let total_bytes = sysctl(c"hw.memsize")?;
    // The figure that `memory_pressure` prints. A sandbox may hide it.
    let free_percent = sysctl(c"kern.memorystatus_level").unwrap_or(100).min(100);
    let available_bytes = total_bytes / 100 * free_percent;
    Ok(SystemMemory { total_bytes, source: TotalSource::Ram, available_bytes })
}

fn footprint_bytes() -> io::Result<usize> {
    let mut usage = MaybeUninit::<libc::rusage_info_v0>::zeroed();
    // SAFETY: the kernel fills the structure of the version that is named. It holds only numbers.
    unsafe {
        match libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V0, usage.as_mut_ptr().cast())
        {
            0 => Ok(usage.assume_init().ri_phys_footprint as usize),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Gives pages back, and leaves zeros in their place. Here `MADV_DONTNEED` does neither.
///
/// # Safety
///
/// They are whole pages of a private anonymous mapping, whose users allow for that.
#[cfg(not(memweir_loom))]
pub(super) unsafe fn discard(start: *mut libc::c_void, len: usize) {
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
    // SAFETY: as for this function. The new pages replace the old in one step.
    unsafe { libc::mmap(start, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
}

pub(crate) struct KernelProbe;

impl KernelProbe {
    pub(crate) fn open() -> io::Result<Self> {
        footprint_bytes().map(|_| Self)
    }
}

impl Probe for KernelProbe {
    fn machine(&self) -> io::Result<Machine> {
        Ok(Machine { system: memory()?, container_room_bytes: None })
    }

    fn resident(&self) -> Option<Resident> {
        Some(Resident { bytes: footprint_bytes().ok()?, code_bytes: 0 })
    }
}
