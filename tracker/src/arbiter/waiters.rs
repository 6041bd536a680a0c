//! The line of reservations and tasks that wait for memory.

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
}

impl Waiter {
    pub(super) fn new(scope: Arc<Scope>, bytes: usize, purpose: Purpose) -> Self {
        let (outcome, waker, waiting_since, closest) = Default::default();
        Self { scope, bytes, purpose, outcome, waker, waiting_since, closest }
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

    pub(super) fn settle(&mut self, outcome: Outcome, now: Instant, effects: &mut Effects) {
        if let Some(since) = self.waiting_since {
            let waited = now.saturating_duration_since(since);
            self.scope.task.paused_nanos.fetch_add(waited.as_nanos() as u64, Relaxed);
            effects.record(&self.scope.task, Event::Resumed { waited });
        }
        self.outcome = Some(outcome);
        effects.wake(self.waker.take());
    }
}
