//! Memory reserved ahead of its allocation, and the wait for it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::ScopeHandle;
use crate::account::{Demand, Fullness, Grant, Lease, flush};
use crate::arbiter::{Lessee, Outcome, Purpose};
use crate::error::MemoryError;
use crate::sync::atomic::Ordering::Relaxed;

/// Memory set aside for a scope. What is left of it is returned on drop.
///
/// Allocations in the scope, and in trackers under it, draw it down, so nothing counts twice.
/// Frees there fill it up again. Drop it once the allocations that it was made for are done.
#[must_use = "the memory is returned when the reservation is dropped"]
pub struct Reservation {
    lessee: Arc<Lessee>,
    grant: Grant,
}

impl Reservation {
    /// Takes over a grant that was just made to `handle`'s account.
    fn adopt(handle: &Arc<ScopeHandle>, grant: Grant) -> Self {
        Self { lessee: Arc::clone(handle.lessee()), grant }
    }

    /// The paths that need no round. `None` leaves the decision to the arbiter.
    #[inline(always)]
    fn try_quickly(
        handle: &Arc<ScopeHandle>,
        bytes: usize,
        demand: Demand,
    ) -> Result<Option<Self>, MemoryError> {
        let account = handle.account;
        handle.begin_safe_point(bytes)?;
        let lessee = handle.lessee();
        if demand != Demand::Minimum
            && handle.task_account.has_ample_room(0)
            && let Some(grant) = lessee.lease.take(account, bytes)
        {
            return Ok(Some(Self { lessee: Arc::clone(lessee), grant }));
        }
        std::hint::cold_path();
        Ok(Self::try_granting(handle, bytes, demand))
    }

    #[inline(never)]
    fn try_granting(handle: &Arc<ScopeHandle>, bytes: usize, demand: Demand) -> Option<Self> {
        let account = handle.account;
        if !Lease::can_serve(account) {
            // Allocations may have drawn on spare bytes, which must not come out of the new grant.
            handle
                .lessees
                .iter()
                .filter_map(|lessee| lessee.get())
                .for_each(|lessee| lessee.close());
        }
        if !handle.task_account.has_ample_room(bytes) {
            handle.arbiter.leases.close_all();
            if account.shortage(bytes, demand).is_some() {
                return None;
            }
        } else if demand != Demand::Minimum && Lease::can_serve(account) {
            handle.open_lease();
        }
        let (grant, fullness) = account.grant(bytes, demand);
        let reservation = Self::adopt(handle, grant);
        match fullness {
            Fullness::Roomy => {}
            Fullness::UnderPressure => handle.arbiter.ease_pressure(&handle.scope.task),
            // Another thread took the room between the check and the grant.
            Fullness::OverLimit => return None,
        }
        Some(reservation)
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
        let (root, account, demand) = (&handle.arbiter.root, handle.account, Demand::Optional);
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
        self.lessee.release(self.grant);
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
                arbiter.check_not_forked()?;
                if let Purpose::Work(demand) = self.purpose
                    && !arbiter.root.account.paused.load(Relaxed)
                    && let Some(reservation) = Reservation::try_quickly(handle, self.bytes, demand)?
                {
                    return Poll::Ready(Ok(Some(reservation)));
                }
                let ticket =
                    *self.ticket.insert(arbiter.enqueue(&handle.scope, self.bytes, self.purpose));
                arbiter.arbitrate_for(&handle.scope.task, Some(ticket));
                ticket
            }
        };
        arbiter.check_not_forked()?;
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
            self.handle.arbiter.abandon(&self.handle.scope.task, ticket);
        }
    }
}

impl fmt::Debug for Reserve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reserve").field("bytes", &self.bytes).finish()
    }
}
