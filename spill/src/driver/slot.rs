//! One operator in its driver, with its waiting batch, reservations and revocation.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use memweir_tracker::{MemTracker, MemoryError, Reservation, Reserve, Revocable, Stage};

use super::context::OperatorContext;
use super::operator::{Operator, Pull, Revocation};
use crate::error::Error;

/// Why a slot returned `Pending`. It means nothing after a call that was ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blocked {
    /// Only memory, or another driver of the task, can end the wait.
    InTask,
    /// It waits for I/O, or for input from outside the task.
    Externally,
}

/// Fields drop in order: pending work, then the operator, then the reservations held for it.
pub(super) struct Slot<B> {
    revocation: Option<Revocation>,
    wait: Option<Reserve>,
    scratch_wait: Option<Reserve>,
    pub(super) input: Option<B>,
    operator: Box<dyn Operator<B>>,
    revocable: Revocable,
    published_freeing_bytes: Cell<usize>,
    is_last_resort: Cell<bool>,
    workspace: Option<Reservation>,
    minimum: Option<Reservation>,
    pub(super) context: OperatorContext,
    stage: Stage,
    /// Its last pull returned `Pending`.
    is_suspended: bool,
    /// What it was [freeing](OperatorContext::freeing) when it was suspended.
    freeing_bytes: usize,
    /// It was revoked because its step asked for more than a whole limit.
    was_revoked: bool,
    /// Under force-spill: it took a batch, and is revoked once it asks for the next.
    pub(super) has_fresh_input: bool,
    pub(super) force_revocation: bool,
    pub(super) blocked: Blocked,
}

impl<B> Slot<B> {
    pub(super) fn new(
        stage: &Stage,
        context: OperatorContext,
        operator: Box<dyn Operator<B>>,
    ) -> Self {
        // The arbiter asks for small spills only in a tracker that holds a minimum. An operator that
        // has only a workspace needs those too, to empty it, so its holder is in the workspace.
        let holder = match operator.minimum_bytes() {
            0 if operator.workspace_bytes() > 0 => context.workspace(),
            _ => context.tracker(),
        };
        let revocable = holder.revocable();
        Self {
            revocation: None,
            wait: None,
            scratch_wait: None,
            input: None,
            operator,
            revocable,
            published_freeing_bytes: Cell::new(0),
            is_last_resort: Cell::new(false),
            workspace: None,
            minimum: None,
            context,
            stage: stage.clone(),
            is_suspended: false,
            freeing_bytes: 0,
            was_revoked: false,
            has_fresh_input: false,
            force_revocation: false,
            blocked: Blocked::Externally,
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        // A minimum does not cover what was allocated before it was granted.
        let built_bytes = self.context.instance().used_bytes();
        let minimum_bytes = self.operator.minimum_bytes().saturating_add(built_bytes);
        minimum_bytes.saturating_add(self.operator.workspace_bytes())
    }

    pub(super) fn report_revocable(&self) {
        if self.revocation.is_some() {
            return;
        }
        if !self.is_last_resort.get()
            && (self.operator.is_last_resort() || self.context.lacks_directory())
        {
            self.is_last_resort.set(true);
            self.revocable.set_last_resort();
        }
        self.publish(self.revocable_bytes(), self.freeing_bytes);
    }

    /// The scratch memory that is held for the state goes with it.
    fn revocable_bytes(&self) -> usize {
        match self.operator.revocable_bytes() {
            0 => 0,
            bytes => bytes.saturating_add(self.context.scratch().held_bytes()),
        }
    }

    /// Bytes that pass between the two figures enter one before they leave the other.
    fn publish(&self, revocable_bytes: usize, freeing_bytes: usize) {
        let earlier_bytes = self.published_freeing_bytes.replace(freeing_bytes);
        if freeing_bytes > earlier_bytes {
            self.revocable.set_freeing_bytes(freeing_bytes);
        }
        self.revocable.set_bytes(revocable_bytes);
        if freeing_bytes < earlier_bytes {
            self.revocable.set_freeing_bytes(freeing_bytes);
        }
    }

    /// Takes the workspace and the minimum.
    pub(super) fn poll_start(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Self { context, operator, wait, workspace, minimum, .. } = self;
        let mut hold =
            |tracker, bytes| poll_memory(wait, tracker, MemTracker::hold_minimum, bytes, cx);
        if workspace.is_none() {
            *workspace = Some(ready!(hold(context.workspace(), operator.workspace_bytes()))?);
        }
        if minimum.is_none() {
            *minimum = Some(ready!(hold(context.tracker(), operator.minimum_bytes()))?);
        }
        Poll::Ready(Ok(()))
    }

    /// The safe point before each call.
    fn poll_step(
        &mut self,
        bytes: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reservation, Error>> {
        (self.blocked, self.freeing_bytes) = (Blocked::InTask, 0);
        let result = ready!(self.poll_room(bytes, cx));
        let is_too_large = matches!(result, Err(MemoryError::LimitExceeded(_)));
        self.was_revoked = is_too_large && !self.was_revoked && self.context.request_revocation(cx);
        if self.was_revoked {
            self.blocked = Blocked::Externally;
            return Poll::Pending;
        }
        Poll::Ready(result.map_err(Error::Memory))
    }

    /// Reserves `bytes`, after the scratch memory that they and the state need.
    fn poll_room(
        &mut self,
        bytes: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reservation, MemoryError>> {
        let Self { context, wait, scratch_wait, .. } = self;
        match context.missing_scratch_bytes(bytes) {
            0 => *scratch_wait = None,
            missing_bytes => {
                *wait = None;
                let ask = MemTracker::hold_minimum;
                let hold =
                    ready!(poll_memory(scratch_wait, context.workspace(), ask, missing_bytes, cx))?;
                context.scratch().add(hold);
            }
        }
        poll_memory(wait, context.tracker(), MemTracker::reserve, bytes, cx)
    }

    /// Pushes the waiting batch, if there is one, and says whether there was.
    pub(super) fn poll_push(
        &mut self,
        rows: fn(&B) -> usize,
        clock: &mut Instant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<bool, Error>> {
        let Some(batch) = &self.input else { return Poll::Ready(Ok(false)) };
        let _room = ready!(self.poll_step(self.operator.bytes_to_push(batch), cx))?;
        if let Some(batch) = self.input.take() {
            let input_rows = rows(&batch);
            let pushed = self.context.call(false, || self.operator.push(batch));
            self.context.count_call(clock, input_rows, 0);
            pushed?;
        }
        self.report_revocable();
        Poll::Ready(Ok(true))
    }

    pub(super) fn poll_pull(
        &mut self,
        rows: fn(&B) -> usize,
        clock: &mut Instant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Pull<B>, Error>> {
        // An operator that is suspended in its own wait for memory is at a safe point already. If the
        // driver waited too, the operator would not be polled when its own wait ends.
        let bytes = self.operator.bytes_to_pull();
        let _room = if bytes == 0 && self.is_suspended {
            (self.wait, self.scratch_wait) = (None, None);
            None
        } else {
            Some(ready!(self.poll_step(bytes, cx))?)
        };
        let poll = self.context.call(false, || self.operator.poll_pull(cx));
        self.is_suspended = poll.is_pending();
        self.freeing_bytes = if self.is_suspended { self.context.freeing_bytes() } else { 0 };
        self.blocked = if self.context.is_parked() { Blocked::InTask } else { Blocked::Externally };
        let output_rows = match &poll {
            Poll::Ready(Ok(Pull::Batch(batch))) => rows(batch),
            _ => 0,
        };
        self.context.count_call(clock, 0, output_rows);
        self.report_revocable();
        poll
    }

    pub(super) fn end_input(&mut self) -> Result<(), Error> {
        self.context.call(false, || self.operator.end_input())
    }

    /// Registers the waker for revocation requests, and says whether there is one to start.
    pub(super) fn watch_for_request(&self, cx: &mut Context<'_>) -> bool {
        self.revocation.is_none() && self.revocable.poll_request(cx).is_ready()
    }

    /// Whether a revocation is due or under way. Each turn asks every slot, so this only reads.
    pub(super) fn has_revocation(&self) -> bool {
        self.revocation.is_some()
            || self.force_revocation
            || self.context.wants_revocation()
            || self.revocable.request().is_some()
    }

    /// Starts a revocation that is due, and is ready when none is under way.
    pub(super) fn poll_revocation(
        &mut self,
        clock: &mut Instant,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let poll = self.poll_spill(cx);
        self.context.count_call(clock, 0, 0);
        // A limit refuses a spill only what its workspace does not cover.
        poll.map_err(|error| match error {
            Error::Memory(MemoryError::LimitExceeded(report)) => Error::Workspace {
                operator: self.stage.profile().label.into(),
                workspace_bytes: self.operator.workspace_bytes()
                    + self.context.scratch().held_bytes(),
                report,
            },
            error => error,
        })
    }

    fn poll_spill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.revocation.is_none() {
            if self.context.take_revocation_request() {
                self.force_revocation |= self.operator.revocable_bytes() > 0;
            }
            let forced = std::mem::take(&mut self.force_revocation).then_some(usize::MAX);
            let Some(bytes) = forced.or(self.revocable.request()) else {
                return Poll::Ready(Ok(()));
            };
            let revocable_bytes = self.revocable_bytes();
            self.context.count(|counts| counts.revocations += u64::from(revocable_bytes > 0));
            // A revocation may free more than was requested, and the scheduler cannot ask for more
            // until it ends. So everything counts as freeing, and what is left is offered again.
            self.publish(0, revocable_bytes.saturating_add(self.freeing_bytes));
            self.revocation = Some(self.context.call(true, || self.operator.start_revoke(bytes))?);
        }
        ready!(self.context.call(true, || {
            self.revocation.as_mut().map_or(Poll::Ready(Ok(())), |io| io.as_mut().poll(cx))
        }))?;
        self.revocation = None;
        self.context.call(true, || self.operator.finish_revoke())?;
        if self.operator.revocable_bytes() == 0 {
            self.context.scratch().release();
        } else {
            self.context.missing_scratch_bytes(0);
        }
        // In this order, what is left is on offer before it stops counting as freeing.
        self.revocable.finish(self.revocable_bytes());
        self.report_revocable();
        Poll::Ready(Ok(()))
    }
}

impl<B> Drop for Slot<B> {
    fn drop(&mut self) {
        // The stage keeps the context for its profile.
        self.context.scratch().release();
    }
}

/// Polls the request in `wait`, which keeps its place among the waiters while `bytes` is the same.
fn poll_memory(
    wait: &mut Option<Reserve>,
    tracker: &MemTracker,
    ask: fn(&MemTracker, usize) -> Reserve,
    bytes: usize,
    cx: &mut Context<'_>,
) -> Poll<Result<Reservation, MemoryError>> {
    let earlier = wait.take().filter(|wait| wait.bytes() == bytes);
    let mut request = earlier.unwrap_or_else(|| ask(tracker, bytes));
    let poll = Pin::new(&mut request).poll(cx);
    *wait = poll.is_pending().then_some(request);
    poll
}
