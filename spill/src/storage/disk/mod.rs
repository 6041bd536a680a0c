//! Where blocks go: a directory for each stripe, and a file and an offset for each block.
//!
//! A file is closed soon after its last block is freed. Nothing here waits for the disk except the steps in
//! `upkeep`, which the cleaner calls.

mod cache;
mod cleaner;
mod device;
mod directory;
mod extents;
mod file;
mod pace;
mod ranges;
mod stalls;
mod stripes;
mod upkeep;
mod volumes;

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub(super) use cache::PageCache;
use cache::{Allowance, TRUSTED_AGE};
pub(super) use cleaner::Cleaner;
pub(super) use device::Device;
pub(super) use directory::{Directory, check_directories, usable_bytes};
use extents::Extents;
pub(super) use file::{Files, SpillFile};
use memweir_tracker::{Lock, untracked};
pub(super) use pace::Pace;
use stripes::{Condition, Stripes};
use upkeep::Upkeep;
use volumes::{Bounds, FILES_PER_DIRECTORY, Taken, Volume, Volumes};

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
    /// For each directory.
    devices: Vec<Arc<Device>>,
    /// `None` if no block is to be cached.
    cache: Option<Arc<PageCache>>,
    max_file_bytes: u64,
    state: Lock<State>,
}

struct State {
    /// For each directory.
    volumes: Vec<Volumes>,
    /// For each directory.
    upkeep: Vec<Upkeep>,
    stripes: Stripes,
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
        devices: Vec<Arc<Device>>,
        cache: Option<Arc<PageCache>>,
    ) -> Self {
        let most_files = (directories.len() * FILES_PER_DIRECTORY) as u64;
        let max_file_bytes = os::max_file_bytes().min(i64::MAX as u64 / most_files);
        let state = Lock::new(State {
            volumes: directories.iter().map(|_| Volumes::default()).collect(),
            stripes: Stripes::new(directories.len()),
            upkeep: vec![Upkeep::default(); directories.len()],
        });
        Self { files: Arc::new(files), directories, devices, cache, max_file_bytes, state }
    }

    /// Finds room for `bytes`, a positive number of pages. A directory's files keep to its share of
    /// `quota_bytes` while they have gaps.
    pub fn place(
        self: &Arc<Self>,
        bytes: u64,
        quota_bytes: u64,
    ) -> Result<(Address, Place), SpillError> {
        let (count, allowance) = (self.directories.len(), self.allowance(TRUSTED_AGE));
        let now = Instant::now();
        let state = &mut *self.state.lock();
        let first = state.stripes.next(|index| self.condition(index));
        // A directory that seems full is still tried last, since only a write can tell.
        for overfill in [false, true] {
            for directory in (first..first + count).map(|turn| turn % count) {
                let Directory { usable_bytes, in_ram, .. } = self.directories[directory];
                let volumes = &mut state.volumes[directory];
                if !overfill && volumes.live_bytes() + bytes > usable_bytes {
                    continue;
                }
                let bounds = Bounds {
                    // A file in RAM cannot be written back to make room.
                    allowance: if in_ram { Allowance::Evict } else { allowance },
                    budget_bytes: usable_bytes.min(quota_bytes / count as u64),
                    is_nearly_full: self.directories[directory].is_nearly_full(),
                    bypasses_cache: self.devices[directory].stalls.lock().bypasses_cache(now),
                };
                let new = |is_cached| self.new_volume(directory, is_cached);
                let Some(Taken { slot, file, offset, growth }) = volumes.take(bytes, bounds, new)
                else {
                    continue;
                };
                state.stripes.add(directory, bytes);
                if file.is_cached {
                    self.watch(state, directory);
                }
                let address = self.join(directory * FILES_PER_DIRECTORY + slot, offset);
                let bytes = bytes as usize;
                return Ok((address, Place { directory, file, offset, bytes, growth }));
            }
        }
        let cause = io::Error::from_raw_os_error(os::EFBIG);
        Err(SpillError::from_io("write", &self.directories[first].path, cause))
    }

    fn allowance(&self, max_age: Duration) -> Allowance {
        let own_bytes = self.files.cached_bytes.load(Relaxed).cast_unsigned();
        self.cache.as_ref().map_or(Allowance::Evict, |cache| cache.allowance(own_bytes, max_age))
    }

    fn condition(&self, directory: usize) -> Condition {
        Condition {
            is_nearly_full: self.directories[directory].is_nearly_full(),
            nanos_per_byte: self.devices[directory].pace.lock().nanos_per_byte(Instant::now()),
        }
    }

    /// The pace of the disk that takes blocks now.
    pub fn nanos_per_byte(&self) -> f64 {
        let directory = self.state.lock().stripes.current();
        self.condition(directory).nanos_per_byte
    }

    fn new_volume(&self, index: usize, is_cached: bool) -> Volume {
        let (directory, device) =
            (self.directories[index].clone(), Arc::clone(&self.devices[index]));
        let file = SpillFile::new(Arc::clone(&self.files), directory, device, is_cached);
        Volume { extents: Extents::new(self.max_file_bytes), file: Arc::new(file) }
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
                // A cached file is worth reusing, and the cleaner is watching it already.
                if volume.file.is_cached {
                    continue;
                }
                let directory = number / FILES_PER_DIRECTORY;
                if volume.extents.live_bytes > 0 {
                    if volume.extents.has_surplus() {
                        self.request_trim(state, directory);
                    }
                } else if self.files.open.load(Relaxed) <= 2 * self.most_files() {
                    *state.slot(number) = None;
                } else {
                    // The cleaner is behind with closing, so reuse this file until it catches up.
                    self.watch(state, directory);
                }
            }
        });
    }
}
