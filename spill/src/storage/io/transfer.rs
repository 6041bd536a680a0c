//! One vectored read or write of neighbouring blocks, from its first system call to its last.
//!
//! Every I/O mode drives it in the same way: make the call from [`Transfer::next_call`], and pass
//! the result to [`Transfer::advance`]. Short and interrupted calls are repeated here.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;
use std::{mem, ptr};

use super::queue::Queue;
use super::request::{Direction, Request};
use crate::os::Call;
use crate::storage::SpillError;
use crate::storage::disk::SpillFile;

/// Splits a huge block, so that it stays under the cap on unflushed bytes.
const MAX_CALL_BYTES: usize = 4 << 20;

pub(super) struct Transfer {
    /// Never empty.
    requests: Vec<Request>,
    fd: RawFd,
    done_bytes: usize,
    call: Call,
    started: Instant,
    has_waited_for_space: bool,
}

impl Transfer {
    /// Opens and preallocates the file for `requests`, or fails them.
    pub fn begin(requests: Vec<Request>, queue: &Queue) -> Option<Self> {
        let (call, started) = (Call::default(), Instant::now());
        queue.pace.lock().begin_transfer(started);
        let mut transfer =
            Self { requests, fd: -1, done_bytes: 0, call, started, has_waited_for_space: false };
        match transfer.file().open() {
            Ok(file) => transfer.fd = file.as_raw_fd(),
            Err(error) => {
                transfer.finish(Some(error), queue);
                return None;
            }
        }
        for range in transfer.requests.iter().filter_map(|request| request.place.growth.clone()) {
            transfer.file().preallocate(range);
        }
        Some(transfer)
    }

    fn file(&self) -> &SpillFile {
        &self.requests[0].place.file
    }

    fn is_write(&self) -> bool {
        self.requests[0].direction == Direction::Write
    }

    /// The first offset that has not been transferred.
    fn offset(&self) -> u64 {
        self.requests[0].place.offset + self.done_bytes as u64
    }

    /// The call for the next bytes, and its file. The call stays alive and [valid](Call) until the
    /// transfer is next used or dropped. Moving the transfer is not a use.
    pub fn next_call(&mut self) -> (&Call, &SpillFile) {
        let (mut to_skip, mut room) = (self.done_bytes, MAX_CALL_BYTES);
        let buffers = self.requests.iter().map(|Request { place, block, .. }| {
            let skipped = to_skip.min(place.bytes);
            let bytes = (place.bytes - skipped).min(room);
            (to_skip, room) = (to_skip - skipped, room - bytes);
            ptr::slice_from_raw_parts_mut(block.as_raw().wrapping_add(skipped), bytes)
        });
        let buffers = buffers.filter(|buffer| !buffer.is_empty());
        self.call = Call::new(self.is_write(), self.fd, self.offset(), buffers);
        (&self.call, self.file())
    }

    /// Takes the result of the last call. Returns the transfer if it needs another.
    ///
    /// # Safety
    ///
    /// The kernel must be done with that call, and a count in `result` must be the kernel's.
    pub unsafe fn advance(mut self, result: io::Result<usize>, queue: &Queue) -> Option<Self> {
        let result = queue.faults.on_completion(&self.file().directory.path, result);
        let error = match self.requests[0].forced.map_or(result, |forced| forced()) {
            Ok(0) if self.is_write() => Some(self.io_error(io::Error::from(ErrorKind::WriteZero))),
            Ok(0) => Some(self.cut_short()),
            Ok(bytes) => {
                self.done_bytes += bytes;
                if self.done_bytes < self.requests.iter().map(|request| request.place.bytes).sum() {
                    return Some(self);
                }
                None
            }
            Err(error) => match error.kind() {
                ErrorKind::Interrupted | ErrorKind::WouldBlock => return Some(self),
                // The store may hold the space itself, in a file that is yet to be closed or trimmed.
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded if !self.has_waited_for_space => {
                    self.has_waited_for_space = true;
                    self.file().device.cleaner.flush();
                    return Some(self);
                }
                _ => Some(self.io_error(error)),
            },
        };
        self.finish(error, queue);
        None
    }

    /// Fails a transfer whose call may never complete. The call and the blocks are leaked, since
    /// the kernel could still use them.
    pub fn abandon(mut self, cause: Arc<io::Error>, queue: &Queue) {
        mem::forget((mem::take(&mut self.call), Arc::clone(&self.requests[0].place.file)));
        self.requests.iter_mut().for_each(|request| mem::forget(mem::take(&mut request.block)));
        let error = self.io_error(cause);
        self.done_bytes = 0;
        self.finish(Some(error), queue);
    }

    fn io_error(&self, cause: impl Into<Arc<io::Error>>) -> SpillError {
        let action = if self.is_write() { "write" } else { "read" };
        SpillError::from_io(action, &self.file().directory.path, cause)
    }

    fn cut_short(&self) -> SpillError {
        let starts = self.requests.iter().map(|request| request.place.offset);
        SpillError::Corrupt {
            directory: Arc::clone(&self.file().directory.path),
            offset: starts.take_while(|&start| start <= self.offset()).last().unwrap_or_default(),
            problem: "is cut short",
        }
    }

    /// Ends every request. There is an `error` unless all bytes were transferred, and it goes only
    /// to the requests that were not complete by then.
    fn finish(self, error: Option<SpillError>, queue: &Queue) {
        let (count, now) = (self.requests.len(), Instant::now());
        queue.pace.lock().end_transfer(self.done_bytes as u64, now);
        let time = (now - self.started) / count as u32;
        let mut end = 0;
        for request in self.requests {
            end += request.place.bytes;
            let queue_time = self.started.saturating_duration_since(request.created_at);
            match error.as_ref().filter(|_| end > self.done_bytes) {
                Some(error) => request.fail(error.clone()),
                // SAFETY: by the contract of `advance`, the kernel has filled the first `done_bytes`
                // of a read. This request's bytes end within them.
                None => unsafe { request.complete(queue_time, time) },
            }
        }
        queue.finished(count);
    }
}
