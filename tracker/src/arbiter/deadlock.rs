//! Tells the waits that can still end from those that only a cancellation can.
//!
//! A task is runnable if it can go on without a waiting request being granted, and blocked otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::policy::{self, Blocker, Usage, Wait};
use super::state::View;
use crate::account::Shortage;
use crate::settings::SlotPolicy;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{TaskCore, TaskKind};

/// A waiter that revocation cannot serve, or that has waited too long for it.
pub(super) struct Blocked {
    pub(super) ticket: u64,
    pub(super) task: Arc<TaskCore>,
    pub(super) bytes: usize,
    pub(super) shortage: Shortage,
    pub(super) timed_out: bool,
}

/// A waiter on whose behalf a task must now be cancelled.
pub(super) struct Stuck<'a> {
    pub(super) waiter: &'a Blocked,
    pub(super) needed_bytes: usize,
    /// Tasks that are expected to free their memory anyway, so cancelling one gains nothing.
    pub(super) runnable: BTreeSet<u64>,
}

/// Whether `shortage` is of a share that grows when other tasks end.
pub(super) fn is_dynamic_share(task: &TaskCore, shortage: &Shortage) -> bool {
    let policy = task.group.as_ref().map(|group| group.settings.lock().slot_policy);
    shortage.is_share && policy == Some(SlotPolicy::Dynamic)
}

pub(super) fn find_stuck<'a>(view: View<'_>, blocked: &'a [Blocked]) -> Option<Stuck<'a>> {
    if blocked.is_empty() {
        return None;
    }
    find_timed_out(view, blocked).or_else(|| find_deadlocked(view, blocked))
}

fn find_timed_out<'a>(view: View<'_>, blocked: &'a [Blocked]) -> Option<Stuck<'a>> {
    blocked.iter().filter(|waiter| waiter.timed_out).find_map(|waiter| {
        // A victim that is still unwinding gets its time before a timeout takes another.
        let unwinding_bytes = view.unwinding_bytes(waiter.shortage.account);
        let needed_bytes = waiter.shortage.missing_bytes_now().saturating_sub(unwinding_bytes);
        (needed_bytes > 0).then(|| Stuck { waiter, needed_bytes, runnable: BTreeSet::new() })
    })
}

fn find_deadlocked<'a>(view: View<'_>, blocked: &'a [Blocked]) -> Option<Stuck<'a>> {
    // Blocked tasks are found before bytes are read, since only their bytes stay as they are.
    let mut tasks = usages(view, blocked, &blocked_tasks(view, blocked));

    // Part of the process's overhead is runnable tasks' unused pages, which go when those tasks end.
    let runnable = view.registry().running.values().filter(|task| tasks[&task.id].is_runnable);
    let slack_bytes =
        runnable.fold(0, |sum: usize, task| sum.saturating_add(task.account.peak_bytes()));
    let waits = blocked.iter().map(|Blocked { task, shortage, .. }| {
        let blocker = match task.group_id() {
            Some(group) if is_dynamic_share(task, shortage) => Blocker::Share(group),
            _ if task.owns(shortage.account) => Blocker::Own,
            _ => Blocker::Limit {
                level: shortage.account.id(),
                limit_bytes: (shortage.limit_bytes.saturating_add(slack_bytes))
                    .min(view.root.nominal_limit(shortage.account)),
                need_bytes: shortage.need_bytes,
            },
        };
        Wait { task: task.id, blocker }
    });
    let (index, needed_bytes) = policy::find_deadlock(&mut tasks, &waits.collect::<Vec<_>>())?;
    let runnable = tasks.iter().filter(|(_, task)| task.is_runnable).map(|(&id, _)| id).collect();
    Some(Stuck { waiter: &blocked[index], needed_bytes, runnable })
}

fn usages(
    view: View<'_>,
    blocked: &[Blocked],
    blocked_tasks: &BTreeSet<u64>,
) -> BTreeMap<u64, Usage> {
    let root = Some(view.root.account.id());
    // Blocks are often dropped just after their task's last handle, so they are waited for.
    let ended = view.registry().ended.iter().map(|ended| {
        let is_runnable = !view.has_timed_out(ended.ended_at);
        let (bytes, levels) = (ended.account.held_bytes(), [root, ended.group_id]);
        (ended.id, Usage { bytes, levels, has_slot: false, is_runnable })
    });
    let askers = blocked.iter().map(|waiter| &waiter.task);
    let live = view.registry().running.values().chain(askers.clone()).map(|task| {
        let is_asking = || askers.clone().any(|asker| asker.id == task.id);
        let is_runnable = match task.cancelled_at() {
            Some(at) => !view.has_timed_out(at),
            // A global object does not end, so nobody waits for it to.
            None if task.kind == TaskKind::Global && !is_asking() => false,
            None => !blocked_tasks.contains(&task.id),
        };
        let (bytes, levels) = (task.account.held_bytes(), [root, task.group_id()]);
        (task.id, Usage { bytes, levels, has_slot: task.group.is_some(), is_runnable })
    });
    let mut tasks = BTreeMap::new();
    tasks.extend(ended.chain(live));
    tasks
}

/// The tasks that have a blocked waiter, and no worker, waiter or revocation that can go on.
fn blocked_tasks(view: View<'_>, blocked: &[Blocked]) -> BTreeSet<u64> {
    let all_parked =
        |task: &TaskCore| task.live_workers().iter().all(|worker| worker.is_parked(view.now));
    let tasks = blocked.iter().map(|waiter| &waiter.task);
    let mut ids: BTreeSet<_> = tasks.filter(|task| all_parked(task)).map(|task| task.id).collect();

    // A worker may have freed memory and parked since the round read the figures.
    let has_room = blocked.iter().filter(|waiter| waiter.shortage.missing_bytes_now() == 0);
    let served = view.state.waiters.iter().filter(|(ticket, _)| {
        blocked.binary_search_by_key(ticket, |blocked| &blocked.ticket).is_err()
    });
    let spilling =
        view.state.holders.values().filter(|holder| holder.requested_bytes.load(SeqCst) > 0);
    let runnable = (has_room.map(|waiter| &waiter.task))
        .chain(served.map(|(_, waiter)| &waiter.scope.task))
        .chain(spilling.map(|holder| &holder.scope.task));
    for task in runnable {
        ids.remove(&task.id);
    }
    ids
}
