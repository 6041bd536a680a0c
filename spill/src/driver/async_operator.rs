//! An operator written as straight-line `async` code.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::OperatorContext;
use super::operator::{Operator, Pull, Revocation};
use crate::error::Error;
use crate::lock::Mutex;

/// State that can be moved to disk at any `await` of the operator that uses it.
pub trait Spillable: Send + Sync + 'static {
    /// What [`spill`](Self::spill) could free now.
    fn revocable_bytes(&self) -> usize;

    /// Frees at least `bytes`, or all that it can, writing through `context`. The driver waits for
    /// the writes that are still in flight afterwards.
    fn spill(
        &self,
        context: &OperatorContext,
        bytes: usize,
    ) -> impl Future<Output = Result<(), Error>> + Send;
}

/// [`Spillable`] as a trait object.
trait AnySpillable: Send + Sync {
    fn bytes(&self) -> usize;
    fn revoke(self: Arc<Self>, context: OperatorContext, bytes: usize) -> Revocation;
}

impl<S: Spillable> AnySpillable for S {
    fn bytes(&self) -> usize {
        self.revocable_bytes()
    }

    fn revoke(self: Arc<Self>, context: OperatorContext, bytes: usize) -> Revocation {
        Box::pin(async move {
            self.spill(&context, bytes).await?;
            context.drain(0).await
        })
    }
}

struct Mailbox<B> {
    input: Option<B>,
    input_ended: bool,
    /// What the body stopped for, if it was for the driver.
    answer: Option<Pull<B>>,
}

/// The input and output of an [`AsyncOperator`]'s body. Await them in the body itself.
pub struct Port<B>(Arc<Mutex<Mailbox<B>>>);

impl<B> Port<B> {
    /// The next input batch, or `None` at the end.
    pub async fn recv(&mut self) -> Option<B> {
        poll_fn(|_| {
            let mut mailbox = self.0.lock();
            if mailbox.input.is_none() && !mailbox.input_ended {
                mailbox.answer = Some(Pull::NeedsInput);
                return Poll::Pending;
            }
            Poll::Ready(mailbox.input.take())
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
    mailbox: Arc<Mutex<Mailbox<B>>>,
    context: OperatorContext,
    state: Option<Arc<dyn AnySpillable>>,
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
        let mailbox =
            Arc::new(Mutex::new(Mailbox { input: None, input_ended: false, answer: None }));
        let body = Box::pin(body(Port(Arc::clone(&mailbox))));
        Self {
            body,
            mailbox,
            context: context.clone(),
            state: None,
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

    /// Sets [`Operator::is_last_resort`].
    pub fn with_last_resort(self) -> Self {
        Self { is_last_resort: true, ..self }
    }

    /// Names the state that revocations spill.
    pub fn with_spillable(self, state: Arc<impl Spillable>) -> Self {
        Self { state: Some(state), ..self }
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
        self.mailbox.lock().input = Some(batch);
        Ok(())
    }

    fn end_input(&mut self) -> Result<(), Error> {
        self.mailbox.lock().input_ended = true;
        Ok(())
    }

    fn poll_pull(&mut self, cx: &mut Context<'_>) -> Poll<Result<Pull<B>, Error>> {
        match self.body.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map(|()| Pull::Done)),
            Poll::Pending => self
                .mailbox
                .lock()
                .answer
                .take()
                .map_or(Poll::Pending, |answer| Poll::Ready(Ok(answer))),
        }
    }

    fn revocable_bytes(&self) -> usize {
        self.state.as_ref().map_or(0, |state| state.bytes())
    }

    fn is_last_resort(&self) -> bool {
        self.is_last_resort
    }

    fn start_revoke(&mut self, bytes: usize) -> Result<Revocation, Error> {
        Ok(match &self.state {
            Some(state) => Arc::clone(state).revoke(self.context.clone(), bytes),
            None => Box::pin(std::future::ready(Ok(()))),
        })
    }
}

impl<B> fmt::Debug for AsyncOperator<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncOperator")
            .field("minimum_bytes", &self.minimum_bytes)
            .finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Port<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Port").finish_non_exhaustive()
    }
}
