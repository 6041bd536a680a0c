//! What a cleaner does for a directory: it gives back empty files, surplus file space, and page cache
//! that no longer fits.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::cache::{Allowance, MEASURE_INTERVAL};
use super::extents::Extents;
use super::volumes::{FILES_PER_DIRECTORY, MAIN};
use super::{Disk, State};

/// The jobs that a directory's cleaner has been given.
#[derive(Clone, Default)]
pub(super) struct Upkeep {
    trim_requested: bool,
    is_watched: bool,
}

impl Disk {
    pub(super) fn request_trim(self: &Arc<Self>, state: &mut State, directory: usize) {
        if !mem::replace(&mut state.upkeep[directory].trim_requested, true) {
            let disk = Arc::downgrade(self);
            let step = move || disk.upgrade().is_some_and(|disk| disk.trim_step(directory));
            self.devices[directory].cleaner.trim_later(step);
        }
    }

    /// Gives back one surplus range of the main file. Returns `false` when there is none.
    fn trim_step(&self, directory: usize) -> bool {
        let number = directory * FILES_PER_DIRECTORY + MAIN;
        self.punch_hole(number, Extents::take_surplus);
        let state = &mut *self.state.lock();
        let has_surplus = state.slot(number).as_ref().is_some_and(|it| it.extents.has_surplus());
        state.upkeep[directory].trim_requested = has_surplus;
        has_surplus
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
    pub(super) fn watch(self: &Arc<Self>, state: &mut State, directory: usize) {
        if !mem::replace(&mut state.upkeep[directory].is_watched, true) {
            let disk = Arc::downgrade(self);
            self.devices[directory].cleaner.watch(move |is_flush| {
                disk.upgrade().is_some_and(|disk| disk.watch_step(directory, is_flush))
            });
        }
    }

    /// Closes empty files, and evicts or trims the cached ones if memory or space is short. Returns
    /// `false` when there are none.
    fn watch_step(&self, directory: usize, is_flush: bool) -> bool {
        let cached: Vec<_> = {
            let state = &mut *self.state.lock();
            let cached_file = |number| {
                let slot = state.slot(number);
                slot.take_if(|volume| volume.extents.live_bytes == 0);
                let file = &slot.as_ref()?.file;
                file.is_cached.then(|| (number, Arc::clone(file)))
            };
            let numbers = (directory * FILES_PER_DIRECTORY..).take(FILES_PER_DIRECTORY);
            let cached: Vec<_> = numbers.filter_map(cached_file).collect();
            state.upkeep[directory].is_watched = !cached.is_empty();
            cached
        };
        for (number, file) in &cached {
            if self.allowance(MEASURE_INTERVAL) == Allowance::Evict {
                // Free ranges go first, since some file systems then need not write them.
                while self.punch_hole(*number, Extents::take_hole) {}
                file.evict();
            } else if is_flush || file.directory.is_nearly_full() {
                // Only then, since other file systems write a dirty range before they punch it out.
                while self.punch_hole(*number, Extents::take_surplus) {}
            }
        }
        !cached.is_empty()
    }
}
