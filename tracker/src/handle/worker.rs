//! [`Worker`]: how a task with several threads of work tells the arbiter which of them can go on.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::ScopeHandle;
use crate::account::untracked;
use crate::arbiter::Arbiter;
use crate::task::{Role, TaskCore, WorkerCore, push_weak};

/// One thread of work in a task. The driver makes its own; a host that has no driver needs one for
/// each thread or future of a task that has several.
///
/// A task with a waiting reservation counts as unable to free memory, and fails at once if its own
/// limit is the one in the way. While it has a worker that is not parked, it waits instead.
pub struct Worker {
    core: Arc<WorkerCore>,
    task: Arc<TaskCore>,
    arbiter: Arc<Arbiter>,
}

impl Worker {
    pub(super) fn new(handle: &Arc<ScopeHandle>, role: Role) -> Self {
        untracked(|| {
            let core = Arc::new(WorkerCore::new(role, handle.arbiter.now()));
            push_weak(&mut handle.scope.task.workers.lock(), &core);
            Self {
                core,
                task: Arc::clone(&handle.scope.task),
                arbiter: Arc::clone(&handle.arbiter),
            }
        })
    }

    /// Begins a poll. The waker returned stands in for `waker`, and unparks this worker the moment
    /// it is woken. The task's cancellation wakes it too.
    pub fn resume(&self, waker: &Waker) -> Waker {
        self.core.resume(waker);
        Waker::from(Arc::clone(&self.core))
    }

    /// Ends a poll that left the worker waiting for memory, or for another worker of its task.
    pub fn park(&self) {
        if self.core.park() {
            self.arbiter.notify(&self.task);
        }
    }

    /// Ends a poll that left the worker waiting for something unknown, as in another library's
    /// future. It counts as parked once nothing has woken it for two seconds.
    ///
    /// Around I/O that may take longer, hold one more worker and never resume it.
    pub fn idle(&self) {
        // No round is needed yet. The collector runs them for as long as anyone waits.
        self.core.idle(self.arbiter.now());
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
        } else if !self.core.is_scheduled() {
            self.core.leave(self.arbiter.now());
        }
        outcome
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Copies of the waker may outlive this, so the state must be unlisted, not just dropped.
        let this = Arc::as_ptr(&self.core);
        self.task.workers.lock().retain(|worker| worker.as_ptr() != this);
        // A worker that waits for this one's result is woken only later, so none is stuck yet.
        untracked(|| self.task.live_workers())
            .iter()
            .for_each(|other| other.restart_grace(self.arbiter.now()));
        let _waker = self.core.waker.lock().take();
        self.arbiter.notify(&self.task);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("parked", &self.core.is_parked(self.arbiter.now())).finish()
    }
}
