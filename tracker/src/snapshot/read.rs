//! Takes a snapshot. Only lists are copied under the lock, so polling does not hold up reservations.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{
    GroupSnapshot, KindTotal, Leftover, ProcessSnapshot, ResidentParts, Snapshot, TaskSnapshot,
    TrackerSnapshot,
};
use crate::account::ledger::{Pending, thread_cached_bytes};
use crate::account::{Account, PROCESS, account};
use crate::arbiter::{Purpose, State};
use crate::cache::HeapControl;
use crate::manager::{MemoryManager, Shared};
use crate::process::Watch;
use crate::scope::untracked;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Task, TaskKind, TaskState};
use crate::tracker::Node;

/// A task, and what only the arbiter knows about it.
struct Listed {
    task: Arc<Task>,
    state: TaskState,
    revocable_bytes: usize,
    /// Waits that have not ended, and so are not in the task's own count yet.
    waiting_time: Duration,
}

impl MemoryManager {
    /// Reads every figure. Tasks go on meanwhile, so the figures need not add up to the byte.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_of(|_| {})
    }

    /// A snapshot that lists only the tasks that `select` leaves in the list, in its order. Totals
    /// still cover all of them.
    ///
    /// Trackers are read afterwards, and only for those tasks, which makes this much the cheaper
    /// way to watch a few among thousands.
    pub fn snapshot_of(&self, select: impl FnOnce(&mut Vec<TaskSnapshot>)) -> Snapshot {
        untracked(|| self.shared.read_snapshot(select))
    }
}

impl Shared {
    pub(crate) fn heap(&self) -> Option<&dyn HeapControl> {
        self.watch.as_ref()?.heap.as_deref()
    }

    fn read_snapshot(&self, select: impl FnOnce(&mut Vec<TaskSnapshot>)) -> Snapshot {
        let (pending, now) = (Pending::collect(), Instant::now());
        let mut state = self.state.lock();
        state.registry.forget_ended(usize::MAX);
        let listed = list_tasks(&state, now);
        let groups = list_groups(&state, &pending);
        let mut leftovers = list_leftovers(&state, &pending);
        drop(state);
        leftovers.sort_by_key(|leftover| Reverse(leftover.used_bytes));

        let described = listed.iter().map(|listed| describe(listed, &pending, now));
        let mut tasks: Vec<_> = self.heap().map(chunk_cache).into_iter().chain(described).collect();
        let totals = self.totals(&tasks);
        let revocable_bytes = tasks.iter().map(|task| task.revocable_bytes).sum();
        let (used_bytes, peak_bytes) = figures(&self.root, &pending);
        let allocator_cached_bytes =
            self.heap().map_or(0, |heap| heap.cached_bytes() + thread_cached_bytes());
        let process = (self.watch.as_ref())
            .map(|watch| self.process(watch, used_bytes, allocator_cached_bytes, &pending));

        select(&mut tasks);
        for task in &mut tasks {
            if let Ok(place) = listed.binary_search_by_key(&task.id, |listed| listed.task.id) {
                task.trackers = trackers_of(&listed[place].task, &pending);
            }
        }
        Snapshot {
            limit_bytes: self.limit_bytes(),
            used_bytes,
            peak_bytes,
            reserved_bytes: self.root.reserved_bytes(),
            revocable_bytes,
            cached_bytes: self.caches.cached_bytes() + allocator_cached_bytes,
            spill_written_bytes: self.spilled.written_bytes(),
            spill_read_bytes: self.spilled.read_bytes(),
            process,
            totals,
            groups,
            tasks,
            leftovers,
        }
    }

    fn totals(&self, tasks: &[TaskSnapshot]) -> Vec<KindTotal> {
        let mut totals = TaskKind::ALL.map(|kind| KindTotal {
            kind,
            tasks: 0,
            queued_tasks: 0,
            paused_tasks: 0,
            spilling_tasks: 0,
            cancelled_tasks: 0,
            used_bytes: 0,
            peak_bytes: 0,
        });
        for task in tasks {
            let total = &mut totals[task.kind as usize];
            total.tasks += 1;
            match task.state {
                TaskState::Running => {}
                TaskState::Queued => total.queued_tasks += 1,
                TaskState::Paused => total.paused_tasks += 1,
                TaskState::Spilling => total.spilling_tasks += 1,
                TaskState::Cancelled => total.cancelled_tasks += 1,
            }
            total.used_bytes += task.used_bytes;
            total.peak_bytes = total.peak_bytes.max(task.peak_bytes).max(total.used_bytes);
        }
        let history = &mut self.state.lock().history;
        for total in &mut totals {
            total.peak_bytes = history.raise_kind_peak(total.kind, total.peak_bytes);
        }
        totals.into()
    }

    fn process(
        &self,
        watch: &Watch,
        task_bytes: usize,
        allocator_cached_bytes: usize,
        pending: &Pending,
    ) -> ProcessSnapshot {
        let resident_bytes = watch.sample(self);
        let unowned_bytes = account(PROCESS).map_or(0, |process| pending.used_bytes(process));
        let unused_page_bytes = self.heap().and_then(HeapControl::unused_bytes).unwrap_or(0);
        let known = ResidentParts {
            task_bytes,
            code_bytes: watch.code_bytes(),
            unowned_bytes,
            allocator_cached_bytes,
            unused_page_bytes,
            untracked_bytes: 0,
        };
        ProcessSnapshot {
            resident_bytes,
            soft_limit_bytes: watch.marks(self.limit_bytes()).soft_limit_bytes,
            unowned_bytes,
            resident_parts: known.fitted_to(resident_bytes),
            total_bytes: watch.system().total_bytes,
            total_source: watch.system().source.clone(),
        }
    }
}

/// By id, so oldest first.
fn list_tasks(state: &State, now: Instant) -> Vec<Listed> {
    let entry = |task: &Arc<Task>, state| Listed {
        task: Arc::clone(task),
        state,
        revocable_bytes: 0,
        waiting_time: Duration::ZERO,
    };
    let running = state.registry.running.values().map(|task| entry(task, TaskState::Running));
    let queued = state.registry.queued.values().map(|task| entry(task, TaskState::Queued));
    let mut listed: Vec<_> = running.chain(queued).collect();
    // Two sorted runs, which a stable sort merges in one pass.
    listed.sort_by_key(|listed| listed.task.id);

    let place_of = |listed: &[Listed], node: &Node| {
        listed.binary_search_by_key(&node.task.id, |listed| listed.task.id).ok()
    };
    for waiter in state.waiters.values().filter(|waiter| waiter.outcome.is_none()) {
        let Some(place) = place_of(&listed, &waiter.node) else { continue };
        let since = waiter.waiting_since.unwrap_or(now);
        listed[place].waiting_time += now.saturating_duration_since(since);
        if waiter.purpose != Purpose::Admission {
            listed[place].state = TaskState::Paused;
        }
    }
    for holder in state.revocables.values() {
        let Some(place) = place_of(&listed, &holder.node) else { continue };
        listed[place].revocable_bytes += holder.bytes.load(Relaxed);
        if holder.requested_bytes.load(Relaxed) > 0 {
            listed[place].state = TaskState::Spilling;
        }
    }
    listed
}

fn list_groups(state: &State, pending: &Pending) -> Vec<GroupSnapshot> {
    let registry = &state.registry;
    let groups = registry.groups.iter().filter_map(Weak::upgrade).map(|group| {
        let (used_bytes, peak_bytes) = figures(&group.account, pending);
        let id = Some(group.account.id());
        let max_concurrency = group.settings.lock().max_concurrency;
        GroupSnapshot {
            name: group.name.clone(),
            limit_bytes: group.account.limit(),
            used_bytes,
            peak_bytes,
            running_slots: registry.running_slots(&group),
            max_concurrency,
            queued_tasks: registry.queued.values().filter(|task| task.group_id() == id).count(),
        }
    });
    groups.collect()
}

fn list_leftovers(state: &State, pending: &Pending) -> Vec<Leftover> {
    let leftovers = state.registry.ended.iter().filter_map(|ended| {
        let used_bytes = Some(pending.used_bytes(&ended.account)).filter(|&bytes| bytes > 0)?;
        Some(Leftover {
            id: ended.id,
            label: ended.label.to_string(),
            kind: ended.kind,
            used_bytes,
        })
    });
    leftovers.collect()
}

fn figures(account: &'static Account, pending: &Pending) -> (usize, usize) {
    let used_bytes = pending.used_bytes(account);
    (used_bytes, used_bytes.max(account.peak_bytes()))
}

fn describe(listed: &Listed, pending: &Pending, now: Instant) -> TaskSnapshot {
    let task = &listed.task;
    let (used_bytes, peak_bytes) = figures(&task.account, pending);
    let spill = &task.record.spill;
    TaskSnapshot {
        id: task.id,
        label: task.label.to_string(),
        kind: task.kind,
        state: match listed.state {
            _ if task.is_cancelled() => TaskState::Cancelled,
            TaskState::Running if spill.wrote_lately(now) => TaskState::Spilling,
            state => state,
        },
        group: task.group.as_ref().map(|group| group.name.clone()),
        limit_bytes: task.limit(),
        used_bytes,
        peak_bytes,
        reserved_bytes: task.account.reserved_bytes(),
        revocable_bytes: listed.revocable_bytes,
        spill_written_bytes: spill.totals().written_bytes(),
        spill_read_bytes: spill.totals().read_bytes(),
        elapsed_time: now.saturating_duration_since(task.submitted_at),
        paused_time: Duration::from_nanos(task.paused_nanos.load(Relaxed)) + listed.waiting_time,
        trackers: Vec::new(),
    }
}

fn trackers_of(task: &Task, pending: &Pending) -> Vec<TrackerSnapshot> {
    // A tracker is younger than its parent, so going from youngest to oldest meets children first.
    let mut children = BTreeMap::<Option<*const Node>, Vec<TrackerSnapshot>>::new();
    let take = |children: &mut BTreeMap<_, Vec<_>>, parent| {
        children.remove(&parent).unwrap_or_default().into_iter().rev().collect()
    };
    for node in task.live_trackers().iter().rev() {
        let (used_bytes, peak_bytes) = figures(&node.account, pending);
        let trackers = take(&mut children, Some(Arc::as_ptr(node)));
        let tracker =
            TrackerSnapshot { label: node.label.to_string(), used_bytes, peak_bytes, trackers };
        children.entry(node.parent.as_ref().map(Arc::as_ptr)).or_default().push(tracker);
    }
    take(&mut children, None)
}

fn chunk_cache(heap: &dyn HeapControl) -> TaskSnapshot {
    let used_bytes = heap.cached_bytes();
    TaskSnapshot {
        id: 0,
        label: "chunk cache".to_owned(),
        kind: TaskKind::Global,
        state: TaskState::Running,
        group: None,
        limit_bytes: None,
        used_bytes,
        peak_bytes: heap.peak_cached_bytes().max(used_bytes),
        reserved_bytes: 0,
        revocable_bytes: 0,
        spill_written_bytes: 0,
        spill_read_bytes: 0,
        elapsed_time: Duration::ZERO,
        paused_time: Duration::ZERO,
        trackers: Vec::new(),
    }
}
