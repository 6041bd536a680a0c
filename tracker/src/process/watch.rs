//! Turns a limit on resident memory into a limit on what tasks may hold.
//!
//! Tasks get the limit, less a margin, less the resident bytes that are not theirs: code, stacks,
//! the heap's unused pages and what is allocated outside any task. That *outside* figure comes
//! from samples. A free does not lower resident memory, so the next sample is due after so many
//! bytes were allocated, whatever was freed meanwhile, and the safe point that would pass that takes it.

use std::sync::Arc;

use super::{Probe, Resident, SystemMemory};
use crate::account::{PROCESS, account};
use crate::arbiter::pressure_bytes;
use crate::cache::HeapControl;
use crate::collector::Marks;
use crate::manager::Shared;
use crate::scope::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Less idle memory than this is not worth a purge that nobody waits for.
const LEAST_PURGE_BYTES: usize = 512 << 10;

const MARGIN_SHARE: usize = 16;
const MARGIN_BYTES: std::ops::RangeInclusive<usize> = 2 << 20..=256 << 20;

/// Covers what can become resident between two samples.
fn margin_bytes(limit_bytes: usize) -> usize {
    (limit_bytes / MARGIN_SHARE).clamp(*MARGIN_BYTES.start(), *MARGIN_BYTES.end())
}

pub(crate) struct Watch {
    probe: Box<dyn Probe>,
    pub(crate) heap: Option<Arc<dyn HeapControl>>,
    /// A heap skips the pages that another thread is giving back. A purge that returned early so
    /// would take them for overhead, and cost a task that fits.
    purging: Mutex<()>,
    /// Held through a sample, so that an older one cannot overwrite a newer.
    sampling: Mutex<Activity>,
    resident_bytes: AtomicUsize,
    outside_bytes: AtomicUsize,
    /// The outside figure just after the last purge: the part that cannot be given back.
    overhead_bytes: AtomicUsize,
}

#[derive(Default)]
struct Activity {
    code_bytes: usize,
    /// Tasks' and the process's bytes at the last sample, and whether they changed since a decay.
    tracked_bytes: usize,
    changed: bool,
}

impl Watch {
    pub(crate) fn new(probe: Box<dyn Probe>, heap: Option<Arc<dyn HeapControl>>) -> Self {
        Self {
            probe,
            heap,
            purging: Mutex::default(),
            sampling: Mutex::default(),
            resident_bytes: AtomicUsize::new(0),
            outside_bytes: AtomicUsize::new(0),
            overhead_bytes: AtomicUsize::new(0),
        }
    }

    pub(crate) fn system(&self) -> &SystemMemory {
        self.probe.system()
    }

    pub(crate) fn marks(&self, limit_bytes: usize) -> Marks {
        Marks::new(limit_bytes, self.system().total_bytes)
    }

    pub(crate) fn available_bytes(&self) -> usize {
        self.probe.available_bytes().unwrap_or(self.system().total_bytes)
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        self.resident_bytes.load(Relaxed)
    }

    pub(crate) fn code_bytes(&self) -> usize {
        self.sampling.lock().code_bytes
    }

    /// About what a purge would give back.
    pub(crate) fn idle_bytes(&self) -> usize {
        self.outside_bytes.load(Relaxed).saturating_sub(self.overhead_bytes.load(Relaxed))
    }

    pub(crate) fn capacity_bytes(&self, limit_bytes: usize) -> usize {
        limit_bytes.saturating_sub(margin_bytes(limit_bytes) + self.overhead_bytes.load(Relaxed))
    }

    pub(crate) fn limit_needed_for(&self, bytes: usize) -> usize {
        let without_margin = bytes.saturating_add(self.overhead_bytes.load(Relaxed));
        let margin = without_margin.div_ceil(MARGIN_SHARE - 1);
        without_margin.saturating_add(margin.clamp(*MARGIN_BYTES.start(), *MARGIN_BYTES.end()))
    }

    pub(crate) fn limit_changed(&self, manager: &Shared) {
        if let Some(heap) = &self.heap {
            heap.set_process_limit(manager.limit_bytes());
        }
        self.purge(manager);
    }

    /// Takes a sample, and returns the resident bytes.
    pub(crate) fn sample(&self, manager: &Shared) -> usize {
        self.update(manager, false)
    }

    /// Has the heap give back all that it can, and returns by how much that raised the tasks' limit.
    pub(crate) fn purge(&self, manager: &Shared) -> usize {
        let limit_before = manager.root.limit();
        let _purging = self.purging.lock();
        if let Some(heap) = &self.heap {
            heap.release_all();
        }
        self.update(manager, true);
        manager.root.limit().saturating_sub(limit_before)
    }

    /// Lets idle memory go gradually, or all at once if the whole process has been idle.
    pub(crate) fn decay(&self, manager: &Shared) {
        let was_busy = std::mem::take(&mut self.sampling.lock().changed);
        if !was_busy && self.idle_bytes() >= LEAST_PURGE_BYTES {
            self.purge(manager);
        } else if let Some(heap) = &self.heap {
            let _purging = self.purging.lock();
            heap.decay();
        }
    }

    fn update(&self, manager: &Shared, purged: bool) -> usize {
        let root = *manager.root;
        let mut activity = self.sampling.lock();
        let used_before = root.flushed_bytes();
        let last = Resident { bytes: self.resident_bytes(), code_bytes: activity.code_bytes };
        let resident = self.probe.resident().unwrap_or(last);
        let used_bytes = used_before.min(root.flushed_bytes());

        // Blocks that are allocated and not yet touched hide outside memory from the subtraction,
        // so it never counts for less than the parts that are known.
        let process_bytes = account(PROCESS).map_or(0, |process| process.flushed_bytes());
        let cached_bytes = self.heap.as_ref().map_or(0, |heap| heap.cached_bytes());
        let known_bytes = resident.code_bytes + process_bytes;
        let outside_bytes =
            resident.bytes.saturating_sub(used_bytes).max(known_bytes + cached_bytes);
        let overhead_bytes = match purged {
            true => outside_bytes,
            false => self.overhead_bytes.load(Relaxed).clamp(known_bytes, outside_bytes),
        };
        self.resident_bytes.store(resident.bytes, Relaxed);
        self.outside_bytes.store(outside_bytes, Relaxed);
        self.overhead_bytes.store(overhead_bytes, Relaxed);
        activity.code_bytes = resident.code_bytes;
        let tracked_bytes = used_bytes + process_bytes;
        activity.changed |= std::mem::replace(&mut activity.tracked_bytes, tracked_bytes)
            .abs_diff(tracked_bytes)
            >= LEAST_PURGE_BYTES;

        let limit_bytes = manager.limit_bytes();
        let margin = margin_bytes(limit_bytes);
        let for_tasks = limit_bytes.saturating_sub(margin + outside_bytes);
        root.limit_bytes.store(for_tasks, SeqCst);
        root.pressure_bytes.store(pressure_bytes(self.capacity_bytes(limit_bytes)), Relaxed);
        let room_bytes = for_tasks.saturating_sub(root.committed_bytes());
        root.bytes_until_sample.store((margin / 4 + room_bytes / 4) as isize, Relaxed);
        resident.bytes
    }
}

impl Shared {
    /// The part of every safe point that keeps the outside figure fresh enough for `bytes` more.
    #[inline]
    pub(crate) fn sample_if_due(&self, bytes: usize) {
        if self.root.is_sample_due(bytes) {
            self.sample_now();
        }
    }

    #[cold]
    fn sample_now(&self) {
        let Some(watch) = &self.watch else {
            return self.root.bytes_until_sample.store(isize::MAX, Relaxed);
        };
        untracked(|| {
            watch.sample(self);
            // What is already promised will be allocated without another check against the root.
            if self.root.committed_bytes() > self.root.limit()
                && watch.idle_bytes() >= LEAST_PURGE_BYTES
            {
                watch.purge(self);
            }
        });
    }
}
