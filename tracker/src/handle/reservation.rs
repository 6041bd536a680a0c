//! Memory reserved ahead of its allocation, and the wait for it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ScopeHandle;
use crate::account::{Demand, Fullness, Grant, flush};
use crate::arbiter::{Outcome, Purpose};
use crate::error::MemoryError;
use crate::sync::atomic::Ordering::Relaxed;

/// Memory set aside for a scope. What is left of it is returned on drop.
///
/// Allocations in the scope, and in trackers under it, draw it down, so nothing counts twice.
/// Frees there fill it up again. Drop it once the allocations that it was made for are done.
#[must_use = "the memory is returned when the reservation is dropped"]
pub struct Reservation {
    handle: Arc<ScopeHandle>,
    grant: Grant,
}

impl Reservation {
    /// Takes over a grant that was just made to `handle`'s account.
    fn adopt(handle: &Arc<ScopeHandle>, grant: Grant) -> Self {
        Self { handle: Arc::clone(handle), grant }
    }

    /// The path that takes no lock. `None` leaves the decision to the arbiter.
    #[inline]
    fn try_quickly(
        handle: &Arc<ScopeHandle>,
        bytes: usize,
        demand: Demand,
    ) -> Result<Option<Self>, MemoryError> {
        let account = **handle.scope.account;
        handle.begin_safe_point(bytes)?;
        if !account.task().has_ample_room(bytes) && account.shortage(bytes, demand).is_some() {
            return Ok(None);
        }
        let (grant, fullness) = account.grant(bytes, demand);
        let reservation = Self::adopt(handle, grant);
        match fullness {
            Fullness::Roomy => {}
            Fullness::UnderPressure => handle.arbiter.ease_pressure(&handle.scope.task),
            // Another thread took the room between the check and the grant.
            Fullness::OverLimit => return Ok(None),
        }
        Ok(Some(reservation))
    }

    #[inline]
    pub(super) fn try_new(handle: &Arc<ScopeHandle>, bytes: usize) -> Result<Self, MemoryError> {
        match Self::try_quickly(handle, bytes, Demand::Reservation)? {
            Some(reservation) => Ok(reservation),
            None => Ok(Self::adopt(handle, handle.arbiter.grant_or_refuse(&handle.scope, bytes)?)),
        }
    }

    pub(super) fn try_optional(
        handle: &Arc<ScopeHandle>,
        bytes: usize,
    ) -> Result<Option<Self>, MemoryError> {
        let (root, account, demand) =
            (&handle.arbiter.root, **handle.scope.account, Demand::Optional);
        match Self::try_quickly(handle, bytes, demand)? {
            None if root.shortage_after_reclaim(account, bytes, demand).is_none() => {
                Self::try_quickly(handle, bytes, demand)
            }
            outcome => Ok(outcome),
        }
    }

    /// How many bytes were reserved.
    pub fn bytes(&self) -> usize {
        self.grant.bytes
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        // What this thread allocated must draw on the reservation before the rest is given back.
        flush();
        self.handle.scope.account.release(self.grant);
        self.handle.arbiter.notify();
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation").field("bytes", &self.bytes()).finish()
    }
}

/// The future of a [`Reservation`]. Dropping it gives up its place in the line.
#[must_use = "futures do nothing unless polled"]
pub struct Reserve {
    handle: Arc<ScopeHandle>,
    bytes: usize,
    purpose: Purpose,
    ticket: Option<u64>,
}

impl Reserve {
    pub(super) fn new(handle: &Arc<ScopeHandle>, bytes: usize, purpose: Purpose) -> Self {
        Self { handle: Arc::clone(handle), bytes, purpose, ticket: None }
    }

    /// How many bytes it asks for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) async fn or_none(mut self) -> Result<Option<Reservation>, MemoryError> {
        std::future::poll_fn(|cx| self.poll_outcome(cx)).await
    }

    fn poll_outcome(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Reservation>, MemoryError>> {
        let (handle, arbiter) = (&self.handle, &self.handle.arbiter);
        let ticket = match self.ticket {
            Some(ticket) => ticket,
            None => {
                if let Purpose::Work(demand) = self.purpose
                    && !arbiter.root.account.paused.load(Relaxed)
                    && let Some(reservation) = Reservation::try_quickly(handle, self.bytes, demand)?
                {
                    return Poll::Ready(Ok(Some(reservation)));
                }
                let ticket =
                    *self.ticket.insert(arbiter.enqueue(&handle.scope, self.bytes, self.purpose));
                arbiter.arbitrate();
                ticket
            }
        };
        let outcome = std::task::ready!(arbiter.poll_waiter(ticket, cx.waker()));
        self.ticket = None;
        let reservation = match outcome {
            Outcome::Granted(grant) => {
                // The memory that it waited for may be freed and still resident.
                arbiter.root.sample_if_due(grant.bytes);
                Some(Reservation::adopt(handle, grant))
            }
            Outcome::Declined => None,
            Outcome::Failed(error) => return Poll::Ready(Err(error)),
        };
        Poll::Ready(Ok(reservation))
    }
}

impl Future for Reserve {
    type Output = Result<Reservation, MemoryError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Only an optional reservation is ever declined, and that one is polled by `or_none`.
        let bytes = self.bytes;
        self.poll_outcome(cx).map(|outcome| outcome?.ok_or(MemoryError::OutOfMemory { bytes }))
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.handle.arbiter.abandon(ticket);
        }
    }
}

impl fmt::Debug for Reserve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reserve").field("bytes", &self.bytes).finish()
    }
}
