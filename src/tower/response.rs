//! The body of a response, which holds its request's task. Each frame is a safe point.
//!
//! A server does not poll a body while its client is not reading. A stopped task must free its memory
//! all the same, so a watcher on tokio shares the body, and drops it when the task is cancelled.

use std::convert::Infallible;
use std::fmt;
use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use memweir_tracker::{Checked, Lock, MemoryError, Task, TaskOutcome};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::{BoxError, NextFrame};

/// A body that is known to be this small goes into the server's buffer at once, and needs no watcher.
const UNWATCHED_BYTES: u64 = 64 << 10;

/// Cancels the task of a request that is given up, so that the work which it spawned stops too.
pub(super) struct CancelOnDrop(Option<Task>);

impl CancelOnDrop {
    pub(super) fn new(task: &Task) -> Self {
        Self(Some(task.clone()))
    }

    fn finish(&mut self) {
        self.0 = None;
    }

    fn fail(&mut self, why: &BoxError) {
        self.0.take().inspect(|task| task.cancel_as(TaskOutcome::Failed, why));
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some(task) = &self.0 {
            task.cancel("the request was dropped before its response was complete");
        }
    }
}

/// A response's body, which is produced in the request's task and keeps it from ending.
///
/// If the task is stopped, the body ends with its [`MemoryError`], and the server breaks the response
/// off. If the body is dropped before its end, the task is cancelled.
pub struct ResponseBody<B> {
    state: Arc<Lock<State<B>>>,
    watcher: Option<JoinHandle<()>>,
}

enum State<B> {
    Live(Live<B>),
    Stopped(MemoryError),
    /// The message of a 503, until it is sent.
    Text(Option<Bytes>),
}

struct Live<B> {
    body: Pin<Box<Checked<B>>>,
    /// A server that knows the length drops a body without polling for its end.
    unsent_bytes: Option<u64>,
    unfinished: CancelOnDrop,
}

impl<B> ResponseBody<B> {
    fn new(state: State<B>) -> Self {
        Self { state: Arc::new(Lock::new(state)), watcher: None }
    }

    pub(super) fn text(text: String) -> Self {
        Self::new(State::Text(Some(text.into())))
    }
}

impl<B: Body + Send + 'static> ResponseBody<B> {
    pub(super) fn wrap(
        response: Response<B>,
        is_head: bool,
        task: &Task,
        mut unfinished: CancelOnDrop,
    ) -> Response<Self> {
        let (head, body) = response.into_parts();
        let length = head.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        let unsent_bytes = length.or(body.size_hint().exact());
        let is_bodiless = is_head
            || head.status.is_informational()
            || matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if is_bodiless || unsent_bytes == Some(0) || body.is_end_stream() {
            unfinished.finish();
        }
        let live = Live { body: Box::pin(task.checked(body)), unsent_bytes, unfinished };
        let mut body = Self::new(State::Live(live));
        if unsent_bytes.is_none_or(|bytes| bytes > UNWATCHED_BYTES) {
            body.watcher = Handle::try_current().ok().map(|tokio| tokio.spawn(body.watch(task)));
        }
        Response::from_parts(head, body)
    }

    fn watch(&self, task: &Task) -> impl Future<Output = ()> + use<B> {
        let (state, scope) = (Arc::downgrade(&self.state), task.detached());
        async move {
            let Err(error) = scope.run(pending::<Infallible>()).await;
            if let Some(state) = state.upgrade() {
                *state.lock() = State::Stopped(error);
            }
        }
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Live<B> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let poll =
            |body: Pin<&mut B>, cx: &mut Context<'_>| body.poll_frame(cx).map_err(Into::into);
        let next = ready!(self.body.as_mut().poll_with(cx, poll));
        let next = next.unwrap_or_else(|stopped| Some(Err(stopped.into())));
        match next.as_ref().map(|frame| frame.as_ref().map(Frame::data_ref)) {
            Some(Ok(Some(data))) => {
                self.unsent_bytes =
                    self.unsent_bytes.map(|bytes| bytes.saturating_sub(data.len() as u64));
                if self.unsent_bytes == Some(0) || self.body.get_ref().is_end_stream() {
                    self.unfinished.finish();
                }
            }
            // Trailers come last.
            Some(Ok(None)) | None => self.unfinished.finish(),
            Some(Err(error)) => self.unfinished.fail(error),
        }
        Poll::Ready(next)
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        match &mut *self.state.lock() {
            State::Live(live) => live.poll_frame(cx),
            State::Stopped(error) => Poll::Ready(Some(Err(error.clone().into()))),
            State::Text(text) => Poll::Ready(text.take().map(Frame::data).map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &*self.state.lock() {
            State::Live(live) => live.body.get_ref().is_end_stream(),
            State::Stopped(_) => false,
            State::Text(text) => text.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &*self.state.lock() {
            State::Live(live) => live.body.get_ref().size_hint(),
            State::Stopped(_) => SizeHint::new(),
            State::Text(text) => SizeHint::with_exact(text.as_ref().map_or(0, Bytes::len) as u64),
        }
    }
}

impl<B> Drop for ResponseBody<B> {
    fn drop(&mut self) {
        self.watcher.iter().for_each(JoinHandle::abort);
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
