//! The line of reservations and tasks that wait for memory.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use crate::account::{Demand, Promise};
use crate::effects::{Effects, Event};
use crate::error::MemoryError;
use crate::manager::Shared;
use crate::sync::atomic::Ordering::Relaxed;
use crate::tracker::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A task that has not started waits for a slot and its minimum.
    Admission,
    Work(Demand),
}

pub(crate) enum Outcome {
    /// The promise is made, and whoever takes this outcome owns it.
    Granted(Promise),
    Declined,
    Failed(MemoryError),
}

pub(crate) struct Waiter {
    pub(crate) node: Arc<Node>,
    pub(crate) bytes: usize,
    pub(crate) purpose: Purpose,
    /// Stays in the line until it is collected, which shows that its task is moving.
    pub(crate) outcome: Option<Outcome>,
    waker: Option<Waker>,
    /// Set once it really has to wait.
    pub(crate) waiting_since: Option<Instant>,
    /// When it came closest to fitting, and how close.
    closest: Option<(Instant, usize)>,
}

impl Waiter {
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
            effects.record(&self.node.task, event);
        }
    }

    /// Notes how much it lacks now, and returns when it last made progress.
    pub(super) fn progress_at(&mut self, missing_bytes: usize, now: Instant) -> Instant {
        let kept = self.closest.filter(|&(_, least_bytes)| least_bytes <= missing_bytes);
        self.closest.insert(kept.unwrap_or((now, missing_bytes))).0
    }

    pub(super) fn settle(&mut self, outcome: Outcome, now: Instant, effects: &mut Effects) {
        if let Some(since) = self.waiting_since {
            let waited = now.saturating_duration_since(since);
            self.node.task.paused_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
            effects.record(&self.node.task, Event::Resumed { waited });
        }
        self.outcome = Some(outcome);
        effects.wake(self.waker.take());
    }
}

impl Shared {
    pub(crate) fn enqueue(&self, node: &Arc<Node>, bytes: usize, purpose: Purpose) -> u64 {
        let node = Arc::clone(node);
        let waiter = Waiter {
            node,
            bytes,
            purpose,
            outcome: None,
            waker: None,
            waiting_since: None,
            closest: None,
        };
        let ticket = self.next_id();
        self.decide(|state, _| state.waiters.insert(ticket, waiter));
        ticket
    }

    pub(crate) fn poll_waiter(&self, ticket: u64, waker: &Waker) -> Poll<Outcome> {
        // Cloning and dropping a waker run the host's code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        self.decide(|state, _| {
            let waiter = state.waiters.get_mut(&ticket)?;
            if waiter.outcome.is_none() {
                std::mem::swap(&mut waiter.waker, &mut waker);
                return None;
            }
            state.waiters.remove(&ticket)?.outcome
        })
        .map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes a waiter out of the line, and gives back what it was granted and never collected.
    pub(crate) fn abandon(&self, ticket: u64) {
        if let Some(waiter) = self.decide(|state, _| state.waiters.remove(&ticket))
            && let Some(Outcome::Granted(promise)) = waiter.outcome
        {
            waiter.node.account.withdraw(promise);
        }
        self.arbitrate();
    }
}
