//! The body of a request that has a task. Each frame is a safe point.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes};
use http_body::{Body, SizeHint};
use memweir_tracker::{Checked, Task};
use pin_project_lite::pin_project;

use super::{BoxError, NextFrame};

pin_project! {
    /// A request's body, whose data is charged to the request's task.
    ///
    /// A server reads into its connection's buffers, which belong to no task. Each frame is copied out
    /// of them, or a handler could keep any number of frames.
    #[derive(Debug)]
    pub struct RequestBody<B> {
        #[pin]
        body: Checked<B>,
    }
}

impl<B> RequestBody<B> {
    pub(super) fn new(task: &Task, body: B) -> Self {
        Self { body: task.detached().checked(body) }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let copy = |data: B::Data| {
            let mut copy = Vec::with_capacity(data.remaining());
            copy.put(data);
            Bytes::from(copy)
        };
        let next = self.project().body.poll_with(cx, |body, cx| {
            body.poll_frame(cx).map_ok(|frame| frame.map_data(copy)).map_err(Into::into)
        });
        next.map(|next| next.unwrap_or_else(|stopped| Some(Err(stopped.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.get_ref().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.get_ref().size_hint()
    }
}
