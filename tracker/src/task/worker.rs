//! Whether one thread of work in a task can go on, which tells a deadlock from a partial wait.

use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::Scope;
use crate::account::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicBool, AtomicU8};

const POLLED: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const IDLE: u8 = 3;

/// Far longer than an executor delays a wake-up, or than a short read takes.
pub(crate) const IDLE_GRACE: Duration = Duration::from_secs(2);

pub(crate) enum Role {
    /// An executor polls it soon after it is woken.
    Scheduled,
    /// The host polls it for the task's output, when it likes.
    Consumer,
    /// Another worker polls it for input from outside the task, which it reads in this scope.
    Input(Weak<Scope>),
}

pub(crate) struct WorkerCore {
    role: Role,
    /// Kept for a worker that is not scheduled, for which `WOKEN` does not say that it will run.
    is_in_poll: AtomicBool,
    state: AtomicU8,
    /// The host's waker, which this one passes wake-ups on to.
    pub(crate) waker: Mutex<Option<Waker>>,
    idle_since: Mutex<Option<Instant>>,
}

impl WorkerCore {
    pub(crate) fn new(role: Role, now: Instant) -> Self {
        Self {
            role,
            is_in_poll: AtomicBool::new(false),
            state: AtomicU8::new(WOKEN),
            waker: Mutex::new(None),
            idle_since: Mutex::new(Some(now)),
        }
    }

    pub(crate) fn is_scheduled(&self) -> bool {
        matches!(self.role, Role::Scheduled)
    }

    pub(crate) fn is_consumer(&self) -> bool {
        matches!(self.role, Role::Consumer)
    }

    fn set_in_poll(&self, is_in_poll: bool) {
        if !self.is_scheduled() {
            self.is_in_poll.store(is_in_poll, SeqCst);
        }
    }

    pub(crate) fn resume(&self, waker: &Waker) {
        let _previous = self.waker.lock().replace(waker.clone());
        self.set_in_poll(true);
        self.state.store(POLLED, SeqCst);
    }

    /// Returns false if it was woken during the poll.
    pub(crate) fn park(&self) -> bool {
        let is_parked = self.state.compare_exchange(POLLED, PARKED, SeqCst, SeqCst).is_ok();
        self.set_in_poll(false);
        is_parked
    }

    pub(crate) fn idle(&self, now: Instant) {
        self.end_poll(IDLE, now);
    }

    /// Ends a poll that was ready, of a worker that is not scheduled.
    pub(crate) fn leave(&self, now: Instant) {
        self.end_poll(WOKEN, now);
    }

    fn end_poll(&self, state: u8, now: Instant) {
        *self.idle_since.lock() = Some(now);
        let _ = self.state.compare_exchange(POLLED, state, SeqCst, SeqCst);
        self.set_in_poll(false);
    }

    pub(crate) fn restart_grace(&self, now: Instant) {
        self.idle_since.lock().iter_mut().for_each(|since| *since = now);
    }

    /// Whether it could go on, and nobody polls it.
    pub(crate) fn is_away(&self) -> bool {
        !self.is_scheduled() && self.state.load(SeqCst) == WOKEN && !self.is_in_poll.load(SeqCst)
    }

    /// The scope of an input that is pending.
    pub(crate) fn pending_input(&self) -> Option<Arc<Scope>> {
        match &self.role {
            Role::Input(scope) if self.state.load(SeqCst) == IDLE => scope.upgrade(),
            _ => None,
        }
    }

    /// How long it has done nothing. `None` if it runs, or is about to.
    pub(crate) fn quiet_for(&self, now: Instant) -> Option<Duration> {
        match self.state.load(SeqCst) {
            PARKED => Some(Duration::MAX),
            state if state == IDLE || self.is_away() => {
                Some(now.saturating_duration_since(*self.idle_since.lock().get_or_insert(now)))
            }
            _ => None,
        }
    }

    pub(crate) fn is_parked(&self, now: Instant) -> bool {
        self.quiet_for(now) >= Some(IDLE_GRACE)
    }
}

impl Wake for WorkerCore {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_scheduled() {
            // A waker has no clock, so the grace restarts when the arbiter next looks.
            *self.idle_since.lock() = None;
        }
        self.state.store(WOKEN, SeqCst);
        let waker = self.waker.lock().clone();
        if let Some(waker) = waker {
            untracked(|| waker.wake());
        }
    }
}
