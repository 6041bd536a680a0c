//! Tells the waits that can still end from those that only a cancellation can.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::State;
use super::policy::{self, Holding, Obstacle, Wait};
use crate::account::Shortage;
use crate::group::SlotPolicy;
use crate::manager::Shared;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{Task, TaskKind};

/// A waiter that revocation cannot serve, or that has waited too long for it.
pub(super) struct Blocked {
    pub(super) ticket: u64,
    pub(super) task: Arc<Task>,
    pub(super) bytes: usize,
    pub(super) shortage: Shortage,
    pub(super) timed_out: bool,
}

/// A waiter on whose behalf a task must now be cancelled.
pub(super) struct Stuck<'a> {
    pub(super) waiter: &'a Blocked,
    pub(super) needed_bytes: usize,
    /// Tasks whose memory is counted on already, so that cancelling one would gain nothing.
    pub(super) spared: BTreeSet<u64>,
}

/// Whether `shortage` is of a share that grows when other tasks end.
pub(super) fn is_dynamic_share(task: &Task, shortage: &Shortage) -> bool {
    let policy = task.group.as_ref().map(|group| group.settings.lock().slot_policy);
    shortage.is_share && policy == Some(SlotPolicy::Dynamic)
}

impl Shared {
    pub(super) fn find_stuck<'a>(
        &self,
        state: &State,
        blocked: &'a [Blocked],
        now: Instant,
    ) -> Option<Stuck<'a>> {
        if blocked.is_empty() {
            return None;
        }
        self.find_overdue(state, blocked, now).or_else(|| self.find_deadlocked(state, blocked, now))
    }

    fn find_overdue<'a>(
        &self,
        state: &State,
        blocked: &'a [Blocked],
        now: Instant,
    ) -> Option<Stuck<'a>> {
        blocked.iter().filter(|waiter| waiter.timed_out).find_map(|waiter| {
            // A victim that is still unwinding gets its time before a timeout takes another.
            let dying_bytes = self.dying_bytes(state, waiter.shortage.account, now);
            let needed_bytes = waiter.shortage.missing_bytes_now().saturating_sub(dying_bytes);
            (needed_bytes > 0).then(|| Stuck { waiter, needed_bytes, spared: BTreeSet::new() })
        })
    }

    fn find_deadlocked<'a>(
        &self,
        state: &State,
        blocked: &'a [Blocked],
        now: Instant,
    ) -> Option<Stuck<'a>> {
        // Who stands still is read before any bytes are, since only then do those stay as they are.
        let still = standing_still(state, blocked, now);
        let mut tasks = self.holdings(state, blocked, &still, now);

        // The process's overhead is partly the moving tasks' unused pages, and goes with them.
        let moving = state.registry.running.values().filter(|task| tasks[&task.id].is_moving);
        let slack_bytes =
            moving.fold(0, |sum: usize, task| sum.saturating_add(task.account.peak_bytes()));
        let waits = blocked.iter().map(|Blocked { task, shortage, .. }| {
            let obstacle = match task.group_id() {
                Some(group) if is_dynamic_share(task, shortage) => Obstacle::Share(group),
                _ if std::ptr::eq(shortage.account, **task.account) => Obstacle::Own,
                _ => Obstacle::Limit {
                    level: shortage.account.id(),
                    limit_bytes: (shortage.limit_bytes.saturating_add(slack_bytes))
                        .min(self.nominal_limit(shortage.account)),
                    need_bytes: shortage.need_bytes,
                },
            };
            Wait { task: task.id, obstacle }
        });
        let (index, needed_bytes) = policy::find_deadlock(&mut tasks, &waits.collect::<Vec<_>>())?;
        let spared = tasks.iter().filter(|(_, task)| task.is_moving).map(|(&id, _)| id).collect();
        Some(Stuck { waiter: &blocked[index], needed_bytes, spared })
    }

    fn holdings(
        &self,
        state: &State,
        blocked: &[Blocked],
        still: &BTreeSet<u64>,
        now: Instant,
    ) -> BTreeMap<u64, Holding> {
        let root = Some(self.root.id());
        // Blocks are often dropped just after their task's last handle, so they are waited for.
        let ended = state.registry.ended.iter().map(|ended| {
            let is_moving = self.may_be_unwinding(ended.ended_at, now);
            let (bytes, levels) = (ended.account.held_bytes(), [root, ended.group_id]);
            (ended.id, Holding { bytes, levels, has_slot: false, is_moving })
        });
        let askers = blocked.iter().map(|waiter| &waiter.task);
        let live = state.registry.running.values().chain(askers).map(|task| {
            let is_moving = match task.cancelled_at() {
                Some(at) => self.may_be_unwinding(at, now),
                // A global object does not end, so nobody waits for it to.
                None if task.kind == TaskKind::Global && !is_asking(blocked, task) => false,
                None => !still.contains(&task.id),
            };
            let (bytes, levels) = (task.account.held_bytes(), [root, task.group_id()]);
            (task.id, Holding { bytes, levels, has_slot: task.group.is_some(), is_moving })
        });
        let mut tasks = BTreeMap::new();
        tasks.extend(ended.chain(live));
        tasks
    }
}

fn is_asking(blocked: &[Blocked], task: &Task) -> bool {
    blocked.iter().any(|waiter| waiter.task.id == task.id)
}

/// The tasks that have a blocked waiter, and no part that can go on.
fn standing_still(state: &State, blocked: &[Blocked], now: Instant) -> BTreeSet<u64> {
    let all_parked = |task: &Task| task.live_workers().iter().all(|worker| worker.is_parked(now));
    let tasks = blocked.iter().map(|waiter| &waiter.task);
    let mut still: BTreeSet<_> =
        tasks.filter(|task| all_parked(task)).map(|task| task.id).collect();

    // A worker may have freed memory and parked since the round looked at the figures.
    let has_room = blocked.iter().filter(|waiter| waiter.shortage.missing_bytes_now() == 0);
    let served = state.waiters.iter().filter(|(ticket, _)| {
        blocked.binary_search_by_key(ticket, |blocked| &blocked.ticket).is_err()
    });
    let spilling =
        state.revocables.values().filter(|holder| holder.requested_bytes.load(SeqCst) > 0);
    let moving = (has_room.map(|waiter| &waiter.task))
        .chain(served.map(|(_, waiter)| &waiter.node.task))
        .chain(spilling.map(|holder| &holder.node.task));
    for task in moving {
        still.remove(&task.id);
    }
    still
}
