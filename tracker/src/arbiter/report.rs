//! Describes a full limit: which one it is, and who holds the memory under it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::State;
use crate::account::{Account, Shortage};
use crate::error::{Holder, Limit, LimitReport};
use crate::manager::Shared;
use crate::task::Task;

const TOP_HOLDERS: usize = 5;

impl Shared {
    /// The limit of `level` as it was set, before the process's overhead is taken from it.
    pub(super) fn nominal_limit(&self, level: &Account) -> usize {
        if self.is_root(level) { self.limit_bytes() } else { level.limit() }
    }

    /// Whether giving back caches and unused pages might free `bytes` under `level`.
    pub(super) fn may_have_idle(&self, level: &Account, bytes: usize) -> bool {
        let idle_bytes = self.watch.as_ref().map_or(0, |watch| watch.idle_bytes());
        self.is_root(level) && (idle_bytes >= bytes || self.caches.any_registered())
    }

    pub(super) fn fullness_reason(&self, task: &Task, shortage: &Shortage) -> &'static str {
        match shortage.account {
            _ if shortage.is_share => "a task's share of its group is full",
            level if std::ptr::eq(level, **task.account) => "a task's own limit is full",
            level if !self.is_root(level) => "a group's limit is full",
            _ if self.watch.is_some() => "the process limit is full",
            _ => "the budget is full",
        }
    }

    pub(crate) fn report(
        &self,
        state: &State,
        task: &Task,
        requested_bytes: usize,
        shortage: &Shortage,
    ) -> LimitReport {
        let level = shortage.account;
        let is_own = std::ptr::eq(level, **task.account);
        let group = || task.group.as_ref().map(|group| group.name.clone()).unwrap_or_default();
        let limit = match level {
            _ if shortage.is_share => Limit::GroupShare(group()),
            _ if is_own => Limit::Task,
            _ if !self.is_root(level) => Limit::Group(group()),
            _ if self.watch.is_some() => Limit::Process,
            _ => Limit::Budget,
        };
        let limit_bytes =
            if self.is_root(level) { self.limit_bytes() } else { shortage.limit_bytes };

        let mut tasks: Vec<&Task> = if is_own {
            vec![task]
        } else {
            state.registry.running_within(level).map(|task| &**task).collect()
        };
        tasks.sort_by_cached_key(|task| Reverse(task.account.held_bytes()));
        let mut top_holders: Vec<_> =
            tasks.into_iter().take(TOP_HOLDERS).flat_map(holders_in).collect();
        let leftovers =
            state.registry.ended.iter().filter(|ended| !is_own && ended.account.is_within(level));
        top_holders.extend(leftovers.map(|ended| Holder {
            label: format!("{} (ended)", ended.label),
            held_bytes: ended.account.held_bytes(),
        }));
        top_holders.retain(|holder| holder.held_bytes > 0);
        top_holders.sort_by_key(|holder| Reverse(holder.held_bytes));
        top_holders.truncate(TOP_HOLDERS);

        let used_bytes = level.flushed_bytes();
        LimitReport {
            task: task.label.to_string(),
            requested_bytes,
            limit,
            limit_bytes,
            used_bytes,
            reserved_bytes: level.committed_bytes().saturating_sub(used_bytes),
            overhead_bytes: if self.is_root(level) {
                limit_bytes.saturating_sub(level.limit())
            } else {
                0
            },
            top_holders,
            spill_enabled: task.spill,
        }
    }
}

/// A task's outermost trackers, merged by label, and what it holds outside them.
fn holders_in(task: &Task) -> impl Iterator<Item = Holder> {
    let mut by_label = BTreeMap::<String, usize>::new();
    for node in task.live_trackers().iter().filter(|node| node.parent.is_none()) {
        *by_label.entry(format!("{}/{}", task.label, node.label)).or_default() +=
            node.account.held_bytes();
    }
    let rest_bytes = task.account.held_bytes().saturating_sub(by_label.values().sum());
    by_label.insert(task.label.to_string(), rest_bytes);
    by_label.into_iter().map(|(label, held_bytes)| Holder { label, held_bytes })
}
