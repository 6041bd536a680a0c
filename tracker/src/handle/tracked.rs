//! Carrying a scope to where the work goes on: into futures, threads and jobs.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::tracker::MemTracker;
use crate::account::{Entered, untracked};

pin_project_lite::pin_project! {
    /// A future that is in a scope whenever it is polled, and while it is dropped.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Tracked<F> {
        #[pin]
        future: Option<F>,
        tracker: MemTracker,
    }

    impl<F> PinnedDrop for Tracked<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            let _entered = this.tracker.enter();
            this.future.set(None);
        }
    }
}

impl<F: Future> Future for Tracked<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        this.tracker
            .in_scope(|| this.future.as_pin_mut().map_or(Poll::Pending, |future| future.poll(cx)))
    }
}

/// Adds [`tracked`](Self::tracked) to every future.
pub trait TrackedFutureExt: Future + Sized {
    /// Charges what this future allocates to a tracker or a task, on whichever thread it runs.
    ///
    /// It only counts. [`MemTracker::run`] also stops the future at a limit or a timeout.
    fn tracked(self, tracker: &MemTracker) -> Tracked<Self> {
        Tracked { future: Some(self), tracker: tracker.clone() }
    }
}

impl<F: Future> TrackedFutureExt for F {}

/// The guard of [`MemTracker::enter_owned`].
#[derive(Debug)]
#[must_use = "the scope ends when the guard is dropped"]
pub struct EnteredOwned {
    // Declared first, so that the thread leaves the scope before the handle goes.
    _entered: Entered<'static>,
    tracker: MemTracker,
}

impl EnteredOwned {
    /// The scope that was entered.
    pub fn tracker(&self) -> &MemTracker {
        &self.tracker
    }
}

impl MemTracker {
    /// [`enter`](Self::enter) with a guard that borrows nothing, for an executor that calls one hook
    /// before a job and another after it.
    pub fn enter_owned(self) -> EnteredOwned {
        EnteredOwned { _entered: Entered::new(self.handle.account), tracker: self }
    }
}

/// Wraps `work` so that it runs in the caller's current scope, on whichever thread calls it.
///
/// It suits `thread::spawn` and `rayon::spawn`. A rayon thread that waits runs other tasks' jobs, so for
/// `join` and parallel iterators use `memweir::rayon`.
pub fn carry_scope<R>(work: impl FnOnce() -> R) -> impl FnOnce() -> R {
    let tracker = MemTracker::current();
    move || match tracker {
        Some(tracker) => tracker.in_scope(work),
        None => untracked(work),
    }
}
