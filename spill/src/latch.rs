//! Lets the drivers of one task wait for each other.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Waker};

use memweir_tracker::Lock;
use thread_local::ThreadLocal;

use crate::per_thread::of_this_thread;

/// A countdown that is open while none of its guards is alive. Take every guard before anyone waits.
///
/// A guard that is dropped in a driver's call counts down only after that call. If the call failed
/// or panicked, the task is cancelled by then, so no waiter takes partial work for a result.
#[derive(Clone, Debug, Default)]
pub struct Latch(Arc<State>);

#[derive(Debug, Default)]
struct State {
    /// It falls only under the lock of `wakers`, so no wake-up is lost. Drivers read it each turn.
    guards: AtomicUsize,
    wakers: Lock<Vec<Waker>>,
}

/// Keeps a [`Latch`] closed until it is dropped.
#[derive(Debug)]
#[must_use = "the latch may open when the guard is dropped"]
pub struct LatchGuard {
    latch: Latch,
    has_arrived: bool,
}

/// The latches whose guards each thread has dropped in its innermost [`defer_count_downs`].
static DEFERRED: ThreadLocal<RefCell<Option<Vec<Latch>>>> = ThreadLocal::new();

/// Guards that this thread drops count down only when the returned value is dropped. An `async`
/// body drops its guards as it returns, before its driver can see that it failed.
pub(crate) fn defer_count_downs() -> impl Drop {
    struct Restore(Option<Vec<Latch>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            let latches = of_this_thread(&DEFERRED).replace(self.0.take());
            latches.iter().flatten().for_each(Latch::count_down);
        }
    }
    Restore(of_this_thread(&DEFERRED).replace(Some(Vec::new())))
}

impl Latch {
    /// A latch with no guards yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one more party to wait for.
    pub fn guard(&self) -> LatchGuard {
        self.0.guards.fetch_add(1, AcqRel);
        LatchGuard { latch: self.clone(), has_arrived: false }
    }

    /// Whether every guard is gone.
    pub fn is_open(&self) -> bool {
        self.0.guards.load(Acquire) == 0
    }

    /// Is ready once every guard is gone.
    pub fn poll_open(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut wakers = self.0.wakers.lock();
        if self.is_open() {
            return Poll::Ready(());
        }
        if !wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Drops the waker of a future that has ended, since the latch may stay closed for long.
    pub(crate) fn forget(&self, waker: &Waker) {
        self.0.wakers.lock().retain(|known| !known.will_wake(waker));
    }

    fn count_down(&self) {
        let mut waiting = self.0.wakers.lock();
        if self.0.guards.fetch_sub(1, AcqRel) == 1 {
            let wakers = std::mem::take(&mut *waiting);
            drop(waiting);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl LatchGuard {
    /// Counts down at once, and returns the latch, to wait for the others.
    pub fn arrive(mut self) -> Latch {
        self.has_arrived = true;
        self.latch.clone()
    }
}

impl Drop for LatchGuard {
    fn drop(&mut self) {
        let deferred = DEFERRED.get().filter(|_| !self.has_arrived);
        if let Some(Some(latches)) = deferred.map(RefCell::borrow_mut).as_deref_mut() {
            return latches.push(self.latch.clone());
        }
        self.latch.count_down();
    }
}
