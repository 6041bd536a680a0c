//! The files of one directory, and which of them takes a block.
//!
//! The *main* file takes what I/O threads write. *Cached* files take what appending threads write
//! into the page cache. No file is used both ways, since direct I/O would flush and drop cached pages.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::cache::Allowance;
use super::extents::Extents;
use super::file::SpillFile;

/// A buffered write locks its whole file, so threads take different ones.
const CACHED_FILES: usize = 4;
pub(super) const FILES_PER_DIRECTORY: usize = CACHED_FILES + 1;
const MAIN: usize = CACHED_FILES;

pub(super) struct Volume {
    pub file: Arc<SpillFile>,
    pub extents: Extents,
}

/// A slot has a volume only while that holds a block.
#[derive(Default)]
pub(super) struct Volumes(pub [Option<Volume>; FILES_PER_DIRECTORY]);

/// Room for one block.
pub(super) struct Taken {
    pub slot: usize,
    pub file: Arc<SpillFile>,
    pub offset: u64,
    /// The range that the main file grew by.
    pub growth: Option<Range<u64>>,
}

/// The slot of the cached file that this thread grows.
fn own_slot() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SLOT: usize = THREADS.fetch_add(1, Relaxed) % CACHED_FILES);
    SLOT.with(|slot| *slot)
}

impl Volumes {
    pub fn live_bytes(&self) -> u64 {
        self.0.iter().flatten().map(|volume| volume.extents.live_bytes).sum()
    }

    /// Finds room for `bytes`, in a cached file if `allowance` permits. `new` makes a volume that is
    /// cached or not.
    pub fn take(
        &mut self,
        bytes: u64,
        allowance: Allowance,
        new: impl Fn(bool) -> Volume,
    ) -> Option<Taken> {
        if let Allowance::Grow(room_bytes) = allowance
            && let Some(taken) = self.reuse(bytes).or_else(|| self.grow(bytes, room_bytes, &new))
        {
            return Some(taken);
        }
        let Volume { file, extents } = self.0[MAIN].get_or_insert_with(|| new(false));
        let (offset, growth) = extents.take(bytes)?;
        Some(Taken { slot: MAIN, file: Arc::clone(file), offset, growth })
    }

    /// Writing over cached pages costs half as much as new ones, and their old contents never reach
    /// the disk.
    fn reuse(&mut self, bytes: u64) -> Option<Taken> {
        let own = own_slot();
        (own..CACHED_FILES).chain(0..own).find_map(|slot| {
            let Volume { file, extents } = self.0[slot].as_mut()?;
            let offset = extents.take_free(bytes)?;
            Some(Taken { slot, file: Arc::clone(file), offset, growth: None })
        })
    }

    fn grow(&mut self, bytes: u64, room_bytes: u64, new: impl Fn(bool) -> Volume) -> Option<Taken> {
        if bytes > room_bytes {
            return None;
        }
        let slot = own_slot();
        let Volume { file, extents } = self.0[slot].get_or_insert_with(|| new(true));
        let (offset, grown_bytes) = extents.take_vacant(bytes, room_bytes)?;
        file.count_allocated(grown_bytes as i64);
        Some(Taken { slot, file: Arc::clone(file), offset, growth: None })
    }
}
