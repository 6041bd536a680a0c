//! What a [`Driver`](super::Driver) asks of an operator.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::error::Error;

/// The I/O of one revocation. When it ends, the memory is free.
pub type Revocation = Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

/// An operator's answer when it is asked for output.
#[derive(Debug)]
pub enum Pull<B> {
    /// A batch for the next operator.
    Batch(B),
    /// It needs a batch, or the end of its input.
    NeedsInput,
    /// It will give no more. The operators before it are dropped, finished or not.
    Done,
}

/// One step of a pipeline over batches of type `B`.
///
/// The first operator of a driver gets no input, and the last one's output is dropped. Every call
/// is made in the operator's own tracker, after the driver has reserved what it said it needs.
/// [`AsyncOperator`](super::AsyncOperator) implements this trait from an `async` block.
pub trait Operator<B>: Send {
    /// Memory that is held for it from its start, so that it can always go on.
    fn minimum_bytes(&self) -> usize {
        0
    }

    /// Memory that is held from its start for spilling and reading back.
    fn workspace_bytes(&self) -> usize {
        0
    }

    /// The most that pushing `batch` allocates. It is asked again after a revocation.
    fn bytes_to_push(&self, batch: &B) -> usize {
        let _ = batch;
        0
    }

    /// Takes a batch. It is called only after [`Pull::NeedsInput`].
    fn push(&mut self, batch: B) -> Result<(), Error> {
        let _ = batch;
        Err(Error::Driver("an operator that takes no input is not first in its driver"))
    }

    /// Says that no more batches come. It must not answer [`Pull::NeedsInput`] again.
    fn end_input(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// The most that the next [`poll_pull`](Self::poll_pull) allocates.
    fn bytes_to_pull(&self) -> usize {
        0
    }

    /// Asks for output. `Pending` is a wait for I/O or for input from outside the task, unless it
    /// comes from one of the waits of its [`OperatorContext`](super::OperatorContext).
    fn poll_pull(&mut self, cx: &mut Context<'_>) -> Poll<Result<Pull<B>, Error>>;

    /// What a revocation could free now, beyond its minimum and its workspace.
    fn revocable_bytes(&self) -> usize {
        0
    }

    /// Whether that memory is a [last resort](memweir_tracker::Revocable::set_last_resort). It is
    /// asked after each call, and the first `true` holds for good.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Starts to free at least `bytes`, or all that it can. The operator gets no other call until
    /// the returned I/O has ended. Both run in its workspace.
    fn start_revoke(&mut self, bytes: usize) -> Result<Revocation, Error> {
        let _ = bytes;
        Ok(Box::pin(std::future::ready(Ok(()))))
    }

    /// Ends a revocation. Waiters are woken after this.
    fn finish_revoke(&mut self) -> Result<(), Error> {
        Ok(())
    }
}
