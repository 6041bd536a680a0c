//! The reservations and tasks that wait, and the lines that they stand in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::effects::{Effects, Event};
use crate::account::{Demand, Grant};
use crate::error::MemoryError;
use crate::sync::atomic::Ordering::Relaxed;
use crate::task::Scope;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A task that has not started waits for a slot and its minimum.
    Admission,
    Work(Demand),
}

pub(crate) enum Outcome {
    /// Whoever takes this outcome owns the grant.
    Granted(Grant),
    /// An optional reservation does not fit.
    Declined,
    Failed(MemoryError),
}

pub(super) struct Waiter {
    pub(super) scope: Arc<Scope>,
    pub(super) bytes: usize,
    pub(super) purpose: Purpose,
    /// A waiter stays in the line until this is collected, and its task counts as runnable.
    pub(super) outcome: Option<Outcome>,
    pub(super) waker: Option<Waker>,
    /// Set by the first round that does not settle it.
    pub(super) waiting_since: Option<Instant>,
    /// When it lacked the fewest bytes, and how many.
    closest: Option<(Instant, usize)>,
    /// The line for the limit that last had no room for it.
    short_in: Option<Line>,
}

/// What some waiters wait for. Each names the id of an account.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Line {
    /// Their turn in a group. Every queued task of the group is in it.
    Group(u32),
    /// Room for a queued task's minimum.
    Minimum(u32),
    /// Room for a running task's reservation.
    Reservation(u32),
}

/// All waiters by ticket, so oldest first. The indexes hold only those that are not settled.
#[derive(Default)]
pub(super) struct Waiters {
    all: BTreeMap<u64, Waiter>,
    by_task: BTreeSet<(u64, u64)>,
    lines: BTreeSet<(Line, u64)>,
    /// How many unsettled ones are reservations of running tasks.
    paused: usize,
}

impl Waiters {
    pub(super) fn insert(
        &mut self,
        ticket: u64,
        scope: Arc<Scope>,
        bytes: usize,
        purpose: Purpose,
    ) {
        let (outcome, waker, waiting_since, closest, short_in) = Default::default();
        let waiter =
            Waiter { scope, bytes, purpose, outcome, waker, waiting_since, closest, short_in };
        self.by_task.insert((waiter.scope.task.id, ticket));
        self.lines.extend(waiter.group_line().map(|line| (line, ticket)));
        self.paused += usize::from(purpose != Purpose::Admission);
        self.all.insert(ticket, waiter);
    }

    pub(super) fn remove(&mut self, ticket: u64) -> Option<Waiter> {
        self.unindex(ticket);
        self.all.remove(&ticket)
    }

    fn unindex(&mut self, ticket: u64) {
        let Some(waiter) = self.all.get(&ticket) else { return };
        if self.by_task.remove(&(waiter.scope.task.id, ticket)) {
            self.paused -= usize::from(waiter.purpose != Purpose::Admission);
            for line in waiter.group_line().into_iter().chain(waiter.short_in) {
                self.lines.remove(&(line, ticket));
            }
        }
    }

    pub(super) fn settle(
        &mut self,
        ticket: u64,
        outcome: Outcome,
        now: Instant,
        effects: &mut Effects,
    ) {
        self.unindex(ticket);
        if let Some(waiter) = self.all.get_mut(&ticket) {
            waiter.settle(outcome, now, effects);
        }
    }

    /// Moves a waiter to the line of the limit that it now waits under, if there is one.
    pub(super) fn put_in(&mut self, ticket: u64, line: Option<Line>) {
        let Some(waiter) = self.all.get_mut(&ticket).filter(|waiter| waiter.short_in != line)
        else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut waiter.short_in, line) {
            self.lines.remove(&(old, ticket));
        }
        self.lines.extend(line.map(|line| (line, ticket)));
    }

    pub(super) fn get_mut(&mut self, ticket: u64) -> Option<&mut Waiter> {
        self.all.get_mut(&ticket)
    }

    /// Settled ones too, until their outcome is collected.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Waiter)> {
        self.all.iter().map(|(&ticket, waiter)| (ticket, waiter))
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn of_task(&self, task_id: u64) -> impl Iterator<Item = (u64, &Waiter)> {
        let tickets = self.by_task.range((task_id, 0)..=(task_id, u64::MAX));
        tickets.filter_map(|(_, ticket)| Some((*ticket, self.all.get(ticket)?)))
    }

    pub(super) fn first_in(&self, line: Line) -> Option<u64> {
        self.lines.range((line, 0)..=(line, u64::MAX)).next().map(|&(_, ticket)| ticket)
    }

    pub(super) fn is_anyone_before(&self, ticket: u64, line: Line) -> bool {
        self.first_in(line).is_some_and(|first| first < ticket)
    }

    pub(super) fn any_unsettled(&self) -> bool {
        !self.by_task.is_empty()
    }

    pub(super) fn any_paused(&self) -> bool {
        self.paused > 0
    }

    /// Whether any waits for memory, and not only for its turn in a group.
    pub(super) fn any_short(&self) -> bool {
        self.any_paused()
            || self.lines.last().is_some_and(|(line, _)| !matches!(line, Line::Group(_)))
    }
}

impl Waiter {
    fn group_line(&self) -> Option<Line> {
        self.scope.task.group_id().filter(|_| self.purpose == Purpose::Admission).map(Line::Group)
    }

    pub(super) fn keep_waiting(
        &mut self,
        reason: &'static str,
        now: Instant,
        effects: &mut Effects,
    ) {
        if self.waiting_since.is_none() {
            self.waiting_since = Some(now);
            let event = match self.purpose {
                Purpose::Admission => Event::Queued { reason },
                Purpose::Work(_) => Event::Paused { requested_bytes: self.bytes, reason },
            };
            effects.record(&self.scope.task, event);
        }
    }

    /// Notes how much it lacks now, and returns when it last made progress.
    pub(super) fn progress_at(&mut self, missing_bytes: usize, now: Instant) -> Instant {
        let kept = self.closest.filter(|&(_, least_bytes)| least_bytes <= missing_bytes);
        self.closest.insert(kept.unwrap_or((now, missing_bytes))).0
    }

    pub(super) fn restart_timeout(&mut self) {
        self.closest = None;
    }

    fn settle(&mut self, outcome: Outcome, now: Instant, effects: &mut Effects) {
        if let Some(since) = self.waiting_since {
            let waited = now.saturating_duration_since(since);
            self.scope.task.paused_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
            effects.record(&self.scope.task, Event::Resumed { waited });
        }
        self.outcome = Some(outcome);
        effects.wake(self.waker.take());
    }
}
