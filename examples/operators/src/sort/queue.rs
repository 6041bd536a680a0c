//! Jobs that several drivers do in any order, and whose results one driver takes in order.
//!
//! The owner adds the jobs, and does one itself whenever its next result is not there. So it needs
//! no helper to finish, and it alone bounds how many jobs and results there are.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use memweir::Lock;
use memweir::spill::OperatorContext;

pub(super) struct Queue<J, R>(Lock<State<J, R>>);

struct State<J, R> {
    /// The last jobs, which nobody has begun.
    jobs: VecDeque<J>,
    /// A place for the result of each job that the owner has not taken.
    results: VecDeque<Option<R>>,
    taken: usize,
    idle_helpers: Vec<Waker>,
    idle_owner: Option<Waker>,
    is_closed: bool,
}

/// The number of a job that has been begun.
pub(super) struct Ticket(usize);

pub(super) enum Next<J, R> {
    Result(R),
    Job(Ticket, J),
}

/// Dropping it ends the helpers, and drops the jobs and results that are left.
pub(super) struct Owner<J, R>(pub(super) Arc<Queue<J, R>>);

impl<J, R> State<J, R> {
    fn begin(&mut self) -> Option<(Ticket, J)> {
        let ticket = Ticket(self.taken + self.results.len() - self.jobs.len());
        Some((ticket, self.jobs.pop_front()?))
    }
}

impl<J, R> Queue<J, R> {
    pub(super) fn new() -> Self {
        Self(Lock::new(State {
            jobs: VecDeque::new(),
            results: VecDeque::new(),
            taken: 0,
            idle_helpers: Vec::new(),
            idle_owner: None,
            is_closed: false,
        }))
    }

    /// A job for a helper, or `None` once the owner is gone.
    pub(super) async fn next_job(&self, context: &OperatorContext) -> Option<(Ticket, J)> {
        // A busy helper has no other wait at which its driver could stop it.
        yield_now().await;
        let next = poll_fn(|cx| {
            let mut state = self.0.lock();
            let job = state.begin();
            if job.is_some() || state.is_closed {
                return Poll::Ready(job);
            }
            if !state.idle_helpers.iter().any(|known| known.will_wake(cx.waker())) {
                state.idle_helpers.push(cx.waker().clone());
            }
            Poll::Pending
        });
        context.parked_on(pin!(next)).await
    }

    pub(super) fn finish(&self, Ticket(number): Ticket, result: R) {
        let mut state = self.0.lock();
        let at = number - state.taken;
        let Some(place) = state.results.get_mut(at) else { return };
        *place = Some(result);
        let owner = state.idle_owner.take_if(|_| at == 0);
        drop(state);
        owner.into_iter().for_each(Waker::wake);
    }
}

impl<J, R> Owner<J, R> {
    /// How many jobs were added whose results were not taken.
    pub(super) fn outstanding(&self) -> usize {
        self.0.0.lock().results.len()
    }

    pub(super) async fn add(&self, job: J) {
        let helper = {
            let mut state = self.0.0.lock();
            state.jobs.push_back(job);
            state.results.push_back(None);
            state.idle_helpers.pop()
        };
        if let Some(helper) = helper {
            helper.wake();
            yield_now().await;
        }
    }

    /// The next result, or a job to do while that is not there. Some job must be outstanding.
    pub(super) async fn next(&self, context: &OperatorContext) -> Next<J, R> {
        let next = poll_fn(|cx| {
            let mut state = self.0.0.lock();
            if let Some(result) = state.results.pop_front_if(|place| place.is_some()).flatten() {
                state.taken += 1;
                return Poll::Ready(Next::Result(result));
            }
            if let Some((ticket, job)) = state.begin() {
                return Poll::Ready(Next::Job(ticket, job));
            }
            state.idle_owner = Some(cx.waker().clone());
            Poll::Pending
        });
        context.parked_on(pin!(next)).await
    }
}

impl<J, R> Drop for Owner<J, R> {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        (state.is_closed, state.idle_owner) = (true, None);
        let left = (std::mem::take(&mut state.jobs), std::mem::take(&mut state.results));
        let helpers = std::mem::take(&mut state.idle_helpers);
        drop((state, left));
        helpers.into_iter().for_each(Waker::wake);
    }
}

/// An executor may queue a woken task on the thread that woke it. Yielding after a wake-up lets
/// another thread take one of the two drivers.
async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}
