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
pub(super) const MAIN: usize = CACHED_FILES;

pub(super) struct Volume {
    pub file: Arc<SpillFile>,
    pub extents: Extents,
}

/// A slot has a volume while that holds a block, and at most until the cleaner next looks.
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

/// What limits the choice of a file.
pub(super) struct Bounds {
    pub allowance: Allowance,
    /// All files together grow past this only for a block that fits in no gap.
    pub budget_bytes: u64,
    pub is_nearly_full: bool,
    /// Writes to the page cache have stalled lately.
    pub bypasses_cache: bool,
}

/// The slot of the cached file that this thread grows.
fn own_slot() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SLOT: usize = THREADS.fetch_add(1, Relaxed) % CACHED_FILES);
    SLOT.with(|slot| *slot)
}

fn allocated_bytes(volumes: &[Option<Volume>]) -> u64 {
    volumes.iter().flatten().map(|volume| volume.extents.allocated_bytes()).sum()
}

impl Volume {
    /// A write to a file that is being punched could make the appending thread wait for the disk.
    fn unless_punched(&mut self) -> Option<&mut Self> {
        (!self.extents.is_being_punched()).then_some(self)
    }
}

impl Volumes {
    pub fn live_bytes(&self) -> u64 {
        self.0.iter().flatten().map(|volume| volume.extents.live_bytes).sum()
    }

    /// Finds room for `bytes`, in a cached file if `bounds` permit. `new` makes a volume that is
    /// cached or not.
    pub fn take(
        &mut self,
        bytes: u64,
        bounds: Bounds,
        new: impl Fn(bool) -> Volume,
    ) -> Option<Taken> {
        let Bounds { allowance, budget_bytes, is_nearly_full, bypasses_cache } = bounds;
        let main_budget_bytes = budget_bytes.saturating_sub(allocated_bytes(&self.0[..MAIN]));
        let unused_bytes = main_budget_bytes.saturating_sub(allocated_bytes(&self.0[MAIN..]));
        // When space is short, the gaps of all files are filled before any file grows.
        let is_short = is_nearly_full || unused_bytes < bytes;
        if let Allowance::Grow(room_bytes) = allowance
            && (is_short || !bypasses_cache)
        {
            let room_bytes = if is_short { 0 } else { room_bytes.min(unused_bytes) };
            if let Some(taken) = self.reuse(bytes).or_else(|| self.grow(bytes, room_bytes, &new)) {
                return Some(taken);
            }
        }
        let Volume { file, extents } = self.0[MAIN].get_or_insert_with(|| new(false));
        let (offset, growth) = extents.take(bytes, main_budget_bytes)?;
        Some(Taken { slot: MAIN, file: Arc::clone(file), offset, growth })
    }

    /// Writing over cached pages costs half as much as new ones, and their old contents never reach
    /// the disk.
    fn reuse(&mut self, bytes: u64) -> Option<Taken> {
        let own = own_slot();
        (own..CACHED_FILES).chain(0..own).find_map(|slot| {
            let Volume { file, extents } = self.0[slot].as_mut()?.unless_punched()?;
            let offset = extents.take_free(bytes)?;
            Some(Taken { slot, file: Arc::clone(file), offset, growth: None })
        })
    }

    fn grow(&mut self, bytes: u64, room_bytes: u64, new: impl Fn(bool) -> Volume) -> Option<Taken> {
        if bytes > room_bytes {
            return None;
        }
        let slot = own_slot();
        let Volume { file, extents } =
            self.0[slot].get_or_insert_with(|| new(true)).unless_punched()?;
        let (offset, grown_bytes) = extents.take_vacant(bytes, room_bytes)?;
        file.count_allocated(grown_bytes as i64);
        Some(Taken { slot, file: Arc::clone(file), offset, growth: None })
    }
}
