//! An external sort from its first item to its last.
//!
//! Merging goes in steps of about a batch, each with its own reservation, so a revocation can come
//! between any two. Items for the caller are decoded in the caller's scope.

use std::collections::VecDeque;
use std::mem::needs_drop;
use std::ops::Range;

use memweir_tracker::{MemTracker, Reservation, Task, untracked};

use super::buffer::Batch;
use super::item::Item;
use super::merge::Merge;
use super::order::{Folder, Order};
use super::plan::{Cost, next_merge};
use super::reader::{READER_BLOCKS, RunReader, bytes_to_decode};
use super::runs::Runs;
use super::shared::{State, Turn};
use super::storage::Storage;
use super::writer::{Run, RunWriter, bytes_to_write};
use crate::error::Error;

const LARGEST_FAN_IN: usize = 512;

pub(super) struct Sorting<T> {
    pub(super) runs: Runs<T>,
    merge: Option<Merge<T>>,
    /// Set while the merge makes a run, and is not the last one.
    pass: Option<Pass<T>>,
    /// Folds the output, which may pass from the buffer to a merge in mid-key.
    folder: Folder<T>,
    storage: Storage,
}

struct Pass<T> {
    /// The place of its run among the others.
    at: usize,
    folder: Folder<T>,
    writer: RunWriter,
}

impl<T: Item> State for Sorting<T> {
    fn revocable_bytes(&self) -> usize {
        let written_bytes =
            self.pass.as_ref().map_or(0, |pass| pass.writer.run.partition.resident_bytes());
        let unread_bytes = self.merge.as_ref().map_or(0, Merge::resident_bytes);
        self.runs.revocable_bytes() + written_bytes + unread_bytes
    }

    fn spill(&mut self, bytes: usize) -> Result<(), Error> {
        self.pass.as_mut().map_or(Ok(()), |pass| pass.writer.spill())?;
        self.merge.as_mut().map_or(Ok(()), |merge| merge.spill(&self.storage))?;
        self.runs.spill(bytes)
    }

    fn trim(&mut self) -> Result<(), Error> {
        self.runs.join_jobs()
    }
}

impl<T: Item> Sorting<T> {
    pub(super) fn new(task: &Task, storage: &Storage, order: Order<T>) -> Self {
        let (runs, storage) = (Runs::new(task, storage, order), storage.clone());
        Self { runs, merge: None, pass: None, folder: Folder::new(), storage }
    }

    fn cost(&self, run: &Run) -> Cost {
        // A head that is decoded in the caller's scope counts there, and in the merge's reservation.
        let memory_bytes = READER_BLOCKS * self.storage.block_bytes
            + 2 * run.largest_item_bytes
            + size_of::<(RunReader, [usize; 32])>();
        Cost { memory_bytes, stored_bytes: run.bytes }
    }

    /// What a merge may hold. That much cannot be revoked until the merge ends.
    fn merge_budget_bytes(&self) -> usize {
        // A pass over runs that are in memory is cheap, and each also pins the block that it is at.
        let share = if self.runs.has_spilled { 3 } else { 8 };
        (self.storage.room_bytes / share)
            .min(LARGEST_FAN_IN * self.cost(&Run::default()).memory_bytes)
    }

    /// Whether to merge runs before the input ends: if their bookkeeping would grow without bound,
    /// or if folding the newer ones into the oldest may keep them all in memory.
    fn is_pass_due(&self) -> bool {
        let Runs { finished, order, has_spilled, .. } = &self.runs;
        let Some((oldest, newer)) = finished.split_first() else { return false };
        let fan_in = self.merge_budget_bytes() / self.cost(&Run::default()).memory_bytes;
        let has_doubled = || newer.iter().map(|run| run.bytes).sum::<usize>() >= oldest.bytes;
        finished.len() > 4 * fan_in.max(16) || order.fold.is_some() && !has_spilled && has_doubled()
    }

    /// The runs to merge next, and what their merge reserves.
    ///
    /// That includes the room for its steps, or merges of large items could all wait for each other.
    fn plan(&self, budget_bytes: usize) -> (Range<usize>, usize) {
        let costs: Vec<_> = self.runs.finished.iter().map(|run| self.cost(run)).collect();
        let window = next_merge(&costs, budget_bytes);
        let bytes: usize = costs[window.clone()].iter().map(|cost| cost.memory_bytes).sum();
        let items = self.runs.finished[window.clone()].iter().map(|run| run.largest_item_bytes);
        let step_bytes = self.held_step_bytes(items.clone().fold(0, usize::max));
        (window, bytes - items.sum::<usize>() + step_bytes)
    }

    /// What a merge reserves for its steps: to decode an item, to fold into one, and for a batch.
    /// The steps of small items reserve for themselves.
    fn held_step_bytes(&self, item_bytes: usize) -> usize {
        let batch_bytes = self.storage.batch_bytes();
        let fold_bytes = if self.runs.order.fold.is_some() { 3 * item_bytes } else { 0 };
        if item_bytes > batch_bytes { self.step_bytes(item_bytes, fold_bytes) } else { 0 }
    }

    fn step_bytes(&self, item_bytes: usize, fold_bytes: usize) -> usize {
        2 * self.storage.batch_bytes() + bytes_to_decode(item_bytes) + fold_bytes
    }

    fn open_merge(
        &mut self,
        window: Range<usize>,
        room: (&MemTracker, Reservation),
    ) -> Result<(), Error> {
        let Runs { finished, order, .. } = &mut self.runs;
        self.merge = Some(Merge::open(finished.drain(window), order, &self.storage, room)?);
        Ok(())
    }

    fn bytes_to_step(&self) -> usize {
        let folder = self.pass.as_ref().map_or(&self.folder, |pass| &pass.folder);
        let item_bytes = self.merge.as_ref().map_or(0, |merge| merge.largest_item_bytes);
        let bytes = self.step_bytes(item_bytes, folder.bytes_to_grow());
        // The room for the items and their copies also bounds what a pass writes of them.
        let writes_blocks = self.pass.as_ref().is_some_and(|pass| pass.writer.is_reserved);
        let written_bytes = if writes_blocks { bytes_to_write(bytes, &self.storage) } else { 0 };
        bytes.saturating_sub(self.held_step_bytes(item_bytes)) + written_bytes
    }

    /// Says whether the pass has ended.
    fn step_pass(&mut self) -> Result<bool, Error> {
        let (Some(merge), Some(pass)) = (&mut self.merge, &mut self.pass) else { return Ok(true) };
        let (order, Pass { at, folder, writer }) = (&self.runs.order, pass);
        // Large items are decoded where they are reserved, so that they count once.
        let is_large = merge.largest_item_bytes > self.storage.batch_bytes();
        let scope = is_large.then(|| merge.tracker.clone());
        let pop = || {
            let _scope = scope.as_ref().map(MemTracker::enter);
            merge.pop(order)
        };
        let push = |item| writer.push(&item);
        if !step(order, folder, self.storage.batch_bytes(), pop, push)? {
            return Ok(false);
        }
        self.runs.insert(*at, writer.take_run()?);
        (self.merge, self.pass) = (None, None);
        Ok(true)
    }

    /// The buffer is read as it is, unless it has been spilled or is only a part of the input.
    fn needs_merge(&self) -> bool {
        self.merge.is_none() && !self.runs.is_only_buffer()
    }

    /// Says whether the output has ended.
    fn step_output(&mut self, output: &mut VecDeque<T>) -> Result<bool, Error> {
        if self.needs_merge() {
            return Ok(false);
        }
        let (Runs { order, buffer, .. }, bytes) = (&mut self.runs, self.storage.batch_bytes());
        if self.merge.is_none() && order.fold.is_none() && !needs_drop::<T>() {
            let count = (bytes / size_of::<T>().max(1)).max(1).min(buffer.items.len());
            output.extend(buffer.items.drain(..count));
            return Ok(buffer.items.is_empty());
        }
        let push = |item| {
            output.push_back(item);
            Ok(())
        };
        if let Some(merge) = &mut self.merge {
            return step(order, &mut self.folder, bytes, || merge.pop(order), push);
        }
        let mut heap_bytes = 0;
        let pop = || {
            let next = buffer.pop(&self.storage.sizes)?;
            heap_bytes += next.as_ref().map_or(0, |(_, bytes)| bytes - size_of::<T>());
            Ok(next)
        };
        let has_ended = step(order, &mut self.folder, bytes, pop, push)?;
        buffer.uncount(heap_bytes);
        Ok(has_ended)
    }
}

/// Moves about `bytes` of items from `pop` through `folder` to `push`, and says whether they ended.
#[inline]
fn step<T: Item>(
    order: &Order<T>,
    folder: &mut Folder<T>,
    mut bytes: usize,
    mut pop: impl FnMut() -> Result<Option<(T, usize)>, Error>,
    mut push: impl FnMut(T) -> Result<(), Error>,
) -> Result<bool, Error> {
    while bytes > 0 {
        let Some((item, item_bytes)) = pop()? else {
            return folder.finish().map_or(Ok(()), push).map(|()| true);
        };
        bytes = bytes.saturating_sub(item_bytes);
        folder.feed(order, item, item_bytes).map_or(Ok(()), &mut push)?;
    }
    folder.measure().map(|()| false)
}

impl<T: Item> Turn<'_, Sorting<T>> {
    /// Empties `batch`, and returns the memory that it seems to have taken.
    pub(super) fn absorb(&self, batch: &mut Batch<T>) -> Result<usize, Error> {
        let room = self.reserve(|sorting| sorting.runs.bytes_to_add(batch))?;
        let (bytes, is_full) = self.with(|Sorting { runs, .. }| {
            let bytes = runs.append(batch);
            drop(room);
            Ok((bytes, runs.is_full()))
        })?;
        let room = if is_full { self.reserve_blocks()? } else { None };
        let is_pass_due = self.with(|sorting| {
            if is_full {
                sorting.runs.start_run(room)?;
            }
            Ok(sorting.is_pass_due())
        })?;
        if is_pass_due {
            self.with(|sorting| sorting.runs.join_jobs())?;
            self.merge_once(false)?;
        }
        Ok(bytes)
    }

    /// Reserves the blocks of the buffer's run, unless its writer can turn to the disk.
    fn reserve_blocks(&self) -> Result<Option<Reservation>, Error> {
        if self.storage().context.may_spill_early() {
            return Ok(None);
        }
        let bytes = self.with(|sorting| sorting.runs.bytes_to_encode())?;
        self.reserve(|_| bytes).map(Some)
    }

    pub(super) fn end_input(&self) -> Result<(), Error> {
        let is_encoded = self.with(|sorting| Ok(!sorting.runs.is_only_buffer()))?;
        let room = if is_encoded { self.reserve_blocks()? } else { None };
        self.with(|Sorting { runs, .. }| match runs.is_only_buffer() {
            true => untracked(|| runs.order.sort_in_parallel(runs.buffer.items.make_contiguous())),
            false => runs.finish_runs(),
        })?;
        drop(room);
        self.open_last_merge()
    }

    /// Adds the next items to `output`, if any are complete, and says whether they were the last.
    pub(super) fn read(&self, output: &mut VecDeque<T>) -> Result<bool, Error> {
        self.open_last_merge()?;
        let _room = self.reserve_step()?;
        let has_ended = self.with(|sorting| sorting.step_output(output))?;
        self.storage().context.count_output(output.len());
        Ok(has_ended)
    }

    /// A step that its merge has reserved for never waits.
    fn reserve_step(&self) -> Result<Option<Reservation>, Error> {
        let is_held = self.with(|sorting| Ok(sorting.bytes_to_step() == 0))?;
        if is_held && !self.task.forces_spill() {
            // The caller may be keeping the items. A lease of the state's tracker would hide that.
            self.storage().context.instance().checkpoint()?;
            return Ok(None);
        }
        self.reserve(Sorting::bytes_to_step).map(Some)
    }

    fn open_last_merge(&self) -> Result<(), Error> {
        while self.with(|sorting| Ok(sorting.needs_merge()))? {
            self.merge_once(true)?;
        }
        Ok(())
    }

    /// Runs one pass, or opens the last merge if it `may_be_last` and all runs fit in one.
    fn merge_once(&self, may_be_last: bool) -> Result<(), Error> {
        let tracker = self.storage().context.side_tracker("merge");
        let mut budget_bytes = self.with(|sorting| Ok(sorting.merge_budget_bytes()))?;
        let (window, room) = loop {
            let (window, bytes) = self.with(|sorting| Ok(sorting.plan(budget_bytes)))?;
            if window.len() <= 2 {
                break (window, self.reserve_in(&tracker, |_| bytes)?);
            }
            match self.reserve_optional_in(&tracker, |_| bytes)? {
                Some(room) => break (window, room),
                None => budget_bytes = budget_bytes.min(bytes) / 2,
            }
        };
        let is_last = self.with(|sorting| {
            if may_be_last && window.len() == sorting.runs.finished.len() {
                return sorting.open_merge(window, (&tracker, room)).map(|()| true);
            }
            let (at, folder, writer) = (window.start, Folder::new(), sorting.runs.writer());
            sorting.pass = Some(Pass { at, folder, writer });
            tracker.in_scope(|| sorting.open_merge(window, (&tracker, room))).map(|()| false)
        })?;
        let mut has_ended = is_last;
        while !has_ended {
            let _room = self.reserve_step()?;
            has_ended = self.with(|sorting| untracked(|| sorting.step_pass()))?;
        }
        Ok(())
    }
}
