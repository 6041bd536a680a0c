//! Takes a snapshot. Only lists are copied under the lock, so polling does not hold up reservations.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::resident::ResidentParts;
use super::{
    GroupSnapshot, KindTotal, Leftover, ProcessSnapshot, Snapshot, TaskSnapshot, TrackerSnapshot,
};
use crate::account::{Unflushed, claim_frees, hook, process_account};
use crate::arbiter::{Arbiter, TaskStatus, View};
use crate::collector::Marks;
use crate::history::Recorder;
use crate::root::{HeapControl, ProcessMonitor, Root};
use crate::task::{Registry, Scope, TaskCore, TaskKind, TaskState, UNLISTED_LABEL};

/// Reads every figure, but the trackers only of the tasks that `select` leaves in the list.
pub(crate) fn read(
    arbiter: &Arbiter,
    history: &Recorder,
    select: impl FnOnce(&mut Vec<TaskSnapshot>),
) -> Snapshot {
    arbiter.leases.close_all();
    claim_frees();
    let (root, unflushed, now) = (&arbiter.root, &Unflushed::collect(), arbiter.now());
    arbiter.update_registry(|registry| registry.forget_ended(usize::MAX));
    let (statuses, groups, mut leftovers) = arbiter.inspect(now, |view| {
        let registry = view.registry();
        (view.statuses(), list_groups(registry, unflushed), list_leftovers(view, unflushed))
    });
    leftovers.sort_by_key(|leftover| Reverse(leftover.used_bytes));

    let mut tasks: Vec<_> =
        statuses.iter().map(|status| describe(status, unflushed, now)).collect();
    let totals = totals(&tasks, history);
    let revocable_bytes = tasks.iter().map(|task| task.revocable_bytes).sum();
    let (used_bytes, peak_bytes) = unflushed.used_and_peak_bytes(&root.account);
    let allocator_cached_bytes =
        root.heap().map_or(0, |heap| heap.cached_bytes() + hook::thread_cached_bytes());
    let process = root.monitor.as_ref().map(|monitor| {
        let known = ResidentParts {
            task_bytes: used_bytes,
            unowned_bytes: unflushed.used_bytes(process_account()),
            allocator_cached_bytes,
            ..ResidentParts::default()
        };
        describe_process(root, monitor, known)
    });

    select(&mut tasks);
    for task in &mut tasks {
        if let Ok(place) = statuses.binary_search_by_key(&task.id, |status| status.task.id) {
            task.trackers = trackers_of(&statuses[place].task, unflushed);
        }
    }
    Snapshot {
        limit_bytes: root.limit_bytes(),
        used_bytes,
        peak_bytes,
        reserved_bytes: root.account.reserved_bytes(),
        revocable_bytes,
        cached_bytes: root.caches.cached_bytes() + allocator_cached_bytes,
        spill_written_bytes: history.spilled.written_bytes(),
        spill_read_bytes: history.spilled.read_bytes(),
        process,
        totals,
        groups,
        tasks,
        leftovers,
    }
}

fn totals(tasks: &[TaskSnapshot], history: &Recorder) -> Vec<KindTotal> {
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
    for total in &mut totals {
        total.peak_bytes = history.raise_kind_peak(total.kind, total.peak_bytes);
    }
    totals.into()
}

fn describe_process(
    root: &Root,
    monitor: &ProcessMonitor,
    mut known: ResidentParts,
) -> ProcessSnapshot {
    let resident_bytes = monitor.sample(root);
    known.code_bytes = monitor.code_bytes();
    known.unused_page_bytes = root.heap().and_then(HeapControl::unused_bytes).unwrap_or(0);
    let chunk_cache_bytes = root.heap().map_or(0, HeapControl::cached_bytes);
    let peak_bytes = root.heap().map_or(0, HeapControl::peak_cached_bytes);
    ProcessSnapshot {
        resident_bytes,
        peak_resident_bytes: monitor.peak_resident_bytes(),
        soft_limit_bytes: Marks::soft_limit_bytes(root.limit_bytes()),
        unowned_bytes: known.unowned_bytes,
        chunk_cache_bytes,
        peak_chunk_cache_bytes: peak_bytes.max(chunk_cache_bytes),
        resident_parts: known.fitted_to(resident_bytes),
        total_bytes: monitor.system().total_bytes,
        total_source: monitor.system().source,
    }
}

fn list_groups(registry: &Registry, unflushed: &Unflushed) -> Vec<GroupSnapshot> {
    let groups = registry.live_groups().map(|group| {
        let (used_bytes, peak_bytes) = unflushed.used_and_peak_bytes(&group.account);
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

fn list_leftovers(view: View<'_>, unflushed: &Unflushed) -> Vec<Leftover> {
    let leftovers = view.registry().ended.iter().filter_map(|ended| {
        let used_bytes = Some(unflushed.used_bytes(&ended.account)).filter(|&bytes| bytes > 0)?;
        Some(Leftover {
            id: ended.id,
            label: ended.label.to_string(),
            kind: ended.kind,
            used_bytes,
        })
    });
    let unlisted =
        view.leftover_accounts().into_iter().map(|(account, _)| unflushed.used_bytes(account));
    let unlisted = Some(unlisted.sum()).filter(|&bytes| bytes > 0).map(|used_bytes| Leftover {
        id: 0,
        label: UNLISTED_LABEL.to_owned(),
        kind: TaskKind::Query,
        used_bytes,
    });
    leftovers.chain(unlisted).collect()
}

fn describe(status: &TaskStatus, unflushed: &Unflushed, now: Instant) -> TaskSnapshot {
    let task = &status.task;
    let (used_bytes, peak_bytes) = unflushed.used_and_peak_bytes(&task.account);
    let spill = &task.spill_counter;
    TaskSnapshot {
        id: task.id,
        label: task.label.to_string(),
        kind: task.kind,
        state: match status.state {
            _ if task.is_cancelled() => TaskState::Cancelled,
            TaskState::Running if spill.wrote_lately(Instant::now()) => TaskState::Spilling,
            state => state,
        },
        group: task.group_name(),
        limit_bytes: task.limit(),
        used_bytes,
        peak_bytes,
        reserved_bytes: task.account.reserved_bytes(),
        revocable_bytes: status.revocable_bytes,
        spill_written_bytes: spill.totals().written_bytes(),
        spill_read_bytes: spill.totals().read_bytes(),
        elapsed_time: now.saturating_duration_since(task.submitted_at),
        paused_time: task.paused_time() + status.waiting_time,
        trackers: Vec::new(),
    }
}

fn trackers_of(task: &TaskCore, unflushed: &Unflushed) -> Vec<TrackerSnapshot> {
    // A tracker is younger than its parent, so going from youngest to oldest meets children first.
    let mut children = BTreeMap::<Option<*const Scope>, Vec<TrackerSnapshot>>::new();
    let take = |children: &mut BTreeMap<_, Vec<_>>, parent| {
        children.remove(&parent).unwrap_or_default().into_iter().rev().collect()
    };
    for scope in task.live_trackers().iter().rev() {
        let (used_bytes, peak_bytes) = unflushed.used_and_peak_bytes(&scope.account);
        let trackers = take(&mut children, Some(Arc::as_ptr(scope)));
        let tracker =
            TrackerSnapshot { label: scope.label.to_string(), used_bytes, peak_bytes, trackers };
        children.entry(scope.parent.as_ref().map(Arc::as_ptr)).or_default().push(tracker);
    }
    take(&mut children, None)
}
