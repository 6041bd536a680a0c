//! Lets the drivers of one task wait for each other.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

/// Is open while none of its guards is alive. Take every guard before anyone waits.
///
/// A guard also lets go when its operator fails. By then the task is cancelled, so nobody mistakes
/// partial work for a result.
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
pub struct LatchGuard(Latch);

impl Latch {
    /// A latch with no guards yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one more party to wait for.
    pub fn guard(&self) -> LatchGuard {
        self.0.lock().guards += 1;
        LatchGuard(self.clone())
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
}

impl LatchGuard {
    /// Lets go, and returns the latch, to wait for the others.
    pub fn arrive(self) -> Latch {
        self.0.clone()
    }
}

impl Drop for LatchGuard {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.guards -= 1;
        if state.guards == 0 {
            let wakers = std::mem::take(&mut state.wakers);
            drop(state);
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}
