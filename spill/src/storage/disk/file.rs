//! One unlinked file, shared by all streams that have blocks in its directory.
//!
//! Creating and closing a file can both be slow, so neither happens on a query's thread: the first
//! write creates it, and its last owner passes it to the cleaner.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use memweir_tracker::Lock;

use super::cleaner::Cleaner;
use super::directory::{self, Directory};
use crate::os;
use crate::storage::SpillError;

/// Without direct I/O, the most bytes of one file that may be dirty in the page cache, where they
/// count against the process's cgroup and cannot be reclaimed.
const MAX_UNFLUSHED_BYTES: usize = 8 << 20;

/// What all files of a store share. The counters guard no other data, so they need no ordering.
pub(crate) struct Files {
    pub is_direct: bool,
    pub cleaner: Cleaner,
    pub open: AtomicUsize,
    pub created: AtomicU64,
    /// The disk space of all files under the same total quota. It rises before the file system's
    /// free space falls, and falls after that has risen, so their sum is never too low.
    pub allocated_bytes: Arc<AtomicI64>,
}

pub(crate) struct SpillFile {
    pub files: Arc<Files>,
    pub directory: Directory,
    file: OnceLock<File>,
    /// Its part of [`Files::allocated_bytes`].
    allocated_bytes: AtomicI64,
    /// Held to create the file, and for each write that is not direct.
    unflushed_bytes: Lock<usize>,
}

impl SpillFile {
    pub(super) fn new(files: Arc<Files>, directory: Directory) -> Self {
        let (file, allocated_bytes, unflushed_bytes) = Default::default();
        Self { files, directory, file, allocated_bytes, unflushed_bytes }
    }

    /// The file, created if this is its first use. After a failure, the next call tries again.
    pub fn open(&self) -> Result<&File, SpillError> {
        let _creating = self.file.get().is_none().then(|| self.unflushed_bytes.lock());
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file =
            self.create().map_err(|e| SpillError::from_io("create", &self.directory.path, e))?;
        self.files.open.fetch_add(1, Relaxed);
        self.files.created.fetch_add(1, Relaxed);
        Ok(self.file.get_or_init(|| file))
    }

    fn create(&self) -> io::Result<File> {
        let file = directory::create_file(&self.directory.path)?;
        if self.files.is_direct {
            os::make_direct(&file)?;
        } else {
            // The kernel's read-ahead would fetch other streams' blocks.
            os::disable_read_ahead(&file);
        }
        Ok(file)
    }

    /// Allocates `range` ahead of its writes, since writes that extend a file run one at a time.
    pub fn preallocate(&self, range: Range<u64>) {
        let Some(file) = self.file.get() else { return };
        self.count_allocated((range.end - range.start) as i64);
        if !self.directory.in_ram {
            os::preallocate(file, range);
        }
    }

    /// Gives `range` back to the file system.
    pub(super) fn punch_hole(&self, range: Range<u64>) {
        if let Some(file) = self.file.get() {
            os::punch_hole(file, range.clone());
            self.count_allocated(-((range.end - range.start) as i64));
        }
    }

    fn count_allocated(&self, change_bytes: i64) {
        self.allocated_bytes.fetch_add(change_bytes, Relaxed);
        self.files.allocated_bytes.fetch_add(change_bytes, Relaxed);
    }

    /// Runs `call`. If it is a write that would leave too much dirty, flushes the file first.
    pub fn within_unflushed_cap(
        &self,
        write_bytes: Option<usize>,
        call: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        let buffered = self.file.get().filter(|_| !self.files.is_direct);
        let Some((file, bytes)) = buffered.zip(write_bytes) else { return call() };
        let mut unflushed_bytes = self.unflushed_bytes.lock();
        if *unflushed_bytes + bytes > MAX_UNFLUSHED_BYTES {
            os::flush(file)?;
            *unflushed_bytes = 0;
        }
        *unflushed_bytes += bytes;
        call()
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        let Some(file) = self.file.take() else { return };
        let (files, allocated_bytes) = (Arc::clone(&self.files), *self.allocated_bytes.get_mut());
        self.files.cleaner.close_now(move || {
            drop(file);
            files.allocated_bytes.fetch_sub(allocated_bytes, Relaxed);
            files.open.fetch_sub(1, Relaxed);
        });
    }
}
