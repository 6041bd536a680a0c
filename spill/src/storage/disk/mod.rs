//! Where blocks go: a directory for each stripe, and a file and an offset for each block.
//!
//! A file exists only while it holds a block. Nothing here waits for the disk except the steps in
//! `upkeep`, which the cleaner calls.

mod cache;
mod cleaner;
mod directory;
mod extents;
mod file;
mod pace;
mod ranges;
mod stripes;
mod upkeep;
mod volumes;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use cache::Allowance;
pub(super) use cache::PageCache;
pub(super) use cleaner::Cleaner;
pub(super) use directory::{Directory, check_directories, usable_bytes};
use extents::Extents;
pub(super) use file::{Files, SpillFile};
use memweir_tracker::{Lock, untracked};
pub(super) use pace::Pace;
use stripes::{Condition, Stripes};
use volumes::{FILES_PER_DIRECTORY, Taken, Volume, Volumes};

use super::{PAGE_BYTES, SpillError};
use crate::os;

/// A file and an offset in it. No two live blocks of a store share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Address(u64);

/// Where a block lies.
pub(crate) struct Place {
    pub directory: usize,
    pub file: Arc<SpillFile>,
    pub offset: u64,
    pub bytes: usize,
    /// The range that the file grew by for this block, to preallocate before the write.
    pub growth: Option<Range<u64>>,
}

pub(crate) struct Disk {
    pub files: Arc<Files>,
    pub directories: Vec<Directory>,
    /// Of each directory's disk.
    paces: Vec<Arc<Lock<Pace>>>,
    /// `None` if no block is to be cached.
    cache: Option<Arc<PageCache>>,
    max_file_bytes: u64,
    state: Lock<State>,
}

struct State {
    /// For each directory.
    volumes: Vec<Volumes>,
    stripes: Stripes,
    trim_requested: bool,
    /// The cleaner checks at intervals that the cached files still fit.
    is_watched: bool,
}

impl State {
    /// The slot for the file that has this number.
    fn slot(&mut self, file: usize) -> &mut Option<Volume> {
        &mut self.volumes[file / FILES_PER_DIRECTORY].0[file % FILES_PER_DIRECTORY]
    }
}

impl Disk {
    pub fn new(
        files: Files,
        directories: Vec<Directory>,
        paces: Vec<Arc<Lock<Pace>>>,
        cache: Option<Arc<PageCache>>,
    ) -> Self {
        let most_files = (directories.len() * FILES_PER_DIRECTORY) as u64;
        let max_file_bytes = os::max_file_bytes().min(i64::MAX as u64 / most_files);
        let state = Lock::new(State {
            volumes: directories.iter().map(|_| Volumes::default()).collect(),
            stripes: Stripes::new(directories.len()),
            trim_requested: false,
            is_watched: false,
        });
        Self { files: Arc::new(files), directories, paces, cache, max_file_bytes, state }
    }

    /// Finds room for `bytes`, a positive number of pages. A new file preallocates no more than its
    /// share of `quota_bytes`.
    pub fn place(
        self: &Arc<Self>,
        bytes: u64,
        quota_bytes: u64,
    ) -> Result<(Address, Place), SpillError> {
        let state = &mut *self.state.lock();
        let (count, allowance) = (self.directories.len(), self.allowance());
        let first = state.stripes.next(|index| self.condition(index));
        // A directory that seems full is still tried last, since only a write can tell.
        for overfill in [false, true] {
            for directory in (first..first + count).map(|turn| turn % count) {
                let Directory { usable_bytes, in_ram, .. } = self.directories[directory];
                let volumes = &mut state.volumes[directory];
                if !overfill && volumes.live_bytes() + bytes > usable_bytes {
                    continue;
                }
                // A file in RAM cannot be written back to make room.
                let allowance = if in_ram { Allowance::Evict } else { allowance };
                let new = |is_cached| self.new_volume(directory, quota_bytes, is_cached);
                let Some(Taken { slot, file, offset, growth }) =
                    volumes.take(bytes, allowance, new)
                else {
                    continue;
                };
                state.stripes.add(directory, bytes);
                if file.is_cached {
                    self.watch(state);
                }
                let address = self.join(directory * FILES_PER_DIRECTORY + slot, offset);
                let bytes = bytes as usize;
                return Ok((address, Place { directory, file, offset, bytes, growth }));
            }
        }
        let cause = io::Error::from_raw_os_error(os::EFBIG);
        Err(SpillError::from_io("write", &self.directories[first].path, cause))
    }

    fn allowance(&self) -> Allowance {
        let own_bytes = self.files.cached_bytes.load(Relaxed).cast_unsigned();
        self.cache.as_ref().map_or(Allowance::Evict, |cache| cache.allowance(own_bytes))
    }

    fn condition(&self, directory: usize) -> Condition {
        Condition {
            is_nearly_full: self.directories[directory].is_nearly_full(),
            nanos_per_byte: self.paces[directory].lock().nanos_per_byte(Instant::now()),
        }
    }

    /// The pace of the disk that takes blocks now.
    pub fn nanos_per_byte(&self) -> f64 {
        let directory = self.state.lock().stripes.current();
        self.condition(directory).nanos_per_byte
    }

    fn new_volume(&self, index: usize, quota_bytes: u64, is_cached: bool) -> Volume {
        let directory = self.directories[index].clone();
        let share_bytes = quota_bytes / self.directories.len() as u64;
        Volume {
            extents: Extents::new(share_bytes.min(directory.usable_bytes), self.max_file_bytes),
            file: Arc::new(SpillFile::new(Arc::clone(&self.files), directory, is_cached)),
        }
    }

    /// The file space that blocks hold.
    pub fn live_bytes(&self) -> u64 {
        self.state.lock().volumes.iter().map(Volumes::live_bytes).sum()
    }

    /// Files are numbered from zero, a directory at a time.
    fn most_files(&self) -> usize {
        self.directories.len() * FILES_PER_DIRECTORY
    }

    fn join(&self, file: usize, offset: u64) -> Address {
        Address(offset / PAGE_BYTES as u64 * self.most_files() as u64 + file as u64)
    }

    /// The file's number and the offset in it.
    pub fn split(&self, Address(address): Address) -> (usize, u64) {
        let count = self.most_files() as u64;
        ((address % count) as usize, address / count * PAGE_BYTES as u64)
    }

    /// Where the block of `bytes` at `address` lies, which must not have been released.
    pub fn find(&self, address: Address, bytes: u64) -> Result<Place, SpillError> {
        let (number, offset) = self.split(address);
        let file = self.state.lock().slot(number).as_ref().map(|volume| Arc::clone(&volume.file));
        let file = file.ok_or_else(|| self.corrupt(address, "is in no file"))?;
        let directory = number / FILES_PER_DIRECTORY;
        Ok(Place { directory, file, offset, bytes: bytes as usize, growth: None })
    }

    pub fn corrupt(&self, address: Address, problem: &'static str) -> SpillError {
        let (number, offset) = self.split(address);
        let directory = Arc::clone(&self.directories[number / FILES_PER_DIRECTORY].path);
        SpillError::Corrupt { directory, offset, problem }
    }

    /// Frees blocks, given with their sizes. No write to them may be in flight.
    pub fn release(self: &Arc<Self>, blocks: impl Iterator<Item = (Address, u64)>) {
        untracked(|| {
            let state = &mut *self.state.lock();
            for (address, bytes) in blocks {
                let (number, offset) = self.split(address);
                let Some(volume) = state.slot(number) else { continue };
                volume.extents.give_back(offset..offset + bytes);
                if volume.extents.live_bytes == 0 {
                    *state.slot(number) = None;
                } else if volume.extents.has_surplus() {
                    self.request_trim(state);
                }
            }
        });
    }
}
