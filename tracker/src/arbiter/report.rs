//! Describes a full limit: which one it is, and who holds the memory under it.
//!
//! Hosts put SQL and user names in labels, so each report is made for one [`Audience`].

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::state::View;
use crate::account::{Account, Shortage};
use crate::error::{Growth, Holder, Limit, LimitReport, MemoryError};
use crate::root::Root;
use crate::task::{TaskCore, UNLISTED_LABEL};

const TOP_HOLDERS: usize = 5;
const LARGEST_LIFETIME: Duration = Duration::from_millis(100);

/// Who reads a report, which decides whose labels are in it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    /// The task with this id, through its error. It sees its own labels.
    Task(u64),
    /// Whoever reads events and the history, and sees every label.
    Host,
}

impl Audience {
    fn sees_labels_of(self, task_id: u64) -> bool {
        self == Self::Host || self == Self::Task(task_id)
    }

    fn name_for(self, task_id: u64, label: &str) -> String {
        if self.sees_labels_of(task_id) { label.to_owned() } else { format!("task {task_id}") }
    }
}

/// Which limit is full, in a few words that name no task.
pub(super) fn reason(root: &Root, task: &TaskCore, shortage: &Shortage) -> &'static str {
    match shortage.account {
        _ if shortage.is_share => "a task's share of its group is full",
        level if task.owns(level) => "a task's own limit is full",
        level if !root.is(level) => "a group's limit is full",
        _ if root.monitor.is_some() => "the process limit is full",
        _ => "the budget is full",
    }
}

/// The error for `task`'s own request.
pub(super) fn refusal(
    view: View<'_>,
    task: &TaskCore,
    bytes: usize,
    shortage: &Shortage,
) -> MemoryError {
    task.note_failure(!task.is_cancelled());
    let report = describe(view, task, bytes, shortage, Audience::Task(task.id));
    MemoryError::LimitExceeded(Arc::new(report))
}

pub(super) fn describe(
    view: View<'_>,
    task: &TaskCore,
    requested_bytes: usize,
    shortage: &Shortage,
    audience: Audience,
) -> LimitReport {
    let level = shortage.account;
    let is_own = task.owns(level);
    let group = || task.group_name().unwrap_or_default();
    let limit = match level {
        _ if shortage.is_share => Limit::GroupShare(group()),
        _ if is_own => Limit::Task,
        _ if !view.root.is(level) => Limit::Group(group()),
        _ if view.root.monitor.is_some() => Limit::Process,
        _ => Limit::Budget,
    };
    let limit_bytes =
        if view.root.is(level) { view.root.limit_bytes() } else { shortage.limit_bytes };

    let tasks = if is_own { vec![task] } else { largest_tasks(view, level) };
    let mut top_holders: Vec<_> =
        tasks.into_iter().flat_map(|task| holders_in(task, audience)).collect();
    if !is_own {
        top_holders.extend(leftover_holders(view, level, audience));
    }
    top_holders.retain(|holder| holder.held_bytes > 0);
    top_holders.sort_by_key(|holder| Reverse(holder.held_bytes));
    top_holders.truncate(TOP_HOLDERS);

    let used_bytes = level.flushed_bytes();
    LimitReport {
        task_id: task.id,
        task: audience.name_for(task.id, &task.label),
        is_labelled: audience.sees_labels_of(task.id),
        requested_bytes,
        limit,
        limit_bytes,
        used_bytes,
        reserved_bytes: level.committed_bytes().saturating_sub(used_bytes),
        overhead_bytes: if view.root.is(level) {
            limit_bytes.saturating_sub(level.limit())
        } else {
            0
        },
        growth: view.root.is(level).then(|| growth(view, shortage)).flatten(),
        top_holders,
        spill_enabled: task.spill,
    }
}

/// The growth outside tasks, if that is what a shortage under the process limit comes from.
fn growth(view: View<'_>, shortage: &Shortage) -> Option<Growth> {
    let growth = Growth {
        container_bytes: view.root.container_cut_bytes(),
        live_tasks: view.registry().running.len() + view.registry().queued.len(),
        ..view.root.monitor.as_ref()?.growth()
    };
    let least_bytes = shortage.missing_bytes_now().max(view.root.limit_bytes() / 4);
    (growth.bytes() >= least_bytes).then_some(growth)
}

fn largest_tasks<'a>(view: View<'a>, level: &Account) -> Vec<&'a TaskCore> {
    let mut largest = view.state.largest.borrow_mut();
    let kept = largest.take().filter(|(id, at, _)| {
        view.state.is_crowded() && *id == level.id() && view.now < *at + LARGEST_LIFETIME
    });
    let (.., ids) = largest.insert(kept.unwrap_or_else(|| {
        let tasks = view.registry().running_within(level);
        let mut tasks: Vec<_> =
            tasks.map(|task| (Reverse(task.account.held_bytes()), task.id)).collect();
        tasks.sort_unstable();
        (level.id(), view.now, tasks.into_iter().take(TOP_HOLDERS).map(|(_, id)| id).collect())
    }));
    ids.iter().filter_map(|id| view.registry().running.get(id)).map(Arc::as_ref).collect()
}

fn leftover_holders(view: View<'_>, level: &Account, audience: Audience) -> Vec<Holder> {
    let ended = view.registry().ended.iter().filter(|ended| ended.account.is_within(level));
    let mut ended: Vec<_> = ended.map(|ended| (ended.account.held_bytes(), ended)).collect();
    ended.sort_by_key(|&(held_bytes, _)| Reverse(held_bytes));
    let listed = ended.into_iter().take(TOP_HOLDERS).map(|(held_bytes, ended)| {
        let label = format!("{} (ended)", audience.name_for(ended.id, &ended.label));
        Holder { task_id: ended.id, label, held_bytes }
    });
    let unlisted =
        view.leftover_accounts().into_iter().filter(|(account, _)| account.is_within(level));
    let held_bytes = unlisted.map(|(account, _)| account.held_bytes()).sum();
    listed.chain([Holder { task_id: 0, label: UNLISTED_LABEL.to_owned(), held_bytes }]).collect()
}

/// A task's outermost trackers, merged by label, and what it holds outside them. For an audience
/// that may not see their labels, the task is one holder.
fn holders_in(task: &TaskCore, audience: Audience) -> impl Iterator<Item = Holder> {
    let mut by_label = BTreeMap::<String, usize>::new();
    let trackers = if audience.sees_labels_of(task.id) { task.live_trackers() } else { Vec::new() };
    for tracker in trackers.iter().filter(|tracker| tracker.parent.is_none()) {
        *by_label.entry(format!("{}/{}", task.label, tracker.label)).or_default() +=
            tracker.account.held_bytes();
    }
    let rest_bytes = task.account.held_bytes().saturating_sub(by_label.values().sum());
    by_label.insert(audience.name_for(task.id, &task.label), rest_bytes);
    by_label.into_iter().map(|(label, held_bytes)| Holder { task_id: task.id, label, held_bytes })
}
