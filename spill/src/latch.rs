//! Lets the drivers of one task wait for each other.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use crate::lock::Mutex;

/// Is open while none of its guards is alive. Take every guard before anyone waits.
///
/// A guard also lets go when its operator fails or panics. One that is dropped in a driver's call
/// lets go after that call, when the task is cancelled, so nobody mistakes partial work for a result.
#[derive(Clone, Debug, Default)]
pub struct Latch(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    guards: usize,
    wakers: Vec<Waker>,
}

/// Keeps a [`Latch`] closed until it is dropped.
#[derive(Debug)]
#[must_use = "the latch may open when the guard is dropped"]
pub struct LatchGuard {
    latch: Latch,
    has_arrived: bool,
}

thread_local! {
    /// The latches of the guards that were dropped in the innermost [`Postponed`], if there is one.
    static DROPPED: RefCell<Option<Vec<Latch>>> = const { RefCell::new(None) };
}

/// Guards that this thread drops while it lives let go only when it is dropped.
///
/// An `async` body drops its guards on its way out, before its driver can see that it failed.
pub(crate) struct Postponed {
    outer: Option<Vec<Latch>>,
}

impl Postponed {
    pub(crate) fn begin() -> Self {
        let outer = DROPPED.try_with(|dropped| dropped.replace(Some(Vec::new())));
        Self { outer: outer.ok().flatten() }
    }
}

impl Drop for Postponed {
    fn drop(&mut self) {
        let latches = DROPPED.try_with(|dropped| dropped.replace(self.outer.take()));
        latches.ok().flatten().iter().flatten().for_each(Latch::let_go);
    }
}

impl Latch {
    /// A latch with no guards yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one more party to wait for.
    pub fn guard(&self) -> LatchGuard {
        self.0.lock().guards += 1;
        LatchGuard { latch: self.clone(), has_arrived: false }
    }

    /// Whether every guard is gone.
    pub fn is_open(&self) -> bool {
        self.0.lock().guards == 0
    }

    /// Is ready once every guard is gone.
    pub fn poll_open(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        if state.guards == 0 {
            return Poll::Ready(());
        }
        if !state.wakers.iter().any(|waker| waker.will_wake(cx.waker())) {
            state.wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn let_go(&self) {
        let mut state = self.0.lock();
        state.guards -= 1;
        if state.guards == 0 {
            let wakers = std::mem::take(&mut state.wakers);
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

impl LatchGuard {
    /// Lets go at once, and returns the latch, to wait for the others.
    pub fn arrive(mut self) -> Latch {
        self.has_arrived = true;
        self.latch.clone()
    }
}

impl Drop for LatchGuard {
    fn drop(&mut self) {
        let postpone = |dropped: &RefCell<Option<Vec<Latch>>>| {
            dropped.borrow_mut().as_mut().map(|latches| latches.push(self.latch.clone()))
        };
        if self.has_arrived || DROPPED.try_with(postpone).ok().flatten().is_none() {
            self.latch.let_go();
        }
    }
}
