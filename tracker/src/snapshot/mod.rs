//! Who holds what, at one moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use serde::Serialize;

use crate::account::ledger::{Pending, thread_cached_bytes};
use crate::account::{Account, PROCESS, account};
use crate::arbiter::Purpose;
use crate::manager::MemoryManager;
use crate::process::TotalSource;
use crate::scope::untracked;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Task, TaskKind, TaskState};
use crate::tracker::Node;

mod display;

/// The memory of one runtime. It displays as a table, and serialises.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The process limit, or the budget.
    pub limit_bytes: usize,
    /// Live bytes of all tasks, leftovers included.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Promised to tasks and not allocated yet.
    pub reserved_bytes: usize,
    /// The part of `used_bytes` that tasks could spill.
    pub revocable_bytes: usize,
    /// What could be given back at once: registered caches and the allocator's free blocks.
    pub cached_bytes: usize,
    /// `None` for a runtime with a budget.
    pub process: Option<ProcessSnapshot>,
    /// One entry for each [`TaskKind`].
    pub totals: Vec<KindTotal>,
    /// The workload groups.
    pub groups: Vec<GroupSnapshot>,
    /// Queued and running tasks, oldest first. The chunk cache is the Global one with id 0.
    pub tasks: Vec<TaskSnapshot>,
    /// Ended tasks that still own bytes, largest first.
    pub leftovers: Vec<Leftover>,
}

/// The process as the kernel sees it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProcessSnapshot {
    /// Resident memory, without mapped data files.
    pub resident_bytes: usize,
    /// A Minor GC starts above this.
    pub soft_limit_bytes: usize,
    /// Allocated outside any task.
    pub unowned_bytes: usize,
    /// The tightest cgroup limit, else RAM.
    pub total_bytes: usize,
    /// Which of them it is.
    pub total_source: TotalSource,
}

/// The queued and running tasks of one kind.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KindTotal {
    /// The kind.
    pub kind: TaskKind,
    /// How many there are.
    pub tasks: usize,
    /// Their live bytes.
    pub used_bytes: usize,
}

/// One workload group.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupSnapshot {
    /// Its name.
    pub name: String,
    /// Its limit.
    pub limit_bytes: usize,
    /// Live bytes of its tasks.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Slots that its running tasks take.
    pub running_slots: usize,
}

/// One queued or running task.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// See [`MemLimiter::id`](crate::MemLimiter::id).
    pub id: u64,
    /// Its label.
    pub label: String,
    /// Its kind.
    pub kind: TaskKind,
    /// What it is doing about memory.
    pub state: TaskState,
    /// The name of its group.
    pub group: Option<String>,
    /// Its own limit.
    pub limit_bytes: Option<usize>,
    /// Its live bytes.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// Promised to it and not allocated yet.
    pub reserved_bytes: usize,
    /// The part of `used_bytes` that it could spill.
    pub revocable_bytes: usize,
    /// Its outermost trackers, oldest first.
    pub trackers: Vec<TrackerSnapshot>,
}

/// One tracker.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrackerSnapshot {
    /// Its label.
    pub label: String,
    /// Its live bytes, those of the trackers under it included.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// The trackers that were created under it.
    pub trackers: Vec<TrackerSnapshot>,
}

/// Bytes that outlived their task.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Leftover {
    /// The id that the task had.
    pub id: u64,
    /// Its label.
    pub label: String,
    /// Its kind.
    pub kind: TaskKind,
    /// What is still allocated.
    pub used_bytes: usize,
}

impl TaskSnapshot {
    /// How far it is past its own limit.
    pub fn overcommit_bytes(&self) -> usize {
        self.limit_bytes.map_or(0, |limit_bytes| self.used_bytes.saturating_sub(limit_bytes))
    }
}

impl Snapshot {
    /// The `count` tasks that use the most, largest first.
    pub fn top_by_use(&self, count: usize) -> Vec<&TaskSnapshot> {
        self.top_by(count, |task| task.used_bytes)
    }

    /// The `count` tasks that are furthest past their own limits, largest first.
    pub fn top_by_overcommit(&self, count: usize) -> Vec<&TaskSnapshot> {
        self.top_by(count, TaskSnapshot::overcommit_bytes)
    }

    fn top_by(&self, count: usize, bytes: fn(&TaskSnapshot) -> usize) -> Vec<&TaskSnapshot> {
        let mut tasks: Vec<_> = self.tasks.iter().filter(|task| bytes(task) > 0).collect();
        tasks.sort_by_key(|task| Reverse(bytes(task)));
        tasks.truncate(count);
        tasks
    }
}

impl MemoryManager {
    /// Reads every figure. Tasks go on meanwhile, so the figures need not add up to the byte.
    pub fn snapshot(&self) -> Snapshot {
        untracked(|| self.read_snapshot())
    }

    fn read_snapshot(&self) -> Snapshot {
        let manager = &self.shared;
        let pending = Pending::collect();

        // Only the lists are copied under the lock, so that polling does not hold up reservations.
        let mut state = manager.state.lock();
        state.registry.forget_ended(usize::MAX);
        let mut listed = BTreeMap::new();
        for (tasks, task_state) in [
            (&state.registry.running, TaskState::Running),
            (&state.registry.queued, TaskState::Queued),
        ] {
            listed.extend(tasks.iter().map(|(&id, task)| (id, (Arc::clone(task), task_state, 0))));
        }
        for waiter in state
            .waiters
            .values()
            .filter(|waiter| waiter.outcome.is_none() && waiter.purpose != Purpose::Admission)
        {
            listed.entry(waiter.node.task.id).and_modify(|entry| entry.1 = TaskState::Paused);
        }
        for holder in state.revocables.values() {
            listed.entry(holder.node.task.id).and_modify(|(_, task_state, revocable_bytes)| {
                *revocable_bytes += holder.bytes.load(Relaxed);
                if holder.requested_bytes.load(Relaxed) > 0 {
                    *task_state = TaskState::Spilling;
                }
            });
        }
        let groups = state.registry.groups.iter().filter_map(Weak::upgrade).map(|group| {
            let (used_bytes, peak_bytes) = figures(&group.account, &pending);
            let (limit_bytes, running_slots) =
                (group.account.limit(), state.registry.running_slots(&group));
            GroupSnapshot {
                name: group.name.clone(),
                limit_bytes,
                used_bytes,
                peak_bytes,
                running_slots,
            }
        });
        let groups = groups.collect();
        let leftovers = state.registry.ended.iter().map(|ended| Leftover {
            id: ended.id,
            label: ended.label.to_string(),
            kind: ended.kind,
            used_bytes: pending.used_bytes(&ended.account),
        });
        let mut leftovers: Vec<_> = leftovers.filter(|leftover| leftover.used_bytes > 0).collect();
        drop(state);
        leftovers.sort_by_key(|leftover| Reverse(leftover.used_bytes));

        let chunk_bytes = manager
            .watch
            .as_ref()
            .and_then(|watch| watch.heap.as_ref())
            .map(|heap| heap.cached_bytes());
        let described = listed.into_values().map(|(task, state, revocable_bytes)| {
            describe(&task, state, revocable_bytes, &pending)
        });
        let tasks: Vec<_> = chunk_bytes.map(chunk_cache).into_iter().chain(described).collect();
        let total = |kind| {
            let of_kind = tasks.iter().filter(|task| task.kind == kind);
            KindTotal {
                kind,
                tasks: of_kind.clone().count(),
                used_bytes: of_kind.map(|task| task.used_bytes).sum(),
            }
        };
        let process = manager.watch.as_ref().map(|watch| ProcessSnapshot {
            resident_bytes: watch.sample(manager),
            soft_limit_bytes: watch.marks(manager.limit_bytes()).soft_limit_bytes,
            unowned_bytes: account(PROCESS).map_or(0, |process| pending.used_bytes(process)),
            total_bytes: watch.system().total_bytes,
            total_source: watch.system().source.clone(),
        });
        let (used_bytes, peak_bytes) = figures(&manager.root, &pending);
        Snapshot {
            limit_bytes: manager.limit_bytes(),
            used_bytes,
            peak_bytes,
            reserved_bytes: manager.root.reserved_bytes(),
            revocable_bytes: tasks.iter().map(|task| task.revocable_bytes).sum(),
            cached_bytes: manager.caches.cached_bytes()
                + chunk_bytes.map_or(0, |bytes| bytes + thread_cached_bytes()),
            process,
            totals: TaskKind::ALL.map(total).into(),
            groups,
            tasks,
            leftovers,
        }
    }
}

fn figures(account: &'static Account, pending: &Pending) -> (usize, usize) {
    let used_bytes = pending.used_bytes(account);
    (used_bytes, used_bytes.max(account.peak_bytes()))
}

fn describe(
    task: &Task,
    state: TaskState,
    revocable_bytes: usize,
    pending: &Pending,
) -> TaskSnapshot {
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
    let (used_bytes, peak_bytes) = figures(&task.account, pending);
    TaskSnapshot {
        id: task.id,
        label: task.label.to_string(),
        kind: task.kind,
        state: if task.is_cancelled() { TaskState::Cancelled } else { state },
        group: task.group.as_ref().map(|group| group.name.clone()),
        limit_bytes: task.limit(),
        used_bytes,
        peak_bytes,
        reserved_bytes: task.account.reserved_bytes(),
        revocable_bytes,
        trackers: take(&mut children, None),
    }
}

fn chunk_cache(cached_bytes: usize) -> TaskSnapshot {
    TaskSnapshot {
        id: 0,
        label: "chunk cache".to_owned(),
        kind: TaskKind::Global,
        state: TaskState::Running,
        group: None,
        limit_bytes: None,
        used_bytes: cached_bytes,
        peak_bytes: cached_bytes,
        reserved_bytes: 0,
        revocable_bytes: 0,
        trackers: Vec::new(),
    }
}
