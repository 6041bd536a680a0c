//! One unlinked file, shared by all streams that have blocks in its directory.
//!
//! Creating and closing a file can both be slow, so neither happens on a query's thread: the first
//! write creates it, and its last owner passes it to the janitor.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use rustix::fs::{Advice, FallocateFlags};
use rustix::io::Errno;

use super::SpillError;
use super::directory::{self, Directory};
use super::janitor::Janitor;
use crate::lock::Mutex;

/// Without direct I/O, the most bytes of one file that may be dirty in the page cache, where they
/// count against the process's cgroup and cannot be reclaimed.
const MAX_UNFLUSHED_BYTES: usize = 8 << 20;

/// What all files of a store share. The counters are only reported, so they need no ordering.
pub(super) struct Files {
    pub direct: bool,
    pub janitor: Janitor,
    pub open: AtomicUsize,
    pub created: AtomicU64,
}

pub(super) struct SpillFile {
    files: Arc<Files>,
    directory: Directory,
    file: OnceLock<File>,
    /// Held to create the file, and for each write that is not direct.
    unflushed_bytes: Mutex<usize>,
}

impl SpillFile {
    pub fn new(files: Arc<Files>, directory: Directory) -> Self {
        Self { files, directory, file: OnceLock::new(), unflushed_bytes: Mutex::new(0) }
    }

    pub fn directory(&self) -> &Arc<Path> {
        &self.directory.path
    }

    pub fn janitor(&self) -> &Janitor {
        &self.files.janitor
    }

    /// The file, created if this is its first use. A failure is not remembered.
    pub fn open(&self) -> Result<&File, SpillError> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let _creating = self.unflushed_bytes.lock();
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = self.create().map_err(|e| SpillError::from_io("create", self.directory(), e))?;
        self.files.open.fetch_add(1, Relaxed);
        self.files.created.fetch_add(1, Relaxed);
        Ok(self.file.get_or_init(|| file))
    }

    fn create(&self) -> io::Result<File> {
        let file = directory::create_file(self.directory())?;
        if self.files.direct {
            directory::make_direct(&file)?;
        } else {
            // The kernel's read-ahead would fetch other streams' blocks. Only a hint.
            let _ = rustix::fs::fadvise(&file, 0, None, Advice::Random);
        }
        Ok(file)
    }

    /// Backs `range` ahead of its writes: those that extend a file run one at a time.
    pub fn preallocate(&self, range: Range<u64>) {
        if !self.directory.in_ram {
            self.fallocate(FallocateFlags::empty(), range);
        }
    }

    /// Gives `range` back to the file system.
    pub fn punch(&self, range: Range<u64>) {
        self.fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, range);
    }

    /// Nothing depends on success: a write that finds no room reports that itself.
    fn fallocate(&self, mode: FallocateFlags, range: Range<u64>) {
        if let Some(file) = self.file.get()
            && let Err(error) =
                rustix::fs::fallocate(file, mode, range.start, range.end - range.start)
        {
            tracing::debug!(%error, ?mode, "fallocate failed on a spill file");
        }
    }

    /// Runs `write`, of at most `bytes`, flushing first if it would leave too much dirty.
    pub fn within_unflushed_cap(
        &self,
        bytes: usize,
        write: impl FnOnce() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        let Some(file) = self.file.get().filter(|_| !self.files.direct) else { return write() };
        let mut unflushed_bytes = self.unflushed_bytes.lock();
        if *unflushed_bytes + bytes > MAX_UNFLUSHED_BYTES {
            rustix::fs::fdatasync(file)?;
            // The pages are clean now, so the kernel can reclaim them even if this hint fails.
            let _ = rustix::fs::fadvise(file, 0, None, Advice::DontNeed);
            *unflushed_bytes = 0;
        }
        *unflushed_bytes += bytes;
        write()
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            self.files.janitor.close(file, &self.files);
        }
    }
}
