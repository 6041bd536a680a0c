//! macOS: plain I/O through the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::task::Waker;
use std::time::Duration;

use rustix::fs;

use super::Call;

impl Call {
    /// There is no way to read only what is cached, so this always fails.
    ///
    /// # Safety
    ///
    /// It has no requirement on this system.
    pub unsafe fn read_nowait(&self) -> io::Result<usize> {
        Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
    }
}

pub(crate) fn is_in_ram(file: &File) -> io::Result<bool> {
    Ok(fs::fstatfs(file)?.f_fstypename.map(|letter| letter as u8).starts_with(b"tmpfs\0"))
}

/// There is no `O_DIRECT`, so every store takes the way of a directory that refuses it.
pub(crate) fn make_direct(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn direct_alignments(_: &File) -> Option<[u32; 2]> {
    None
}

pub(crate) fn disable_read_ahead(file: &File) {
    // SAFETY: the command takes a number.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_RDAHEAD, 0) };
}

/// Writes the file's dirty pages. `File::sync_data` would also wait for the drive to empty its cache.
pub(crate) fn flush(file: &File) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| fs::fsync(file))?)
}

/// Writes through the page cache take turns anyway, so they gain nothing from it.
pub(crate) fn preallocate(_: &File, _: Range<u64>) {}

/// A failure is only logged: on a file system without holes, the space stays with the file.
pub(crate) fn punch_hole(file: &File, range: Range<u64>) {
    let (fp_offset, fp_length) = (range.start as i64, (range.end - range.start) as i64);
    let hole = libc::fpunchhole_t { fp_flags: 0, reserved: 0, fp_offset, fp_length };
    // SAFETY: the command reads that structure.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_PUNCHHOLE, &raw const hole) } != 0 {
        let error = io::Error::last_os_error();
        tracing::debug!(%error, "cannot punch a hole in a spill file");
    }
}

/// There is no io_uring, so this type has no value.
pub(crate) enum Uring {}

impl Uring {
    pub fn new(_depth: usize) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn waker(&self) -> Waker {
        match *self {}
    }

    /// # Safety
    ///
    /// It cannot be called.
    pub unsafe fn push(&mut self, _id: usize, _call: &Call) -> io::Result<()> {
        match *self {}
    }

    pub fn submit_and_wait(&mut self, _timeout: Option<Duration>) -> io::Result<()> {
        match *self {}
    }

    pub fn next_completion(&mut self) -> io::Result<Option<(usize, io::Result<usize>)>> {
        match *self {}
    }
}
