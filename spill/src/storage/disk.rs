//! Where blocks go: one file per directory, filled a stripe at a time.
//!
//! A directory has a file only while it holds a block. Nothing here waits for the disk except
//! [`Disk::trim_step`], which the janitor calls.

use std::ops::Range;
use std::sync::Arc;

use memweir_tracker::untracked;
use rustix::io::Errno;

use super::directory::{self, Directory};
use super::extents::Extents;
use super::file::{Files, SpillFile};
use super::{PAGE_BYTES, SpillError};
use crate::lock::Mutex;

/// Written to one directory before moving to the next: long enough for writes to merge.
const STRIPE_BYTES: u64 = 1 << 20;

/// A directory and an offset in its file. No two live blocks of a store share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Address(u64);

/// Where a block lies.
pub(super) struct Place {
    pub file: Arc<SpillFile>,
    pub offset: u64,
    /// A range to preallocate before the block is written.
    pub fresh: Option<Range<u64>>,
}

pub(super) struct Disk {
    pub files: Arc<Files>,
    pub directories: Vec<Directory>,
    quota_bytes: u64,
    max_file_bytes: u64,
    state: Mutex<State>,
}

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
    pub fn new(files: Files, directories: Vec<Directory>, quota_bytes: u64) -> Self {
        let addressable = i64::MAX as u64 / directories.len() as u64;
        let volumes = directories.iter().map(|_| None).collect();
        Self {
            files: Arc::new(files),
            directories,
            quota_bytes,
            max_file_bytes: directory::max_file_bytes().min(addressable),
            state: Mutex::new(State {
                volumes,
                current: 0,
                striped_bytes: 0,
                trim_requested: false,
            }),
        }
    }

    /// Finds room for `bytes`, a positive number of pages.
    pub fn place(&self, bytes: u64) -> Result<(Address, Place), SpillError> {
        let state = &mut *self.state.lock();
        let count = self.directories.len();
        let first = state.current + usize::from(state.striped_bytes >= STRIPE_BYTES);
        // Directories that are nearly full come last: only the write can tell for certain.
        for overfill in [false, true] {
            for index in (first..first + count).map(|turn| turn % count) {
                let slot = &mut state.volumes[index];
                let live_bytes = slot.as_ref().map_or(0, |volume| volume.extents.live_bytes());
                if !overfill && live_bytes + bytes > self.directories[index].usable_bytes {
                    continue;
                }
                let volume = slot.get_or_insert_with(|| self.new_volume(index));
                let Some(grant) = volume.extents.take(bytes) else { continue };
                if index != state.current {
                    (state.current, state.striped_bytes) = (index, 0);
                }
                state.striped_bytes += bytes;
                let page = grant.offset / PAGE_BYTES as u64;
                let file = Arc::clone(&volume.file);
                let place = Place { file, offset: grant.offset, fresh: grant.fresh };
                return Ok((Address(page * count as u64 + index as u64), place));
            }
        }
        Err(SpillError::from_io("write", &self.directories[state.current].path, Errno::FBIG.into()))
    }

    fn new_volume(&self, index: usize) -> Volume {
        let directory = self.directories[index].clone();
        let share_bytes = self.quota_bytes / self.directories.len() as u64;
        Volume {
            extents: Extents::new(share_bytes.min(directory.usable_bytes), self.max_file_bytes),
            file: Arc::new(SpillFile::new(Arc::clone(&self.files), directory)),
        }
    }

    /// The file space that blocks hold.
    pub fn live_bytes(&self) -> u64 {
        self.state.lock().volumes.iter().flatten().map(|volume| volume.extents.live_bytes()).sum()
    }

    /// The directory's index and the offset in its file.
    pub fn split(&self, Address(address): Address) -> (usize, u64) {
        let count = self.directories.len() as u64;
        ((address % count) as usize, address / count * PAGE_BYTES as u64)
    }

    /// Where the block at `address` lies, which must not have been released.
    pub fn find(&self, address: Address) -> Result<Place, SpillError> {
        let (index, offset) = self.split(address);
        match &self.state.lock().volumes[index] {
            Some(volume) => Ok(Place { file: Arc::clone(&volume.file), offset, fresh: None }),
            None => Err(self.corrupt(address, "is in no file")),
        }
    }

    pub fn corrupt(&self, address: Address, problem: &'static str) -> SpillError {
        let (index, offset) = self.split(address);
        SpillError::Corrupt {
            directory: Arc::clone(&self.directories[index].path),
            offset,
            problem,
        }
    }

    /// Frees blocks, given with their sizes. No write to them may be in flight.
    pub fn release(self: &Arc<Self>, blocks: impl Iterator<Item = (Address, u64)>) {
        untracked(|| {
            let state = &mut *self.state.lock();
            for (address, bytes) in blocks {
                let (index, offset) = self.split(address);
                let Some(volume) = &mut state.volumes[index] else { continue };
                volume.extents.give_back(offset..offset + bytes);
                if volume.extents.live_bytes() == 0 {
                    state.volumes[index] = None;
                } else if !state.trim_requested && volume.extents.has_surplus() {
                    state.trim_requested = true;
                    self.files.janitor.trim_later(self);
                }
            }
        });
    }

    /// Gives one surplus range back to the file system. Returns `false` when there is none.
    pub fn trim_step(&self) -> bool {
        let mut state = self.state.lock();
        let surplus = state.volumes.iter_mut().enumerate().find_map(|(index, volume)| {
            let volume = volume.as_mut()?;
            Some((index, volume.extents.take_surplus()?, Arc::clone(&volume.file)))
        });
        state.trim_requested = surplus.is_some();
        drop(state);

        let Some((index, range, file)) = surplus else { return false };
        file.punch(range.clone());
        // The directory may have been emptied, and given a new file, in the meantime.
        if let Some(volume) = &mut self.state.lock().volumes[index]
            && Arc::ptr_eq(&volume.file, &file)
        {
            volume.extents.vacate(range);
        }
        true
    }
}
