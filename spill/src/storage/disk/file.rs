//! One unlinked file, shared by all streams that have blocks in its directory.
//!
//! Its first write creates it. Closing it can be slow, so its last owner passes it to the cleaner.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{io, mem};

use memweir_tracker::{Lock, SpillCache};

use super::device::Device;
use super::directory::{self, Directory};
use crate::os;
use crate::storage::SpillError;

/// Without direct I/O, the most bytes of a main file that may be dirty in the page cache, where they
/// count against the process's cgroup and cannot be reclaimed.
const MAX_UNFLUSHED_BYTES: usize = 8 << 20;

/// What all files of a store share. The counters guard no other data, so they need no ordering.
pub(crate) struct Files {
    pub is_direct: bool,
    pub open: AtomicUsize,
    pub created: AtomicU64,
    /// The disk space of all files under the same total quota. It rises before the file system's
    /// free space falls, and falls after that has risen, so their sum is never too low.
    pub allocated_bytes: Arc<AtomicI64>,
    /// The size of its cached files, which is its part of [`SpillCache::cached_bytes`].
    pub cached_bytes: AtomicI64,
    /// All that was ever written to them.
    pub cache_written_bytes: AtomicU64,
}

impl Files {
    pub fn new(is_direct: bool, allocated_bytes: Arc<AtomicI64>) -> Self {
        let (open, created, cached_bytes, cache_written_bytes) = Default::default();
        Self { is_direct, open, created, allocated_bytes, cached_bytes, cache_written_bytes }
    }

    fn count_allocated(&self, change_bytes: i64, is_cached: bool) {
        self.allocated_bytes.fetch_add(change_bytes, Relaxed);
        if is_cached {
            self.cached_bytes.fetch_add(change_bytes, Relaxed);
            SpillCache::count(change_bytes);
        }
    }
}

pub(crate) struct SpillFile {
    pub files: Arc<Files>,
    pub directory: Directory,
    pub device: Arc<Device>,
    /// Its blocks are meant to stay in the page cache.
    pub is_cached: bool,
    /// What was written to a cached file since it was last evicted, up to its size.
    dirty_bytes: Lock<i64>,
    file: OnceLock<File>,
    /// Its part of [`Files::allocated_bytes`].
    allocated_bytes: AtomicI64,
    /// Held to create the file, and for each write to a main file that is not direct.
    unflushed_bytes: Lock<usize>,
}

impl SpillFile {
    pub(super) fn new(
        files: Arc<Files>,
        directory: Directory,
        device: Arc<Device>,
        is_cached: bool,
    ) -> Self {
        let (dirty_bytes, file, allocated_bytes, unflushed_bytes) = Default::default();
        Self {
            files,
            directory,
            device,
            is_cached,
            dirty_bytes,
            file,
            allocated_bytes,
            unflushed_bytes,
        }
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
        if self.files.is_direct && !self.is_cached {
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
            self.count_dirty(0);
        }
    }

    pub(super) fn count_allocated(&self, change_bytes: i64) {
        self.allocated_bytes.fetch_add(change_bytes, Relaxed);
        self.files.count_allocated(change_bytes, self.is_cached);
    }

    /// Notes a write that has ended.
    pub fn count_written(&self, bytes: u64) {
        if self.is_cached {
            self.files.cache_written_bytes.fetch_add(bytes, Relaxed);
            self.count_dirty(bytes as i64);
        }
    }

    fn count_dirty(&self, written_bytes: i64) {
        let dirty_bytes = &mut *self.dirty_bytes.lock();
        let new_bytes =
            (*dirty_bytes + written_bytes).min(self.allocated_bytes.load(Relaxed).max(0));
        SpillCache::count_dirty(new_bytes - mem::replace(dirty_bytes, new_bytes));
    }

    /// Writes a cached file to disk, and drops its pages. A block that this loses fails its check.
    pub(super) fn evict(&self) {
        let dirty_bytes = mem::take(&mut *self.dirty_bytes.lock());
        if let Some(file) = self.file.get()
            && dirty_bytes > 0
            && let Err(error) = os::flush(file)
        {
            tracing::warn!(%error, "cannot write a cached spill file back");
        }
        SpillCache::count_dirty(-dirty_bytes);
    }

    /// Runs `call`. If it is a write that would leave too much dirty, flushes the file first.
    pub fn within_unflushed_cap(
        &self,
        write_bytes: Option<usize>,
        call: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        let buffered = self.file.get().filter(|_| !self.files.is_direct && !self.is_cached);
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
        let (files, is_cached) = (Arc::clone(&self.files), self.is_cached);
        let change_bytes = -*self.allocated_bytes.get_mut();
        let Some(file) = self.file.take() else {
            return files.count_allocated(change_bytes, is_cached);
        };
        let dirty_bytes = *self.dirty_bytes.lock();
        self.device.cleaner.close_now(move || {
            drop(file);
            SpillCache::count_dirty(-dirty_bytes);
            files.count_allocated(change_bytes, is_cached);
            files.open.fetch_sub(1, Relaxed);
        });
    }
}
