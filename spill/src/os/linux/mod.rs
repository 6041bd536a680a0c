//! Linux: direct I/O, io_uring, and control over the page cache and file space.

mod uring;

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{self, Advice, AtFlags, FallocateFlags, OFlags, StatxFlags};
pub(crate) use uring::Uring;

use super::Call;

impl Call {
    /// Reads on this thread, but only what is in the page cache. Returns the bytes read.
    ///
    /// # Safety
    ///
    /// The call must be a valid read.
    pub unsafe fn read_nowait(&self) -> io::Result<usize> {
        let (list, count) = (self.buffers.as_ptr(), self.buffers.len() as libc::c_int);
        let offset = self.offset as libc::off_t;
        // SAFETY: `list` has `count` buffers, and the caller guarantees that the call is valid.
        let returned = unsafe { libc::preadv2(self.fd, list, count, offset, libc::RWF_NOWAIT) };
        usize::try_from(returned).map_err(|_| io::Error::last_os_error())
    }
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

/// Writes the file's dirty pages, and drops them from the page cache.
pub(crate) fn flush(file: &File) -> io::Result<()> {
    file.sync_data()?;
    _ = fs::fadvise(file, 0, None, Advice::DontNeed);
    Ok(())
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
