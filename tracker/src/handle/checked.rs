//! [`Checked`]: a reader, writer, iterator or stream whose every call is a safe point.

use std::fmt;
use std::io::{self, BufRead, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::tracker::MemTracker;
use crate::error::MemoryError;
use crate::task::Listener;

impl MemTracker {
    /// Wraps a reader, a writer, an iterator or a stream, so that each call starts with a safe point.
    /// That stops a library which consumes it and knows nothing of limits.
    ///
    /// What `inner` allocates is charged to this scope. The consumer must be in the scope itself, as
    /// it is under [`run`](Self::run) or [`run_blocking`](Self::run_blocking).
    ///
    /// ```
    /// # use memweir_tracker::{MemoryManager, TaskKind};
    /// # let runtime = MemoryManager::with_budget(64 << 20)?;
    /// # let task = runtime.task(TaskKind::Query, "request").start()?;
    /// let body = task.checked("[1, 2, 3]".as_bytes());
    /// let numbers: Vec<u32> = task.run_blocking(|| serde_json::from_reader(body))??;
    /// assert_eq!(numbers, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn checked<T>(&self, inner: T) -> Checked<T> {
        let (reading, writing) = Default::default();
        Checked { inner, tracker: self.clone(), reading, writing, has_failed: false }
    }
}

pin_project_lite::pin_project! {
    /// What [`MemTracker::checked`] returns. A call that fails has moved no data.
    ///
    /// The end of a source is followed by a safe point too, so data that a stopped task cut short never
    /// looks complete.
    ///
    /// | Over | A failure is |
    /// |---|---|
    /// | `Read`, `BufRead`, `Write`, `Seek` | An [`io::Error`] that holds the [`MemoryError`] |
    /// | tokio's `AsyncRead`, `AsyncBufRead`, `AsyncWrite`, with the `tokio` feature | The same |
    /// | `Iterator`, `Stream` | One last item, which is an `Err` |
    ///
    /// A cancellation wakes a call that is pending. It cannot wake one that blocks.
    pub struct Checked<T> {
        #[pin]
        inner: T,
        tracker: MemTracker,
        // The two halves of a socket may be polled with different wakers.
        reading: Listener,
        writing: Listener,
        has_failed: bool,
    }
}

impl<T> Checked<T> {
    /// The inner value.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The inner value, to use with no safe point.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Unwraps the inner value.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// Makes a safe point of any other poll of the inner value, such as one for an HTTP body's frame.
    ///
    /// Any output may be the last, so a second safe point follows it. If that fails, the output is dropped.
    pub fn poll_with<'a, R>(
        self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&'a mut T>, &mut Context<'_>) -> Poll<R>,
    ) -> Poll<Result<R, MemoryError>> {
        self.poll_source(cx, poll, |_| true)
    }

    fn poll_source<'a, R>(
        self: Pin<&'a mut Self>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&'a mut T>, &mut Context<'_>) -> Poll<R>,
        is_last: impl FnOnce(&R) -> bool,
    ) -> Poll<Result<R, MemoryError>> {
        let this = self.project();
        let output = this.tracker.poll_step(this.reading, cx, |cx| poll(this.inner, cx))?;
        output.map(|output| this.tracker.confirm(output, is_last))
    }

    /// Any item may be the error that ends it.
    fn bounds(&self, (_, most): (usize, Option<usize>)) -> (usize, Option<usize>) {
        (0, if self.has_failed { Some(0) } else { most.and_then(|most| most.checked_add(1)) })
    }
}

/// The kind is `OutOfMemory` if memory was the cause, and is never one that callers retry.
impl From<MemoryError> for io::Error {
    fn from(error: MemoryError) -> Self {
        let is_memory = error.limit_report().is_some()
            || matches!(error, MemoryError::OutOfMemory { .. } | MemoryError::CapacityOverflow);
        Self::new(if is_memory { io::ErrorKind::OutOfMemory } else { io::ErrorKind::Other }, error)
    }
}

#[inline]
fn is_eof(read: &io::Result<usize>) -> bool {
    matches!(read, Ok(0))
}

#[inline]
fn is_drained(filled: &io::Result<&[u8]>) -> bool {
    matches!(filled, Ok([]))
}

impl<T: Read> Read for Checked<T> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.tracker.step(|| self.inner.read(buffer))?;
        self.tracker.confirm(read, is_eof)?
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let read = self.tracker.step(|| self.inner.read_vectored(buffers))?;
        self.tracker.confirm(read, is_eof)?
    }
}

impl<T: BufRead> BufRead for Checked<T> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let inner = &mut self.inner;
        let filled = self.tracker.step(move || T::fill_buf(inner))?;
        self.tracker.confirm(filled, is_drained)?
    }

    fn consume(&mut self, bytes: usize) {
        self.inner.consume(bytes);
    }
}

impl<T: Write> Write for Checked<T> {
    #[inline]
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.tracker.step(|| self.inner.write(buffer))?
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.tracker.step(|| self.inner.write_vectored(buffers))?
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tracker.step(|| self.inner.flush())?
    }
}

impl<T: Seek> Seek for Checked<T> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.tracker.step(|| self.inner.seek(position))?
    }
}

impl<T: Iterator> Iterator for Checked<T> {
    type Item = Result<T::Item, MemoryError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let item = self.tracker.step(|| self.inner.next());
        let item = item.and_then(|item| self.tracker.confirm(item, Option::is_none));
        self.has_failed = item.is_err();
        item.transpose()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.bounds(self.inner.size_hint())
    }
}

impl<T: Stream> Stream for Checked<T> {
    type Item = Result<T::Item, MemoryError>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let item = ready!(self.as_mut().poll_source(cx, T::poll_next, Option::is_none));
        *self.project().has_failed = item.is_err();
        Poll::Ready(item.transpose())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.bounds(self.inner.size_hint())
    }
}

#[cfg(feature = "tokio")]
mod async_io {
    use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

    use super::*;

    impl<T> Checked<T> {
        fn poll_writer<R>(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            poll: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
        ) -> Poll<io::Result<R>> {
            let this = self.project();
            this.tracker.poll_step(this.writing, cx, |cx| poll(this.inner, cx))?
        }
    }

    impl<T: AsyncRead> AsyncRead for Checked<T> {
        fn poll_read(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            let room_bytes = buffer.remaining();
            let read = |inner: Pin<&mut T>, cx: &mut Context<'_>| {
                inner.poll_read(cx, buffer).map_ok(|()| room_bytes - buffer.remaining())
            };
            self.poll_source(cx, read, is_eof)?.map_ok(drop)
        }
    }

    impl<T: AsyncBufRead> AsyncBufRead for Checked<T> {
        fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
            self.poll_source(cx, T::poll_fill_buf, is_drained)?
        }

        fn consume(self: Pin<&mut Self>, bytes: usize) {
            self.project().inner.consume(bytes);
        }
    }

    impl<T: AsyncWrite> AsyncWrite for Checked<T> {
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffer: &[u8],
        ) -> Poll<io::Result<usize>> {
            self.poll_writer(cx, |inner, cx| inner.poll_write(cx, buffer))
        }

        fn poll_write_vectored(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffers: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.poll_writer(cx, |inner, cx| inner.poll_write_vectored(cx, buffers))
        }

        fn is_write_vectored(&self) -> bool {
            self.inner.is_write_vectored()
        }

        fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_writer(cx, T::poll_flush)
        }

        fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_writer(cx, T::poll_shutdown)
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Checked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checked")
            .field("inner", &self.inner)
            .field("tracker", &self.tracker)
            .finish_non_exhaustive()
    }
}
