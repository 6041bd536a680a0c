//! The body of a response, which holds its request's task. Each frame is a safe point.
//!
//! A server does not poll a body while its client is not reading. A stopped task must free its memory
//! all the same, so a watcher on tokio shares the body, and drops it when the task is cancelled. What
//! the server has taken is out of the watcher's reach, so the server gets only small copies.

use std::convert::Infallible;
use std::fmt;
use std::future::pending;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use memweir_tracker::{Checked, Lock, MemoryError, Task, TaskOutcome};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use super::{BoxError, NextFrame};

/// The most data in one frame. It is HTTP/2's default, and hyper queues 16 of them on HTTP/1.
const FRAME_BYTES: usize = 16 << 10;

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

/// A response's body, which is produced in the request's task and keeps it from ending until the last
/// frame is taken. Data is copied out of the task, in frames of at most 16 KiB.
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
    /// The message of a 503.
    Text(Bytes),
    Ended,
}

struct Live<B> {
    body: Pin<Box<Checked<B>>>,
    /// What the server has yet to take of the latest frame.
    rest: Bytes,
    /// A server that knows the length drops a body without polling for its end.
    unsent_bytes: Option<u64>,
    unfinished: CancelOnDrop,
    /// The watcher may drop `body`, and the waker in it, before the cancellation has collected that.
    waker: Option<Waker>,
}

impl<B> ResponseBody<B> {
    fn new(state: State<B>) -> Self {
        Self { state: Arc::new(Lock::new(state)), watcher: None }
    }

    pub(super) fn text(text: String) -> Self {
        Self::new(State::Text(text.into()))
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
        if matches!(task.run_blocking(|| body.is_end_stream()), Ok(true)) {
            unfinished.finish();
            return Response::from_parts(head, Self::new(State::Ended));
        }
        let length = head.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
        let unsent_bytes = length.or(body.size_hint().exact());
        let is_bodiless = is_head
            || head.status.is_informational()
            || matches!(head.status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if is_bodiless || unsent_bytes == Some(0) {
            unfinished.finish();
        }
        let body = Box::pin(task.checked(body));
        let live = Live { body, rest: Bytes::new(), unsent_bytes, unfinished, waker: None };
        let mut body = Self::new(State::Live(live));
        body.watcher = Handle::try_current().ok().map(|tokio| tokio.spawn(body.watch(task)));
        Response::from_parts(head, body)
    }

    fn watch(&self, task: &Task) -> impl Future<Output = ()> + use<B> {
        let (state, scope) = (Arc::downgrade(&self.state), task.detached());
        async move {
            let Err(error) = scope.run(pending::<Infallible>()).await;
            let Some(shared) = state.upgrade() else { return };
            let mut state = shared.lock();
            let State::Live(live) = &mut *state else { return };
            let waker = live.waker.take();
            replace(state, State::Stopped(error));
            waker.into_iter().for_each(Waker::wake);
        }
    }
}

/// Dropping a body and ending a task run the host's code, so both happen outside the lock.
fn replace<B>(mut state: MutexGuard<'_, State<B>>, next: State<B>) {
    let _previous = mem::replace(&mut *state, next);
    drop(state);
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Live<B> {
    /// The next frame, and whether the body is complete with it.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<(NextFrame, bool)> {
        let rest = mem::take(&mut self.rest);
        // Both are read before the closing safe point, since a stopped producer looks like an end.
        let polled = self.body.as_mut().poll_with(cx, |mut body, cx| {
            let next = if rest.is_empty() {
                body.as_mut().poll_frame(cx).map_err(Into::into)
            } else {
                Poll::Ready(Some(Ok(Frame::data(rest))))
            };
            next.map(|next| (next, body.is_end_stream()))
        });
        let Poll::Ready(polled) = polled else {
            self.waker = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let (next, is_end) = polled.unwrap_or_else(|stopped| (Some(Err(stopped.into())), false));
        let next = next.map(|frame| frame.map(|frame| frame.map_data(|data| self.copy_out(data))));
        let is_complete = match &next {
            Some(Ok(frame)) => frame.is_trailers() || is_end && self.rest.is_empty(),
            None => true,
            Some(Err(error)) => {
                self.unfinished.fail(error);
                false
            }
        };
        // Trailers may still follow the last byte.
        if is_complete || self.unsent_bytes == Some(0) {
            self.unfinished.finish();
        }
        Poll::Ready((next, is_complete))
    }

    /// Even a small frame is copied, since it may be a slice that keeps a large block alive.
    fn copy_out(&mut self, mut data: Bytes) -> Bytes {
        let copy = Bytes::copy_from_slice(&data.split_to(data.len().min(FRAME_BYTES)));
        self.rest = data;
        self.unsent_bytes = self.unsent_bytes.map(|bytes| bytes.saturating_sub(copy.len() as u64));
        copy
    }

    fn size_hint(&self) -> SizeHint {
        let (mut hint, rest_bytes) = (self.body.get_ref().size_hint(), self.rest.len() as u64);
        if let Some(upper) = hint.upper() {
            hint.set_upper(upper.saturating_add(rest_bytes));
        }
        hint.set_lower(hint.lower().saturating_add(rest_bytes));
        hint
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let mut state = self.state.lock();
        let (next, is_complete) = match &mut *state {
            State::Live(live) => ready!(live.poll_frame(cx)),
            State::Stopped(error) => (Some(Err(error.clone().into())), false),
            State::Text(text) => (Some(Ok(Frame::data(mem::take(text)))), true),
            State::Ended => (None, true),
        };
        if is_complete {
            // On HTTP/2 the server keeps this body for as long as the client gives it no window.
            replace(state, State::Ended);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        matches!(*self.state.lock(), State::Ended)
    }

    fn size_hint(&self) -> SizeHint {
        match &*self.state.lock() {
            State::Live(live) => live.size_hint(),
            State::Stopped(_) => SizeHint::new(),
            State::Text(text) => SizeHint::with_exact(text.len() as u64),
            State::Ended => SizeHint::with_exact(0),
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
