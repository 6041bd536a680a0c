//! Whether one thread of work in a task can go on, which tells a deadlock from a partial wait.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crate::account::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::AtomicU8;
use crate::sync::atomic::Ordering::SeqCst;

const POLLED: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const IDLE: u8 = 3;

/// Far longer than an executor delays a wake-up, or than a short read takes.
const IDLE_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct WorkerCore {
    state: AtomicU8,
    /// The host's waker, which this one passes wake-ups on to.
    pub(crate) waker: Mutex<Option<Waker>>,
    idle_since: Mutex<Option<Instant>>,
}

impl WorkerCore {
    pub(crate) fn new() -> Self {
        Self { state: AtomicU8::new(WOKEN), waker: Mutex::new(None), idle_since: Mutex::new(None) }
    }

    pub(crate) fn resume(&self, waker: &Waker) {
        let _previous = self.waker.lock().replace(waker.clone());
        self.state.store(POLLED, SeqCst);
    }

    /// Returns false if it was woken during the poll.
    pub(crate) fn park(&self) -> bool {
        self.state.compare_exchange(POLLED, PARKED, SeqCst, SeqCst).is_ok()
    }

    pub(crate) fn idle(&self, now: Instant) {
        *self.idle_since.lock() = Some(now);
        let _ = self.state.compare_exchange(POLLED, IDLE, SeqCst, SeqCst);
    }

    pub(crate) fn restart_grace(&self, now: Instant) {
        self.idle_since.lock().iter_mut().for_each(|since| *since = now);
    }

    pub(crate) fn is_parked(&self, now: Instant) -> bool {
        match self.state.load(SeqCst) {
            IDLE => self.idle_since.lock().is_some_and(|since| now >= since + IDLE_GRACE),
            state => state == PARKED,
        }
    }
}

impl Wake for WorkerCore {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.state.store(WOKEN, SeqCst);
        let waker = self.waker.lock().clone();
        if let Some(waker) = waker {
            untracked(|| waker.wake());
        }
    }
}
