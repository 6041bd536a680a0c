//! Memory promised ahead of its allocation, and the wait for it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::account::{Demand, Fullness, Promise};
use crate::arbiter::{Outcome, Purpose};
use crate::error::MemoryError;
use crate::scope;
use crate::sync::atomic::Ordering::Relaxed;
use crate::tracker::Node;

/// Memory promised to a scope. What is left of it is returned on drop.
///
/// Allocations in the scope, and in trackers under it, draw it down, so nothing counts twice.
/// Frees there fill it up again. Drop it once the allocations that it was made for are done.
#[must_use = "the memory is returned when the reservation is dropped"]
pub struct Reservation {
    node: Arc<Node>,
    promise: Promise,
}

impl Reservation {
    /// Takes over a promise that was just made to `node`'s account.
    pub(crate) fn adopt(node: &Arc<Node>, promise: Promise) -> Self {
        Self { node: Arc::clone(node), promise }
    }

    /// The path that takes no lock. `None` leaves the decision to the arbiter.
    #[inline]
    fn try_quickly(
        node: &Arc<Node>,
        bytes: usize,
        demand: Demand,
    ) -> Result<Option<Self>, MemoryError> {
        scope::flush();
        node.task.check_cancelled()?;
        node.task.manager.sample_if_due(bytes);
        if !node.account.task().has_ample_room(bytes)
            && node.account.shortage(bytes, demand).is_some()
        {
            return Ok(None);
        }
        let (promise, fullness) = node.account.promise(bytes, demand);
        let reservation = Self::adopt(node, promise);
        match fullness {
            Fullness::Roomy => {}
            Fullness::Pressed => node.task.manager.ease_pressure(node),
            // A rival took the room between the check and the promise.
            Fullness::Overfull => return Ok(None),
        }
        Ok(Some(reservation))
    }

    #[inline]
    pub(crate) fn try_new(node: &Arc<Node>, bytes: usize) -> Result<Self, MemoryError> {
        match Self::try_quickly(node, bytes, Demand::Reservation)? {
            Some(reservation) => Ok(reservation),
            None => node.task.manager.reserve_or_refuse(node, bytes),
        }
    }

    pub(crate) fn try_optional(
        node: &Arc<Node>,
        bytes: usize,
    ) -> Result<Option<Self>, MemoryError> {
        let (manager, demand) = (&node.task.manager, Demand::Optional);
        match Self::try_quickly(node, bytes, demand)? {
            None if manager.shortage_after_relief(node, bytes, demand).is_none() => {
                Self::try_quickly(node, bytes, demand)
            }
            outcome => Ok(outcome),
        }
    }

    /// How many bytes were reserved.
    pub fn bytes(&self) -> usize {
        self.promise.bytes
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        // What this thread allocated must draw on the promise before the rest is given back.
        scope::flush();
        self.node.account.withdraw(self.promise);
        self.node.task.manager.notify();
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
    node: Arc<Node>,
    bytes: usize,
    purpose: Purpose,
    ticket: Option<u64>,
}

impl Reserve {
    pub(crate) fn new(node: &Arc<Node>, bytes: usize, demand: Demand) -> Self {
        Self { node: Arc::clone(node), bytes, purpose: Purpose::Work(demand), ticket: None }
    }

    /// Waits for a task's slot and its minimum.
    pub(crate) fn admission(node: &Arc<Node>, bytes: usize) -> Self {
        Self { node: Arc::clone(node), bytes, purpose: Purpose::Admission, ticket: None }
    }

    /// How many bytes it asks for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) async fn or_none(mut self) -> Result<Option<Reservation>, MemoryError> {
        std::future::poll_fn(|cx| self.poll_outcome(cx)).await
    }

    fn poll_outcome(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Reservation>, MemoryError>> {
        let (node, manager) = (&self.node, &self.node.task.manager);
        let ticket = match self.ticket {
            Some(ticket) => ticket,
            None => {
                if let Purpose::Work(demand) = self.purpose
                    && !manager.root.paused.load(Relaxed)
                    && let Some(reservation) = Reservation::try_quickly(node, self.bytes, demand)?
                {
                    return Poll::Ready(Ok(Some(reservation)));
                }
                let ticket = *self.ticket.insert(manager.enqueue(node, self.bytes, self.purpose));
                manager.arbitrate();
                ticket
            }
        };
        let outcome = std::task::ready!(manager.poll_waiter(ticket, cx.waker()));
        self.ticket = None;
        let reservation = match outcome {
            Outcome::Granted(promise) => {
                // The memory that it waited for may be freed and still resident.
                manager.sample_if_due(promise.bytes);
                Some(Reservation::adopt(node, promise))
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
            self.node.task.manager.abandon(ticket);
        }
    }
}

impl fmt::Debug for Reserve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reserve").field("bytes", &self.bytes).finish()
    }
}
