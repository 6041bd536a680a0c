//! Tells the tasks that wait for their host from those that work, and what room they leave.
//!
//! A task is *idle* while none of its workers runs, and it waits for its consumer to ask for more or
//! for input from outside. Only a task with a flexible minimum is ever taken for idle.

use std::sync::Arc;
use std::time::Duration;

use super::revoke;
use super::state::View;
use crate::account::Account;
use crate::task::{IDLE_GRACE, TaskCore, WorkerCore};

/// Longer than a consumer that keeps up takes over a batch, and too short for a user to notice.
pub(super) const SHORT_GRACE: Duration = Duration::from_millis(50);

/// Tasks that may only be pausing must leave 1/N of the room to go on in.
const RESUMING_SHARE: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Idle {
    pub(super) duration: Duration,
    is_unread: bool,
}

impl View<'_> {
    /// Whether `task` has consumers, and none of them is asking for output.
    pub(super) fn is_unread(self, task: &TaskCore) -> bool {
        task.is_flexible() && is_unread(&task.live_workers())
    }

    /// Whether one of `workers` waits for input, and not for memory to read it into.
    pub(super) fn awaits_input(self, task: &TaskCore, workers: &[Arc<WorkerCore>]) -> bool {
        workers.iter().filter_map(|worker| worker.pending_input()).any(|input| {
            let mut waiters = self.state.waiters.of_task(task.id);
            !waiters.any(|(_, waiter)| waiter.scope.account.is_within(&input.account))
        })
    }

    pub(super) fn idle(self, task: &TaskCore) -> Option<Idle> {
        let workers = task.is_flexible().then(|| task.live_workers())?;
        // What it waits for is read first. A wait that ends after that has restarted its grace.
        let awaits_input = self.awaits_input(task, &workers);
        let is_spilling = self.holders_of(task).any(|holder| holder.coming_bytes() > 0);
        if is_spilling || !awaits_input && !is_unread(&workers) {
            return None;
        }
        let duration = workers.iter().map(|worker| worker.quiet_for(self.now)).min()??;
        Some(Idle { duration, is_unread: is_unread(&workers) })
    }

    pub(super) fn is_idle_for(self, task: &TaskCore, grace: Duration) -> bool {
        self.idle(task).is_some_and(|idle| idle.duration >= grace)
    }

    /// Whether `task` has been unread for so long that nobody waits for it to end.
    pub(super) fn is_abandoned(self, task: &TaskCore) -> bool {
        self.idle(task).is_some_and(|idle| idle.duration >= IDLE_GRACE && idle.is_unread)
    }

    /// The most that `task` could hold while idle tasks and leftovers stay.
    pub(crate) fn room_bytes(self, task: &TaskCore) -> usize {
        let shared = task.levels().filter(|level| !task.owns(level));
        shared
            .map(|level| self.room_under(level, SHORT_GRACE))
            .fold(task.account.limit(), usize::min)
    }

    /// How long a task must be idle before a queued one may start in its place. Without the longer
    /// grace, slow consumers would let ever more tasks in, until none could go on.
    pub(super) fn admission_grace(self, level: &Account) -> Duration {
        let [now, later] = [SHORT_GRACE, IDLE_GRACE].map(|grace| self.room_under(level, grace));
        if now < later / RESUMING_SHARE { IDLE_GRACE } else { SHORT_GRACE }
    }

    fn room_under(self, level: &Account, grace: Duration) -> usize {
        let (mut pinned_bytes, mut recall_bytes) = (0, 0);
        let running = self.registry().running_within(level);
        for task in running.filter(|task| self.is_idle_for(task, grace)) {
            let revocable_bytes = revoke::own_bytes(self, task);
            pinned_bytes += task.account.flushed_bytes().saturating_sub(revocable_bytes);
            // Any one of them must be able to take its minimums back.
            recall_bytes = recall_bytes.max(self.state.loans.bytes_to_recall(task));
        }
        let ended = self.registry().ended.iter().map(|ended| **ended.account);
        let kept = ended.chain(self.leftover_accounts().into_iter().map(|(account, _)| account));
        pinned_bytes +=
            kept.filter(|kept| kept.is_within(level)).map(Account::held_bytes).sum::<usize>();
        let limit_bytes =
            if self.root.is(level) { self.root.capacity_bytes() } else { level.limit() };
        limit_bytes.saturating_sub(pinned_bytes + recall_bytes)
    }
}

fn is_unread(workers: &[Arc<WorkerCore>]) -> bool {
    let mut consumers = workers.iter().filter(|worker| worker.is_consumer()).peekable();
    consumers.peek().is_some() && consumers.all(|consumer| consumer.is_away())
}
