//! What the arbiter's lock guards, and the read-only view that decisions and observers get of it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::loans::Loans;
use super::pause::Pause;
use super::waiters::{Purpose, Waiters};
use crate::account::Account;
use crate::root::Root;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::{Ended, Registry, RevocableCore, Scope, TaskCore, TaskState};

/// Past so many tasks, waiters and holders together, only the collector runs full rounds.
const CROWD: usize = 128;

/// Several times what one task or holder adds to a search for holders.
const SCAN_SPACING: Duration = Duration::from_nanos(250);

/// Blocks are often dropped just after their task's last handle, so they are waited for this long.
const ENDED_GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct State {
    pub(super) wait_timeout: Duration,
    pub(super) registry: Registry,
    /// By the task's id, then their own.
    pub(super) holders: BTreeMap<(u64, u64), Arc<RevocableCore>>,
    pub(super) waiters: Waiters,
    pub(super) pause: Pause,
    pub(super) loans: Loans,
    /// What the last full round added to `claimed_bytes`, by the account's id and the waiter's ticket.
    pub(super) claims: BTreeMap<(u32, u64), (&'static Account, usize)>,
    /// See [`View::may_scan`].
    scan_at: Cell<Option<Instant>>,
    /// In a crowd, reports share one search for the largest tasks: under which account, when, and their ids.
    pub(super) largest: RefCell<Option<(u32, Instant, Vec<u64>)>>,
}

impl State {
    pub(super) fn new(wait_timeout: Duration) -> Self {
        Self { wait_timeout, ..Self::default() }
    }

    fn population(&self) -> usize {
        self.registry.running.len() + self.waiters.len() + self.holders.len()
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.population() > CROWD
    }
}

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub(super) root: &'a Root,
    pub(super) state: &'a State,
    pub(super) now: Instant,
}

/// A task, and what only the arbiter knows about it.
pub(crate) struct TaskStatus {
    pub(crate) task: Arc<TaskCore>,
    pub(crate) state: TaskState,
    pub(crate) revocable_bytes: usize,
    /// Waits that have not ended, and so are not in the task's paused time yet.
    pub(crate) waiting_time: Duration,
}

impl<'a> View<'a> {
    pub(crate) fn registry(self) -> &'a Registry {
        &self.state.registry
    }

    /// Whether a request that does not wait may search all holders now. In a crowd they take turns, and
    /// one revocation serves them all.
    pub(super) fn may_scan(self) -> bool {
        let is_due =
            !self.state.is_crowded() || self.state.scan_at.get().is_none_or(|at| self.now >= at);
        if is_due {
            self.state.scan_at.set(Some(self.now + SCAN_SPACING * self.state.population() as u32));
        }
        is_due
    }

    pub(super) fn holders_of(
        self,
        task: &TaskCore,
    ) -> impl Iterator<Item = &'a Arc<RevocableCore>> + use<'a> {
        self.state.holders.range((task.id, 0)..=(task.id, u64::MAX)).map(|(_, holder)| holder)
    }

    /// Whether one of `task`'s reservations is waiting.
    pub(super) fn is_waiting(self, task: &TaskCore) -> bool {
        self.state.waiters.of_task(task.id).any(|(_, waiter)| waiter.purpose != Purpose::Admission)
    }

    /// Whether `wait_timeout` has passed. It also bounds how long a task that was cancelled is
    /// expected to take to end.
    pub(super) fn has_timed_out(self, since: Instant) -> bool {
        self.now.saturating_duration_since(since) >= self.state.wait_timeout
    }

    pub(super) fn is_still_freeing(self, ended: &Ended) -> bool {
        self.now.saturating_duration_since(ended.ended_at)
            < ENDED_GRACE.min(self.state.wait_timeout)
    }

    /// The accounts that hold the blocks of unlisted ended tasks, each with its group's id.
    pub(crate) fn leftover_accounts(self) -> Vec<(&'static Account, Option<u32>)> {
        let of_groups =
            self.registry().live_groups().map(|group| (*group.leftovers, Some(group.account.id())));
        let unlisted = self.registry().unlisted.iter();
        let unlisted =
            unlisted.filter_map(|(account, group_id)| Some((**account.upgrade()?, *group_id)));
        of_groups.chain(unlisted).chain([(*self.root.leftovers, None)]).collect()
    }

    /// What cancelled tasks under `level` are about to free, whether or not they have ended.
    pub(super) fn unwinding_bytes(self, level: &Account) -> usize {
        let Registry { running, ended, .. } = self.registry();
        let running =
            running.values().filter(|task| task.is_cancelled() && !self.is_abandoned(task));
        let running = running.map(|task| (task.cancelled_at(), &task.account));
        let ended = ended.iter().filter(|ended| self.is_still_freeing(ended));
        let ended = ended.map(|ended| (ended.cancelled_at, &ended.account));
        let unwinding = running.chain(ended).filter(|(cancelled_at, account)| {
            cancelled_at.is_some_and(|at| !self.has_timed_out(at)) && account.is_within(level)
        });
        unwinding.map(|(_, account)| account.held_bytes()).sum()
    }

    /// Each queued or running task, by id.
    pub(crate) fn statuses(self) -> Vec<TaskStatus> {
        let status = |task: &Arc<TaskCore>, state| TaskStatus {
            task: Arc::clone(task),
            state,
            revocable_bytes: 0,
            waiting_time: Duration::ZERO,
        };
        let running = self.registry().running.values().map(|task| status(task, TaskState::Running));
        let queued = self.registry().queued.values().map(|task| status(task, TaskState::Queued));
        let mut all: Vec<_> = running.chain(queued).collect();
        // Two sorted sequences, which a stable sort merges in one pass.
        all.sort_by_key(|status| status.task.id);

        let place_of = |all: &[TaskStatus], scope: &Scope| {
            all.binary_search_by_key(&scope.task.id, |status| status.task.id).ok()
        };
        for waiter in self
            .state
            .waiters
            .iter()
            .map(|(_, waiter)| waiter)
            .filter(|waiter| waiter.outcome.is_none())
        {
            let Some(place) = place_of(&all, &waiter.scope) else { continue };
            let since = waiter.waiting_since.unwrap_or(self.now);
            all[place].waiting_time += self.now.saturating_duration_since(since);
            if waiter.purpose != Purpose::Admission {
                all[place].state = TaskState::Paused;
            }
        }
        for holder in self.state.holders.values() {
            let Some(place) = place_of(&all, &holder.scope) else { continue };
            all[place].revocable_bytes += holder.bytes.load(Relaxed);
            if holder.coming_bytes() > 0 {
                all[place].state = TaskState::Spilling;
            }
        }
        all
    }
}
