//! The system calls that `std` lacks. No other module names `libc`, `rustix` or `io_uring`.

mod uring;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::Path;

pub(crate) use libc::{EFBIG, EIO, ENOSPC};
use rustix::fs::{self, Advice, AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::process::{Resource, getrlimit};
pub(crate) use uring::Uring;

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

pub(crate) fn is_in_ram(file: &File) -> io::Result<bool> {
    // `TMPFS_MAGIC` and `RAMFS_MAGIC` of statfs(2).
    Ok(matches!(fs::fstatfs(file)?.f_type as u32, 0x0102_1994 | 0x8584_58f6))
}

pub(crate) fn make_direct(file: &File) -> io::Result<()> {
    Ok(fs::fcntl_setfl(file, fs::fcntl_getfl(file)? | OFlags::DIRECT)?)
}

/// The alignments of buffers and of offsets for direct I/O, if the kernel reports them.
pub(crate) fn direct_alignments(file: &File) -> Option<[u32; 2]> {
    let found = fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let is_reported = found.stx_mask & StatxFlags::DIOALIGN.bits() != 0;
    is_reported.then_some([found.stx_dio_mem_align, found.stx_dio_offset_align])
}

pub(crate) fn disable_read_ahead(file: &File) {
    _ = fs::fadvise(file, 0, None, Advice::Random);
}

pub(crate) fn evict_clean_pages(file: &File) {
    _ = fs::fadvise(file, 0, None, Advice::DontNeed);
}

pub(crate) fn preallocate(file: &File, range: Range<u64>) {
    fallocate(file, FallocateFlags::empty(), range);
}

pub(crate) fn punch_hole(file: &File, range: Range<u64>) {
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range);
}

/// A failure is only logged: a write that finds no room reports that itself.
fn fallocate(file: &File, mode: FallocateFlags, range: Range<u64>) {
    if let Err(error) = fs::fallocate(file, mode, range.start, range.end - range.start) {
        tracing::debug!(%error, ?mode, "fallocate failed on a spill file");
    }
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
