//! Tells the waits that can still end from those that only a cancellation can.
//!
//! A task is runnable if it can go on without a waiting request being granted, and blocked otherwise.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::policy::{self, Blocker, Usage, Wait};
use super::state::View;
use crate::account::{Account, Shortage};
use crate::settings::SlotPolicy;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{IDLE_GRACE, TaskCore, TaskKind};

/// A waiter that revocation cannot serve, or that has waited too long for it.
pub(super) struct Blocked {
    pub(super) ticket: u64,
    pub(super) task: Arc<TaskCore>,
    pub(super) bytes: usize,
    pub(super) shortage: Shortage,
    pub(super) timed_out: bool,
}

/// Waiters that only a cancellation can help, each with the bytes that it would still lack.
pub(super) struct Stuck<'a> {
    pub(super) first: (&'a Blocked, usize),
    /// Those of the rest that no other task's end could help.
    pub(super) hopeless: Vec<&'a Blocked>,
    /// Tasks that are not cancelled for these: those that will free their memory anyway, and idle ones.
    pub(super) spared: BTreeSet<u64>,
}

impl<'a> Stuck<'a> {
    fn of(
        view: View<'_>,
        mut waiters: impl Iterator<Item = (&'a Blocked, usize)>,
        spared: BTreeSet<u64>,
    ) -> Option<Self> {
        let first = waiters.next()?;
        let mut freeable = BTreeMap::new();
        let hopeless = waiters.filter(|&(Blocked { task, shortage, .. }, needed_bytes)| {
            if task.owns(shortage.account) {
                return !is_dynamic_share(task, shortage);
            }
            let all_bytes = *freeable.entry(shortage.account.id()).or_insert_with(|| {
                let tasks = view.registry().running_within(shortage.account);
                let able = tasks
                    .filter(|task| task.kind != TaskKind::Global && !spared.contains(&task.id));
                able.map(|task| task.account.held_bytes()).sum::<usize>()
            });
            let own_bytes =
                if task.kind == TaskKind::Global { 0 } else { task.account.held_bytes() };
            all_bytes.saturating_sub(own_bytes) < needed_bytes
        });
        Some(Self { first, hopeless: hopeless.map(|(waiter, _)| waiter).collect(), spared })
    }
}

/// What the tasks under one limit that are still doing something hold.
#[derive(Clone, Copy)]
pub(super) struct Activity {
    /// What the other tasks hold, and leftovers.
    pinned_bytes: usize,
    /// The active tasks' peaks. That much of the process's overhead may go when they end.
    slack_bytes: usize,
}

/// A task is not active once it has neither allocated nor passed a safe point for most of
/// `wait_timeout`, or is abandoned. A request that can shrink has a `grace`, after which it waits for
/// no idle task, and it waits for no leftovers at all.
pub(super) fn activity(view: View<'_>, level: &Account, grace: Option<Duration>) -> Activity {
    let step = view.state.wait_timeout / 16;
    let is_active = |task: &&Arc<TaskCore>| {
        let mut active_at = task.active_at.lock();
        let mut quiet_for = view.now.saturating_duration_since(*active_at);
        if quiet_for >= step && task.account.is_active.swap(false, SeqCst) {
            (*active_at, quiet_for) = (view.now, Duration::ZERO);
        }
        let is_idle =
            grace.map_or_else(|| view.is_abandoned(task), |it| view.is_idle_for(task, it));
        task.kind != TaskKind::Global && quiet_for <= step * 14 && !is_idle
    };
    let running =
        view.registry().running_within(level).map(|task| (**task.account, is_active(&task)));
    let ended = view.registry().ended.iter();
    let ended =
        ended.map(|ended| (**ended.account, grace.is_none() && view.is_still_freeing(ended)));
    let leftovers = view.leftover_accounts().into_iter().map(|(account, _)| (account, false));
    let (mut pinned_bytes, mut slack_bytes) = (0, 0usize);
    // Only pinned bytes are added up, since active tasks' change while they are read.
    for (account, is_active) in running.chain(ended).chain(leftovers) {
        match is_active {
            _ if !account.is_within(level) => {}
            true => slack_bytes = slack_bytes.saturating_add(account.peak_bytes()),
            false => pinned_bytes += account.held_bytes(),
        }
    }
    Activity { pinned_bytes, slack_bytes }
}

impl Activity {
    /// Whether a request would fit once the active tasks have ended.
    pub(super) fn could_free(self, view: View<'_>, shortage: &Shortage) -> bool {
        self.pinned_bytes + shortage.need_bytes
            <= limit_with_slack(view, shortage, self.slack_bytes)
    }
}

fn limit_with_slack(view: View<'_>, shortage: &Shortage, slack_bytes: usize) -> usize {
    shortage.limit_bytes.saturating_add(slack_bytes).min(view.root.nominal_limit(shortage.account))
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
    let running = view.registry().running.values();
    let mut abandoned: BTreeSet<_> =
        running.filter(|task| view.is_abandoned(task)).map(|task| task.id).collect();
    blocked.iter().for_each(|waiter| _ = abandoned.remove(&waiter.task.id));
    find_timed_out(view, blocked, &abandoned).or_else(|| find_deadlocked(view, blocked, abandoned))
}

fn find_timed_out<'a>(
    view: View<'_>,
    blocked: &'a [Blocked],
    abandoned: &BTreeSet<u64>,
) -> Option<Stuck<'a>> {
    let mut unwinding = BTreeMap::new();
    let waiters = blocked.iter().filter(|waiter| waiter.timed_out).filter_map(|waiter| {
        // A victim that is still unwinding gets its time before a timeout takes another.
        let level = waiter.shortage.account;
        let unwinding_bytes = match waiter.task.owns(level) {
            true => 0,
            false => *unwinding.entry(level.id()).or_insert_with(|| view.unwinding_bytes(level)),
        };
        let needed_bytes = waiter.shortage.missing_bytes_now().saturating_sub(unwinding_bytes);
        (needed_bytes > 0).then_some((waiter, needed_bytes))
    });
    Stuck::of(view, waiters, abandoned.clone())
}

fn find_deadlocked<'a>(
    view: View<'_>,
    blocked: &'a [Blocked],
    mut abandoned: BTreeSet<u64>,
) -> Option<Stuck<'a>> {
    // Blocked tasks are found before bytes are read, since only their bytes stay as they are.
    let blocked_ids = blocked_tasks(view, blocked);
    // A task that waits for a blocked one inside it frees nothing either, and fails with that one.
    let inner = blocked.iter().filter(|waiter| blocked_ids.contains(&waiter.task.id));
    let outer = inner.filter_map(|waiter| view.registry().running.get(&waiter.task.outer_id?));
    abandoned.extend(outer.filter(|task| view.is_idle_for(task, IDLE_GRACE)).map(|task| task.id));
    let mut tasks = usages(view, blocked, &(&blocked_ids | &abandoned));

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
                limit_bytes: limit_with_slack(view, shortage, slack_bytes),
                need_bytes: shortage.need_bytes,
            },
        };
        Wait { task: task.id, blocker }
    });
    let stuck = policy::find_deadlock(&mut tasks, &waits.collect::<Vec<_>>());
    stuck.first()?;
    let runnable = tasks.iter().filter(|(_, task)| task.is_runnable).map(|(&id, _)| id);
    let spared = runnable.chain(abandoned).collect();
    Stuck::of(view, stuck.into_iter().map(|(index, bytes)| (&blocked[index], bytes)), spared)
}

fn usages(
    view: View<'_>,
    blocked: &[Blocked],
    blocked_tasks: &BTreeSet<u64>,
) -> BTreeMap<u64, Usage> {
    let root = Some(view.root.account.id());
    let ended = view.registry().ended.iter().map(|ended| {
        let is_runnable = view.is_still_freeing(ended);
        let (bytes, levels) = (ended.account.held_bytes(), [root, ended.group_id]);
        (ended.id, Usage { bytes, levels, has_slot: false, is_runnable })
    });
    let askers = blocked.iter().map(|waiter| &waiter.task);
    let live = view.registry().running.values().chain(askers).map(|task| {
        let is_runnable = match task.cancelled_at() {
            Some(at) => !view.has_timed_out(at) && !view.is_abandoned(task),
            // A global object does not end, so nobody waits for it to.
            None if task.kind == TaskKind::Global && !view.is_waiting(task) => false,
            None => !blocked_tasks.contains(&task.id),
        };
        let (bytes, levels) = (task.account.held_bytes(), [root, task.group_id()]);
        (task.id, Usage { bytes, levels, has_slot: task.group.is_some(), is_runnable })
    });
    // No task's id is this high.
    let leftovers = view.leftover_accounts().into_iter().map(|(account, group_id)| {
        let (bytes, levels) = (account.held_bytes(), [root, group_id]);
        (!u64::from(account.id()), Usage { bytes, levels, has_slot: false, is_runnable: false })
    });
    ended.chain(live).chain(leftovers).collect()
}

/// The tasks that have a blocked waiter, and no worker, waiter or revocation that can go on.
fn blocked_tasks(view: View<'_>, blocked: &[Blocked]) -> BTreeSet<u64> {
    let all_parked = |task: &TaskCore| {
        let workers = task.live_workers();
        !view.awaits_input(task, &workers)
            && workers.iter().all(|worker| worker.is_parked(view.now))
    };
    let tasks = blocked.iter().map(|waiter| &waiter.task);
    let mut ids: BTreeSet<_> = tasks.filter(|task| all_parked(task)).map(|task| task.id).collect();

    // A worker may have freed memory and parked since the round read the figures.
    let has_room = blocked.iter().filter(|waiter| waiter.shortage.missing_bytes_now() == 0);
    let served = view.state.waiters.iter().filter(|(ticket, _)| {
        blocked.binary_search_by_key(ticket, |blocked| blocked.ticket).is_err()
    });
    let spilling = view.state.holders.values().filter(|holder| holder.coming_bytes() > 0);
    let runnable = (has_room.map(|waiter| &waiter.task))
        .chain(served.map(|(_, waiter)| &waiter.scope.task))
        .chain(spilling.map(|holder| &holder.scope.task));
    for task in runnable {
        ids.remove(&task.id);
    }
    ids
}
