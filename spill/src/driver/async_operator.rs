//! An operator written as straight-line `async` code.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use memweir_tracker::Lock;

use super::context::OperatorContext;
use super::operator::{Operator, Pull, Revocation};
use crate::error::Error;

/// State that can be moved to disk at any `await` of the operator that uses it.
pub trait Spillable: Send + Sync + 'static {
    /// What [`spill`](Self::spill) could free now.
    fn revocable_bytes(&self) -> usize;

    /// [`Operator::is_last_resort`], for state that becomes a last resort as the operator runs.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Frees at least `bytes`, or all that it can, writing through `context`. The driver waits for
    /// the writes that are still in flight afterwards.
    fn spill(
        &self,
        context: &OperatorContext,
        bytes: usize,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// [`Spillable`] as a trait object.
trait DynSpillable: Send + Sync {
    fn revocable_bytes(&self) -> usize;
    fn is_last_resort(&self) -> bool;
    fn revoke(self: Arc<Self>, context: OperatorContext, bytes: usize) -> Revocation;
}

impl<S: Spillable> DynSpillable for S {
    fn revocable_bytes(&self) -> usize {
        Spillable::revocable_bytes(self)
    }

    fn is_last_resort(&self) -> bool {
        Spillable::is_last_resort(self)
    }

    fn revoke(self: Arc<Self>, context: OperatorContext, bytes: usize) -> Revocation {
        Box::pin(async move {
            self.spill(&context, bytes).await?;
            context.drain(0).await
        })
    }
}

/// What a [`Port`] shares with its operator.
struct PortState<B> {
    input: Option<B>,
    input_ended: bool,
    /// The answer to the driver's pull, if the body is suspended in `recv` or `send`.
    answer: Option<Pull<B>>,
}

/// The input and output of an [`AsyncOperator`]'s body. Await them in the body itself.
pub struct Port<B>(Arc<Lock<PortState<B>>>);

impl<B> Port<B> {
    /// The next input batch, or `None` at the end.
    pub async fn recv(&mut self) -> Option<B> {
        poll_fn(|_| {
            let mut port = self.0.lock();
            if port.input.is_none() && !port.input_ended {
                port.answer = Some(Pull::NeedsInput);
                return Poll::Pending;
            }
            Poll::Ready(port.input.take())
        })
        .await
    }

    /// Gives a batch to the next operator, and resumes when that one wants another.
    pub async fn send(&mut self, batch: B) {
        let mut batch = Some(batch);
        poll_fn(|_| match batch.take() {
            Some(batch) => {
                self.0.lock().answer = Some(Pull::Batch(batch));
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
        .await;
    }
}

/// An [`Operator`] whose work is a future, which takes and gives batches through a [`Port`].
///
/// The body reserves through its [`OperatorContext`]. What it can spill it shares with the driver
/// as a [`Spillable`]. The body is never polled during a revocation, but one may happen at any of
/// its `await`s. See [`Driver`](super::Driver) for an example.
pub struct AsyncOperator<B> {
    body: Revocation,
    port: Arc<Lock<PortState<B>>>,
    context: OperatorContext,
    spillable: Option<Arc<dyn DynSpillable>>,
    minimum_bytes: usize,
    workspace_bytes: usize,
    is_last_resort: bool,
}

impl<B> AsyncOperator<B> {
    /// The operator is done when the future that `body` makes ends.
    pub fn new<F>(context: &OperatorContext, body: impl FnOnce(Port<B>) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let port = Arc::new(Lock::new(PortState { input: None, input_ended: false, answer: None }));
        let body = Box::pin(body(Port(Arc::clone(&port))));
        Self {
            body,
            port,
            context: context.clone(),
            spillable: None,
            minimum_bytes: 0,
            workspace_bytes: 0,
            is_last_resort: false,
        }
    }

    /// Sets [`Operator::minimum_bytes`].
    pub fn with_minimum(self, minimum_bytes: usize) -> Self {
        Self { minimum_bytes, ..self }
    }

    /// Sets [`Operator::workspace_bytes`].
    pub fn with_workspace(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes, ..self }
    }

    /// Calls [`OperatorContext::set_scratch_ratio`].
    pub fn with_scratch_ratio(self, ratio: f64) -> Self {
        self.context.set_scratch_ratio(ratio);
        self
    }

    /// Sets [`Operator::is_last_resort`].
    pub fn with_last_resort(self) -> Self {
        Self { is_last_resort: true, ..self }
    }

    /// Names the state that revocations spill.
    pub fn with_spillable(self, state: Arc<impl Spillable>) -> Self {
        Self { spillable: Some(state), ..self }
    }
}

impl<B: Send> Operator<B> for AsyncOperator<B> {
    fn minimum_bytes(&self) -> usize {
        self.minimum_bytes
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn push(&mut self, batch: B) -> Result<(), Error> {
        self.port.lock().input = Some(batch);
        Ok(())
    }

    fn end_input(&mut self) -> Result<(), Error> {
        self.port.lock().input_ended = true;
        Ok(())
    }

    fn poll_pull(&mut self, cx: &mut Context<'_>) -> Poll<Result<Pull<B>, Error>> {
        match self.body.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map(|()| Pull::Done)),
            Poll::Pending => {
                self.port.lock().answer.take().map_or(Poll::Pending, Poll::Ready).map(Ok)
            }
        }
    }

    fn revocable_bytes(&self) -> usize {
        self.spillable.as_ref().map_or(0, |state| state.revocable_bytes())
    }

    fn is_last_resort(&self) -> bool {
        self.is_last_resort || self.spillable.as_ref().is_some_and(|state| state.is_last_resort())
    }

    fn start_revoke(&mut self, bytes: usize) -> Result<Revocation, Error> {
        Ok(match &self.spillable {
            Some(state) => Arc::clone(state).revoke(self.context.clone(), bytes),
            None => Box::pin(std::future::ready(Ok(()))),
        })
    }
}

debug_fields!(AsyncOperator<B>, |operator| minimum_bytes: operator.minimum_bytes);
debug_fields!(Port<B>, |_|);
