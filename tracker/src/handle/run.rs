//! [`Run`]: safe points around code that has none of its own.
//!
//! Such code goes in steps: the polls of a future, or the calls of a reader. A step can pass the limit
//! and free the bytes before it ends, so these safe points look at the task's peak too.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::ScopeHandle;
use super::tracker::MemTracker;
use crate::account::{current_scope, is_admitted_at_once};
use crate::error::MemoryError;
use crate::task::Listener;

impl MemTracker {
    /// Runs `future` in this scope, and stops it if the task passes a limit, times out or is cancelled.
    ///
    /// There is a safe point before and after each poll, and a cancellation wakes the future. On an
    /// error the future has been dropped, and so has its output if the last poll was at fault. The
    /// task's peak counts against its own limit, unless the task has had [revocable](Self::revocable)
    /// memory.
    ///
    /// A poll cannot be interrupted. A loop that never returns `Pending` needs a
    /// [`checkpoint`](Self::checkpoint), or a [`checked`](Self::checked) source.
    ///
    /// ```
    /// # use memweir_tracker::{MemoryManager, TaskKind};
    /// # futures::executor::block_on(async {
    /// # let runtime = MemoryManager::with_budget(64 << 20)?;
    /// let task = runtime.task(TaskKind::Query, "request").start_async().await?;
    /// assert_eq!(task.run(async { 7 }).await?, 7);
    ///
    /// task.cancel("the client left");
    /// assert!(task.run(std::future::pending::<()>()).await.is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// # }).unwrap();
    /// ```
    pub fn run<F: IntoFuture>(&self, future: F) -> Run<F::IntoFuture> {
        let future = Some(self.in_scope(|| future.into_future()));
        Run { future, tracker: self.clone(), listener: Listener::default() }
    }

    /// [`run`](Self::run) for a closure: [`in_scope`](Self::in_scope) between two safe points.
    pub fn run_blocking<R>(&self, work: impl FnOnce() -> R) -> Result<R, MemoryError> {
        self.step(work).and_then(|output| self.confirm(output, |_| true))
    }

    /// Passes a safe point, then runs `work` in this scope, or in the one under it that is entered.
    #[inline]
    pub(super) fn step<R>(&self, work: impl FnOnce() -> R) -> Result<R, MemoryError> {
        let ScopeHandle { account, scope, .. } = &*self.handle;
        let is_entered = current_scope().is_some_and(|current| current.is_within(account));
        // A parser may read a byte at a time, so the usual case flushes no counter.
        if !is_entered || !is_admitted_at_once(0) || scope.task.has_passed_limit() {
            self.check_with_peak()?;
        }
        Ok(if is_entered { work() } else { self.in_scope(work) })
    }

    /// A [`step`](Self::step) that may be pending, in which case a cancellation wakes it.
    pub(super) fn poll_step<R>(
        &self,
        listener: &mut Listener,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<R>,
    ) -> Poll<Result<R, MemoryError>> {
        let outcome = self.step(|| poll(cx))?;
        if outcome.is_pending() {
            listener.listen(&self.handle.scope.task.listeners, cx.waker());
            self.check_with_peak()?;
        }
        outcome.map(Ok)
    }

    /// Passes a safe point before an output that `is_last`, since no step follows it. The end of a
    /// source needs one too: a stopped task drops its producers, and their channels then end.
    #[inline]
    pub(super) fn confirm<R>(
        &self,
        output: R,
        is_last: impl FnOnce(&R) -> bool,
    ) -> Result<R, MemoryError> {
        if is_last(&output) {
            self.check_with_peak()?;
        }
        Ok(output)
    }

    fn check_with_peak(&self) -> Result<(), MemoryError> {
        self.checkpoint()?;
        let ScopeHandle { scope, arbiter, .. } = &*self.handle;
        if scope.task.has_passed_limit() {
            arbiter.cancel_for_peak(&scope.task);
        }
        scope.task.check_cancelled()
    }
}

pin_project_lite::pin_project! {
    /// The future of [`MemTracker::run`].
    #[must_use = "futures do nothing unless polled"]
    pub struct Run<F> {
        #[pin]
        future: Option<F>,
        tracker: MemTracker,
        listener: Listener,
    }

    impl<F> PinnedDrop for Run<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            this.tracker.in_scope(|| this.future.set(None));
        }
    }
}

impl<F: Future> Future for Run<F> {
    type Output = Result<F::Output, MemoryError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let Some(future) = this.future.as_mut().as_pin_mut() else { return Poll::Pending };
        let outcome = ready!(this.tracker.poll_step(this.listener, cx, |cx| future.poll(cx)));
        this.tracker.in_scope(|| this.future.set(None));
        Poll::Ready(outcome.and_then(|output| this.tracker.confirm(output, |_| true)))
    }
}

impl<F> fmt::Debug for Run<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("tracker", &self.tracker).finish_non_exhaustive()
    }
}
