//! Where blocks go: one file per directory, filled a stripe at a time.
//!
//! A directory has a file only while it holds a block. Nothing here waits for the disk except
//! [`Disk::trim_step`], which the cleaner calls.

mod cleaner;
mod directory;
mod extents;
mod file;
mod ranges;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(super) use cleaner::Cleaner;
pub(super) use directory::{Directory, check_directories, usable_bytes};
use extents::Extents;
pub(super) use file::{Files, SpillFile};
use memweir_tracker::{Lock, untracked};

use super::{PAGE_BYTES, SpillError};
use crate::os;

/// Written to one directory before moving to the next: long enough for writes to merge.
const STRIPE_BYTES: u64 = 1 << 20;

/// A directory and an offset in its file. No two live blocks of a store share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Address(u64);

/// Where a block lies.
pub(crate) struct Place {
    pub file: Arc<SpillFile>,
    pub offset: u64,
    pub bytes: usize,
    /// The range that the file grew by for this block, to preallocate before the write.
    pub growth: Option<Range<u64>>,
}

pub(crate) struct Disk {
    pub files: Arc<Files>,
    pub directories: Vec<Directory>,
    max_file_bytes: u64,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// One for each directory.
    volumes: Vec<Option<Volume>>,
    current: usize,
    striped_bytes: u64,
    trim_requested: bool,
}

struct Volume {
    file: Arc<SpillFile>,
    extents: Extents,
}

impl Disk {
    pub fn new(files: Files, directories: Vec<Directory>) -> Self {
        let max_file_bytes = os::max_file_bytes().min(i64::MAX as u64 / directories.len() as u64);
        let volumes = directories.iter().map(|_| None).collect();
        let state = Lock::new(State { volumes, ..State::default() });
        Self { files: Arc::new(files), directories, max_file_bytes, state }
    }

    /// Finds room for `bytes`, a positive number of pages. A new file preallocates no more than its
    /// share of `quota_bytes`.
    pub fn place(&self, bytes: u64, quota_bytes: u64) -> Result<(Address, Place), SpillError> {
        let state = &mut *self.state.lock();
        let count = self.directories.len();
        let first = state.current + usize::from(state.striped_bytes >= STRIPE_BYTES);
        // A directory that seems full is still tried last, since only a write can tell.
        for overfill in [false, true] {
            for index in (first..first + count).map(|turn| turn % count) {
                let slot = &mut state.volumes[index];
                let live_bytes = slot.as_ref().map_or(0, |volume| volume.extents.live_bytes);
                if !overfill && live_bytes + bytes > self.directories[index].usable_bytes {
                    continue;
                }
                let volume = slot.get_or_insert_with(|| self.new_volume(index, quota_bytes));
                let Some((offset, growth)) = volume.extents.take(bytes) else { continue };
                if index != state.current {
                    (state.current, state.striped_bytes) = (index, 0);
                }
                state.striped_bytes += bytes;
                let address = Address(offset / PAGE_BYTES as u64 * count as u64 + index as u64);
                let (file, bytes) = (Arc::clone(&volume.file), bytes as usize);
                return Ok((address, Place { file, offset, bytes, growth }));
            }
        }
        let cause = io::Error::from_raw_os_error(os::EFBIG);
        Err(SpillError::from_io("write", &self.directories[state.current].path, cause))
    }

    fn new_volume(&self, index: usize, quota_bytes: u64) -> Volume {
        let directory = self.directories[index].clone();
        let share_bytes = quota_bytes / self.directories.len() as u64;
        Volume {
            extents: Extents::new(share_bytes.min(directory.usable_bytes), self.max_file_bytes),
            file: Arc::new(SpillFile::new(Arc::clone(&self.files), directory)),
        }
    }

    /// The file space that blocks hold.
    pub fn live_bytes(&self) -> u64 {
        self.state.lock().volumes.iter().flatten().map(|volume| volume.extents.live_bytes).sum()
    }

    /// The directory's index and the offset in its file.
    pub fn split(&self, Address(address): Address) -> (usize, u64) {
        let count = self.directories.len() as u64;
        ((address % count) as usize, address / count * PAGE_BYTES as u64)
    }

    /// Where the block of `bytes` at `address` lies, which must not have been released.
    pub fn find(&self, address: Address, bytes: u64) -> Result<Place, SpillError> {
        let (index, offset) = self.split(address);
        let file = self.state.lock().volumes[index].as_ref().map(|volume| Arc::clone(&volume.file));
        let file = file.ok_or_else(|| self.corrupt(address, "is in no file"))?;
        Ok(Place { file, offset, bytes: bytes as usize, growth: None })
    }

    pub fn corrupt(&self, address: Address, problem: &'static str) -> SpillError {
        let (index, offset) = self.split(address);
        let directory = Arc::clone(&self.directories[index].path);
        SpillError::Corrupt { directory, offset, problem }
    }

    /// Frees blocks, given with their sizes. No write to them may be in flight.
    pub fn release(self: &Arc<Self>, blocks: impl Iterator<Item = (Address, u64)>) {
        untracked(|| {
            let state = &mut *self.state.lock();
            for (address, bytes) in blocks {
                let (index, offset) = self.split(address);
                let Some(volume) = &mut state.volumes[index] else { continue };
                volume.extents.give_back(offset..offset + bytes);
                if volume.extents.live_bytes == 0 {
                    state.volumes[index] = None;
                } else if !state.trim_requested && volume.extents.has_surplus() {
                    state.trim_requested = true;
                    let disk = Arc::downgrade(self);
                    let step = move || disk.upgrade().is_some_and(|disk| disk.trim_step());
                    self.files.cleaner.trim_later(step);
                }
            }
        });
    }

    /// Gives one surplus range back to the file system. Returns `false` when there is none.
    fn trim_step(&self) -> bool {
        let mut state = self.state.lock();
        let surplus = state.volumes.iter_mut().enumerate().find_map(|(index, volume)| {
            let volume = volume.as_mut()?;
            Some((index, volume.extents.take_surplus()?, Arc::clone(&volume.file)))
        });
        state.trim_requested = surplus.is_some();
        drop(state);

        let Some((index, range, file)) = surplus else { return false };
        file.punch_hole(range.clone());
        // The directory may have been emptied, and given a new file, in the meantime.
        if let Some(volume) = &mut self.state.lock().volumes[index]
            && Arc::ptr_eq(&volume.file, &file)
        {
            volume.extents.vacate(range);
        }
        true
    }
}
