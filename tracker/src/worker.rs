//! Tells a task that is deadlocked from one that only has a part waiting.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use crate::scope::untracked;
use crate::sync::Mutex;
use crate::sync::atomic::AtomicU8;
use crate::sync::atomic::Ordering::SeqCst;
use crate::task::{Task, push_weak};

const POLLED: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const IDLE: u8 = 3;

/// Far longer than an executor puts off a wake-up, or than a short read takes.
const IDLE_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct WorkerState {
    state: AtomicU8,
    waker: Mutex<Option<Waker>>,
    idle_since: Mutex<Option<Instant>>,
}

impl WorkerState {
    pub(crate) fn is_parked(&self, now: Instant) -> bool {
        match self.state.load(SeqCst) {
            IDLE => self.idle_since.lock().is_some_and(|since| now >= since + IDLE_GRACE),
            state => state == PARKED,
        }
    }
}

impl Wake for WorkerState {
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

/// One thread of work in a task. The driver makes its own; a host that has no driver needs one for
/// each thread or future of a task that has several.
///
/// A task with a waiting reservation counts as unable to free memory, and fails at once if its own
/// limit is the one in the way. While it has a worker that is not parked, it waits instead.
pub struct Worker {
    state: Arc<WorkerState>,
    task: Arc<Task>,
}

impl Worker {
    pub(crate) fn new(task: &Arc<Task>) -> Self {
        untracked(|| {
            let state = WorkerState {
                state: AtomicU8::new(WOKEN),
                waker: Mutex::new(None),
                idle_since: Mutex::new(None),
            };
            let state = Arc::new(state);
            push_weak(&mut task.workers.lock(), &state);
            Self { state, task: Arc::clone(task) }
        })
    }

    /// Begins a poll. The waker returned stands in for `waker`, and unparks this worker the moment
    /// it is woken. The task's cancellation wakes it too.
    pub fn resume(&self, waker: &Waker) -> Waker {
        let _previous = self.state.waker.lock().replace(waker.clone());
        self.state.state.store(POLLED, SeqCst);
        Waker::from(Arc::clone(&self.state))
    }

    /// Ends a poll that left the worker waiting for memory, or for another worker of its task.
    pub fn park(&self) {
        if self.state.state.compare_exchange(POLLED, PARKED, SeqCst, SeqCst).is_ok() {
            self.task.manager.notify();
        }
    }

    /// Ends a poll that left the worker waiting for something unknown, as in another library's
    /// future. It counts as parked once nothing has woken it for two seconds.
    ///
    /// Around I/O that may take longer, hold one more worker and never resume it.
    pub fn idle(&self) {
        *self.state.idle_since.lock() = Some(Instant::now());
        // The collector looks again for as long as anyone waits.
        let _ = self.state.state.compare_exchange(POLLED, IDLE, SeqCst, SeqCst);
    }

    /// Polls with `poll` between [`resume`](Self::resume) and, if that is pending, [`idle`](Self::idle).
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let outcome = poll(&mut Context::from_waker(&self.resume(cx.waker())));
        if outcome.is_pending() {
            self.idle();
        }
        outcome
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Copies of the waker may outlive this, so the state must be unlisted, not just dropped.
        let this = Arc::as_ptr(&self.state);
        self.task.workers.lock().retain(|worker| worker.as_ptr() != this);
        // Whoever waits for this one's result is woken only later, so all get their time again.
        for other in untracked(|| self.task.live_workers()) {
            other.idle_since.lock().iter_mut().for_each(|since| *since = Instant::now());
        }
        let _waker = self.state.waker.lock().take();
        self.task.manager.notify();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("parked", &self.state.is_parked(Instant::now())).finish()
    }
}
