//! What the cleaner does for a disk: it gives back surplus file space, and page cache that no longer fits.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::cache::Allowance;
use super::extents::Extents;
use super::volumes::Volume;
use super::{Disk, State};

impl Disk {
    pub(super) fn request_trim(self: &Arc<Self>, state: &mut State) {
        if !mem::replace(&mut state.trim_requested, true) {
            let disk = Arc::downgrade(self);
            self.files.cleaner.trim_later(move || disk.upgrade().is_some_and(|it| it.trim_step()));
        }
    }

    /// Gives one surplus range back to the file system. Returns `false` when there is none.
    fn trim_step(&self) -> bool {
        let number = {
            let state = &mut *self.state.lock();
            let found = (0..self.most_files()).find(|&number| {
                state.slot(number).as_ref().is_some_and(|volume| volume.extents.has_surplus())
            });
            state.trim_requested = found.is_some();
            found
        };
        number.inspect(|&number| _ = self.punch_hole(number, Extents::take_surplus)).is_some()
    }

    /// Punches out the range that `choose` sets aside in a file. Returns whether there was one.
    fn punch_hole(&self, number: usize, choose: fn(&mut Extents) -> Option<Range<u64>>) -> bool {
        let chosen = (self.state.lock().slot(number).as_mut())
            .and_then(|volume| Some((choose(&mut volume.extents)?, Arc::clone(&volume.file))));
        let Some((range, file)) = chosen else { return false };
        file.punch_hole(range.clone());
        // The file may have been emptied, and replaced, in the meantime.
        if let Some(volume) = self.state.lock().slot(number)
            && Arc::ptr_eq(&volume.file, &file)
        {
            volume.extents.vacate(range);
        }
        true
    }

    /// Memory can run short while nothing is appended, so the cleaner has to look.
    pub(super) fn watch(self: &Arc<Self>, state: &mut State) {
        if !mem::replace(&mut state.is_watched, true) {
            let disk = Arc::downgrade(self);
            self.files.cleaner.watch(move || disk.upgrade().is_some_and(|it| it.watch_step()));
        }
    }

    /// Evicts the cached files if they no longer fit. Returns `false` when there are none.
    fn watch_step(&self) -> bool {
        let cached: Vec<_> = {
            let state = &mut *self.state.lock();
            let cached_file = |number| {
                let Volume { file, extents } = state.slot(number).as_ref()?;
                (file.is_cached && extents.live_bytes > 0).then(|| (number, Arc::clone(file)))
            };
            let cached: Vec<_> = (0..self.most_files()).filter_map(cached_file).collect();
            state.is_watched = !cached.is_empty();
            cached
        };
        if !cached.is_empty() && self.allowance() == Allowance::Evict {
            for (number, file) in &cached {
                // Free ranges go first, so that they are not written.
                while self.punch_hole(*number, Extents::take_hole) {}
                file.evict();
            }
        }
        !cached.is_empty()
    }
}
