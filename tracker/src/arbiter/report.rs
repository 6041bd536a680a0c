//! Describes a full limit: which one it is, and who holds the memory under it.
//!
//! Hosts put SQL and user names in labels, so each report is made for one [`Audience`].

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::state::View;
use crate::account::Shortage;
use crate::error::{Holder, Limit, LimitReport, MemoryError};
use crate::root::Root;
use crate::task::TaskCore;

const TOP_HOLDERS: usize = 5;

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

    let mut tasks: Vec<&TaskCore> = if is_own {
        vec![task]
    } else {
        view.registry().running_within(level).map(|task| &**task).collect()
    };
    tasks.sort_by_cached_key(|task| Reverse(task.account.held_bytes()));
    let mut top_holders: Vec<_> =
        tasks.into_iter().take(TOP_HOLDERS).flat_map(|task| holders_in(task, audience)).collect();
    let leftovers =
        view.registry().ended.iter().filter(|ended| !is_own && ended.account.is_within(level));
    top_holders.extend(leftovers.map(|ended| Holder {
        task_id: ended.id,
        label: format!("{} (ended)", audience.name_for(ended.id, &ended.label)),
        held_bytes: ended.account.held_bytes(),
    }));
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
        top_holders,
        spill_enabled: task.spill,
    }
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
