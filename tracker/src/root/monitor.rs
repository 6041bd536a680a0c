//! Turns a limit on resident memory into a limit on what tasks may hold.
//!
//! Tasks get the limit, less a margin, less the non-task bytes: code, stacks, the heap's unused
//! pages and what is allocated outside any task. Those are known from samples of resident memory.
//! A free does not lower resident memory, so the next sample is due after a number of allocated
//! bytes, whatever was freed meanwhile. The safe point that reaches that number takes it.
//!
//! Blocks that are allocated and not yet touched would hide non-task bytes from such a sample. The heap
//! can measure them, at a cost, so only some samples ask, and the others take their result as a floor.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Root;
use super::cache::HeapControl;
use crate::account::{self, pressure_bytes, process_account};
use crate::error::Growth;
use crate::os::{Probe, Resident, SystemMemory};
use crate::settings::Size;
use crate::sync::Mutex;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

/// Less idle memory than this is not worth a purge that nobody waits for.
const LEAST_PURGE_BYTES: usize = 512 << 10;

/// Measuring untouched blocks takes at most one part in this many of the time, apart from purges.
const MEASURING_SHARE: u32 = 64;
const MEASURING_TRIES: u32 = 3;

/// Room is kept for 1/N of the code that was unloaded, since code comes back between two samples.
const RELOAD_SHARE: usize = 4;

const MARGIN_SHARE: usize = 16;
const MARGIN_BYTES: std::ops::RangeInclusive<usize> = 2 << 20..=256 << 20;

/// Covers what can become resident between two samples.
pub(super) fn margin_bytes(limit_bytes: usize) -> usize {
    (limit_bytes / MARGIN_SHARE).clamp(*MARGIN_BYTES.start(), *MARGIN_BYTES.end())
}

pub(crate) struct ProcessMonitor {
    probe: Box<dyn Probe>,
    pub(crate) heap: Option<Arc<dyn HeapControl>>,
    container: Mutex<Container>,
    /// Serialises purges. A heap skips pages that another thread is purging, so a concurrent purge
    /// would return early, count them as overhead, and refuse a task that fits.
    purging: Mutex<()>,
    /// Held through a sample, so that an older one cannot overwrite a newer.
    sampling: Mutex<Activity>,
    /// Apart from `sampling`, since the arbiter reads it under its own lock.
    growth: Mutex<Growth>,
    resident_bytes: AtomicUsize,
    peak_resident_bytes: AtomicUsize,
    non_task_bytes: AtomicUsize,
    /// The part of the non-task bytes that a purge would not give back.
    overhead_bytes: AtomicUsize,
}

struct Container {
    system: SystemMemory,
    /// The most that the process can have resident, beside what else its cgroups hold.
    ceiling_bytes: usize,
}

#[derive(Default)]
struct Activity {
    code_bytes: usize,
    /// The most code that was resident when it was unloaded.
    unloaded_code_bytes: usize,
    /// The overhead beyond code and the process account: stacks, relocated data and the heap's own.
    other_bytes: usize,
    /// The non-task bytes when untouched blocks were last measured, and when that is next due.
    measured_bytes: usize,
    measure_at: Option<Instant>,
    /// The least overhead so far without code, and the process account's part of it.
    baseline: Option<(usize, usize)>,
    /// Tasks' and the process's bytes at the last sample, and whether they changed since a decay.
    tracked_bytes: usize,
    changed: bool,
}

impl ProcessMonitor {
    pub(crate) fn new(
        probe: Box<dyn Probe>,
        heap: Option<Arc<dyn HeapControl>>,
    ) -> io::Result<Self> {
        let container = Container { system: probe.machine()?.system, ceiling_bytes: usize::MAX };
        let monitor = Self {
            probe,
            container: Mutex::new(container),
            heap,
            purging: Mutex::default(),
            sampling: Mutex::default(),
            growth: Mutex::default(),
            resident_bytes: AtomicUsize::new(0),
            peak_resident_bytes: AtomicUsize::new(0),
            non_task_bytes: AtomicUsize::new(0),
            overhead_bytes: AtomicUsize::new(0),
        };
        monitor.read_container();
        Ok(monitor)
    }

    pub(crate) fn system(&self) -> SystemMemory {
        self.container.lock().system.clone()
    }

    /// Reads the machine and the cgroups again, and returns what is available.
    pub(crate) fn read_container(&self) -> usize {
        let own_bytes = || self.probe.resident().map(|own| own.bytes - own.code_bytes);
        let (before, machine) = (own_bytes(), self.probe.machine());
        let after = own_bytes();
        let mut container = self.container.lock();
        let (Ok(machine), Some(most_own_bytes)) = (machine, before.max(after)) else {
            return container.system.total_bytes;
        };
        let least_own_bytes = before.min(after).unwrap_or(most_own_bytes);
        let total_bytes = machine.system.total_bytes;
        // The twentieth is for the kernel's own needs, and for others' growth between two readings.
        let ceiling_bytes = machine.container_room_bytes.map_or(usize::MAX, |room_bytes| {
            let ceiling =
                |own_bytes: usize| (room_bytes + own_bytes).saturating_sub(total_bytes / 20);
            // The process may have grown or shrunk meanwhile, so only a change that is certain counts.
            container.ceiling_bytes.clamp(ceiling(least_own_bytes), ceiling(most_own_bytes))
        });
        // Small changes are noise, and each new limit costs a purge.
        if ceiling_bytes.abs_diff(container.ceiling_bytes) > total_bytes / 64 {
            container.ceiling_bytes = ceiling_bytes;
        }
        container.system = machine.system;
        container.system.available_bytes
    }

    /// The process limit that `setting` gives in the container as it was last read.
    pub(super) fn fit(&self, setting: Size) -> usize {
        let Container { system: SystemMemory { total_bytes, .. }, ceiling_bytes } =
            *self.container.lock();
        setting.of(total_bytes).min(total_bytes).min(ceiling_bytes).max(1)
    }

    /// Whether half of the margin is used.
    pub(super) fn is_nearly_full(&self, limit_bytes: usize) -> bool {
        self.resident_bytes() + margin_bytes(limit_bytes) / 2 > limit_bytes
    }

    /// How the overhead has grown since it was least.
    pub(crate) fn growth(&self) -> Growth {
        *self.growth.lock()
    }

    pub(crate) fn resident_bytes(&self) -> usize {
        self.resident_bytes.load(Relaxed)
    }

    pub(crate) fn peak_resident_bytes(&self) -> usize {
        self.peak_resident_bytes.load(Relaxed)
    }

    pub(crate) fn code_bytes(&self) -> usize {
        self.sampling.lock().code_bytes
    }

    /// About what a purge would give back.
    pub(crate) fn idle_bytes(&self) -> usize {
        self.non_task_bytes.load(Relaxed).saturating_sub(self.overhead_bytes.load(Relaxed))
    }

    pub(crate) fn capacity_bytes(&self, limit_bytes: usize) -> usize {
        limit_bytes.saturating_sub(margin_bytes(limit_bytes) + self.overhead_bytes.load(Relaxed))
    }

    pub(crate) fn limit_needed_for(&self, bytes: usize) -> usize {
        let without_margin = bytes.saturating_add(self.overhead_bytes.load(Relaxed));
        let margin = without_margin.div_ceil(MARGIN_SHARE - 1);
        without_margin.saturating_add(margin.clamp(*MARGIN_BYTES.start(), *MARGIN_BYTES.end()))
    }

    pub(crate) fn limit_changed(&self, root: &Root) {
        if let Some(heap) = &self.heap {
            heap.set_process_limit(root.limit_bytes());
        }
        self.purge(root);
    }

    /// Takes a sample for a safe point, and purges if the tasks' commitments no longer fit.
    pub(super) fn refresh(&self, root: &Root) {
        self.sample(root);
        // What is reserved already will be allocated without another check against the root.
        if root.account.committed_bytes() > root.account.limit()
            && self.idle_bytes() >= LEAST_PURGE_BYTES
        {
            self.purge(root);
        }
    }

    /// Takes a sample, and returns the resident bytes.
    pub(crate) fn sample(&self, root: &Root) -> usize {
        self.update(root, false)
    }

    /// Has the heap give back all that it can, and returns by how much that raised the tasks' limit.
    pub(crate) fn purge(&self, root: &Root) -> usize {
        let limit_before = root.account.limit();
        let _purging = self.purging.lock();
        account::trim();
        if let Some(heap) = &self.heap {
            heap.release_all();
        }
        self.update(root, true);
        root.account.limit().saturating_sub(limit_before)
    }

    pub(crate) fn unload_code(&self, root: &Root) {
        self.sample(root);
        {
            let activity = &mut *self.sampling.lock();
            activity.unloaded_code_bytes = activity.unloaded_code_bytes.max(activity.code_bytes);
        }
        self.probe.unload_code();
        self.purge(root);
    }

    /// Lets idle memory go gradually, or all at once if the whole process has been idle.
    pub(crate) fn decay(&self, root: &Root) {
        let was_busy = std::mem::take(&mut self.sampling.lock().changed);
        if !was_busy && self.idle_bytes() >= LEAST_PURGE_BYTES {
            self.purge(root);
        } else if let Some(heap) = &self.heap {
            let _purging = self.purging.lock();
            heap.decay();
        }
    }

    /// Finds the least that the non-task bytes can be, given the blocks that are not touched yet.
    ///
    /// What other threads allocate or touch meanwhile lowers the result. That can be megabytes if this
    /// thread is preempted, and tasks would be granted them, so it then measures again.
    fn measure(&self, root: &Root, activity: &mut Activity) -> Option<()> {
        let (account, heap) = (*root.account, self.heap.as_ref()?);
        let mut measured_bytes = 0;
        for tries in 1..=MEASURING_TRIES {
            let started_at = Instant::now();
            let allocated_before = account.allocated_bytes.load(Relaxed);
            let used_bytes = account.flushed_bytes();
            let resident_bytes = self.probe.resident()?.bytes;
            let whole_bytes = resident_bytes + heap.untouched_bytes()?;
            let touched_bytes = self.probe.resident()?.bytes.saturating_sub(resident_bytes);
            let new_bytes = account.allocated_bytes.load(Relaxed).wrapping_sub(allocated_before);

            measured_bytes = measured_bytes
                .max(whole_bytes.saturating_sub(used_bytes.saturating_add(new_bytes)));
            activity.measured_bytes = measured_bytes;
            let pause = started_at.elapsed() * tries * MEASURING_SHARE;
            activity.measure_at = Some(started_at + pause.min(Duration::from_secs(1)));
            if touched_bytes.max(new_bytes) <= margin_bytes(root.limit_bytes()) / 8 {
                break;
            }
        }
        Some(())
    }

    fn update(&self, root: &Root, purged: bool) -> usize {
        let account = *root.account;
        let mut activity = self.sampling.lock();
        let used_before = account.flushed_bytes();
        let last = Resident { bytes: self.resident_bytes(), code_bytes: activity.code_bytes };
        let resident = self.probe.resident().unwrap_or(last);
        let used_bytes = used_before.min(account.flushed_bytes());
        // After that reading, or what is freed during a purge's measurement would count as overhead.
        if purged || activity.measure_at.is_none_or(|at| Instant::now() >= at) {
            self.measure(root, &mut activity);
        }

        let process_bytes = process_account().flushed_bytes();
        let cached_bytes = self.heap.as_ref().map_or(0, |heap| heap.cached_bytes());
        let known_bytes = resident.code_bytes + process_bytes;
        let non_task_bytes = (resident.bytes.saturating_sub(used_bytes))
            .max(known_bytes + cached_bytes)
            .max(activity.measured_bytes);
        // Only a purge tells growth from idle pages, so between two this figure can only fall.
        let most_other_bytes = if purged { usize::MAX } else { activity.other_bytes };
        activity.other_bytes = most_other_bytes.min(non_task_bytes - known_bytes);
        let overhead_bytes = known_bytes + activity.other_bytes;
        let now = (overhead_bytes - resident.code_bytes, process_bytes);
        if purged && activity.baseline.is_none_or(|baseline| now < baseline) {
            activity.baseline = Some(now);
        }
        let (least_bytes, least_process_bytes) = activity.baseline.unwrap_or(now);
        let grown_bytes = now.0.saturating_sub(least_bytes);
        let unowned_bytes = process_bytes.saturating_sub(least_process_bytes).min(grown_bytes);
        *self.growth.lock() =
            Growth { unowned_bytes, other_bytes: grown_bytes - unowned_bytes, ..Growth::default() };
        let reload_bytes =
            activity.unloaded_code_bytes.saturating_sub(resident.code_bytes) / RELOAD_SHARE;
        let [non_task_bytes, overhead_bytes] =
            [non_task_bytes, overhead_bytes].map(|bytes| bytes + reload_bytes);
        self.resident_bytes.store(resident.bytes, Relaxed);
        self.peak_resident_bytes.fetch_max(resident.bytes, Relaxed);
        self.non_task_bytes.store(non_task_bytes, Relaxed);
        self.overhead_bytes.store(overhead_bytes, Relaxed);
        activity.code_bytes = resident.code_bytes;
        let tracked_bytes = used_bytes + process_bytes;
        activity.changed |= std::mem::replace(&mut activity.tracked_bytes, tracked_bytes)
            .abs_diff(tracked_bytes)
            >= LEAST_PURGE_BYTES;

        let limit_bytes = root.limit_bytes();
        let margin = margin_bytes(limit_bytes);
        let for_tasks = limit_bytes.saturating_sub(margin + non_task_bytes);
        account.limit_bytes.store(for_tasks, SeqCst);
        account.pressure_bytes.store(pressure_bytes(self.capacity_bytes(limit_bytes)), Relaxed);
        let room_bytes = for_tasks.saturating_sub(account.committed_bytes());
        account.bytes_until_sample.store((margin / 4 + room_bytes / 4) as isize, Relaxed);
        resident.bytes
    }
}
