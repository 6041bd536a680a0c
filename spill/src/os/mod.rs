//! The system calls that `std` lacks. No other module names `libc`, `rustix` or `io_uring`.
//!
//! `linux` and `macos` define the same names.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::path::Path;
use std::{io, ptr};

pub(crate) use libc::{EFBIG, EIO, ENOSPC, EOPNOTSUPP};
#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(target_os = "macos")]
pub(crate) use macos::*;
use rustix::fs;
use rustix::process::{Resource, getrlimit};

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The process's limit on a file's size. Passing it raises a signal that kills the process.
pub(crate) fn max_file_bytes() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub(crate) fn free_bytes(path: &Path) -> io::Result<u64> {
    let space = fs::statvfs(path)?;
    // ramfs and some FUSE file systems report no size at all.
    Ok(if space.f_blocks == 0 { u64::MAX } else { space.f_bavail.saturating_mul(space.f_frsize) })
}

/// Whether these `bytes` of `file` are all in the page cache. A failure counts as no.
pub(crate) fn is_resident(file: &File, offset: u64, bytes: usize) -> bool {
    // SAFETY: it has no preconditions.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let skipped = offset % page_bytes as u64;
    let (start, bytes) = ((offset - skipped) as libc::off_t, bytes + skipped as usize);
    let (mut pages, fd) = (vec![0u8; bytes.div_ceil(page_bytes)], file.as_raw_fd());
    // SAFETY: the mapping is new, and nothing reads it or outlives it. `pages` has a byte for each
    // of its pages.
    let status = unsafe {
        let map = libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ, libc::MAP_SHARED, fd, start);
        if map == libc::MAP_FAILED {
            return false;
        }
        let status = libc::mincore(map, bytes, pages.as_mut_ptr().cast());
        libc::munmap(map, bytes);
        status
    };
    status == 0 && pages.iter().all(|page| page & 1 == 1)
}

/// The arguments of one `preadv` or `pwritev`.
///
/// A call is *valid* while `fd` is open, its buffers are allocated and have no other user, and
/// those of a write are initialised.
#[derive(Default)]
pub(crate) struct Call {
    is_write: bool,
    fd: RawFd,
    offset: u64,
    /// On the heap, so the kernel's pointer to the list survives a move of the call.
    buffers: Vec<libc::iovec>,
}

impl Call {
    pub fn new(
        is_write: bool,
        fd: RawFd,
        offset: u64,
        buffers: impl Iterator<Item = *mut [u8]>,
    ) -> Self {
        let iovec =
            |buffer: *mut [u8]| libc::iovec { iov_base: buffer.cast(), iov_len: buffer.len() };
        Self { is_write, fd, offset, buffers: buffers.map(iovec).collect() }
    }

    /// How many bytes it writes at most.
    pub fn write_bytes(&self) -> Option<usize> {
        self.is_write.then(|| self.buffers.iter().map(|buffer| buffer.iov_len).sum())
    }

    /// Makes the call on this thread, and returns the bytes transferred.
    ///
    /// # Safety
    ///
    /// The call must be valid.
    pub unsafe fn run_blocking(&self) -> io::Result<usize> {
        let call = if self.is_write { libc::pwritev } else { libc::preadv };
        let (list, count) = (self.buffers.as_ptr(), self.buffers.len() as libc::c_int);
        // SAFETY: `list` has `count` buffers, and the caller guarantees that the call is valid.
        let returned = unsafe { call(self.fd, list, count, self.offset as libc::off_t) };
        usize::try_from(returned).map_err(|_| io::Error::last_os_error())
    }
}
