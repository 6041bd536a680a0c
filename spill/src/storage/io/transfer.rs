//! One vectored read or write of neighbouring blocks, from its first system call to its last.
//!
//! Both kinds of I/O thread drive it the same way: make the [`Call`] that it asks for, and pass
//! the result to [`Transfer::advance`]. Short and interrupted calls are dealt with here.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Instant;
use std::{io, mem};

use rustix::io::Errno;

use super::{Job, Queue, Timing};
use crate::storage::SpillError;
use crate::storage::file::SpillFile;

/// Splits a huge block, so that it stays under the cap on unflushed bytes.
const MAX_CALL_BYTES: usize = 4 << 20;

pub(super) struct Transfer {
    /// Never empty.
    jobs: Vec<Job>,
    fd: RawFd,
    total_bytes: usize,
    done_bytes: usize,
    /// The current call's buffers. On the heap, so they stay put when the transfer moves.
    buffers: Vec<libc::iovec>,
    started: Instant,
    has_waited_for_space: bool,
}

/// The arguments of a `preadv` or `pwritev`.
///
/// The descriptor, the list and its buffers stay valid until the transfer is next used or dropped.
/// Buffers to be written are initialised, and nothing else refers to any of them.
pub(super) struct Call {
    pub is_write: bool,
    pub fd: RawFd,
    pub buffers: *const libc::iovec,
    pub buffer_count: u32,
    pub offset: u64,
    pub bytes: usize,
}

impl Transfer {
    /// Readies the file for `jobs`, or fails them.
    pub fn begin(jobs: Vec<Job>, queue: &Queue) -> Option<Self> {
        let mut transfer = Self {
            total_bytes: jobs.iter().map(|job| job.entry.disk_bytes()).sum(),
            buffers: Vec::with_capacity(jobs.len()),
            jobs,
            fd: -1,
            done_bytes: 0,
            started: Instant::now(),
            has_waited_for_space: false,
        };
        match transfer.file().open() {
            Ok(file) => transfer.fd = file.as_raw_fd(),
            Err(error) => {
                transfer.finish(Some(error), queue);
                return None;
            }
        }
        for fresh in transfer.jobs.iter().filter_map(|job| job.place.fresh.clone()) {
            transfer.file().preallocate(fresh);
        }
        Some(transfer)
    }

    pub fn file(&self) -> &SpillFile {
        &self.jobs[0].place.file
    }

    fn is_write(&self) -> bool {
        self.jobs[0].is_write()
    }

    /// The first offset that has not been transferred.
    fn offset(&self) -> u64 {
        self.jobs[0].place.offset + self.done_bytes as u64
    }

    /// The call that transfers what is left, or the next part of it.
    pub fn next_call(&mut self) -> Call {
        self.buffers.clear();
        let (mut to_skip, mut bytes) = (self.done_bytes, 0);
        for job in &self.jobs {
            let skipped = to_skip.min(job.entry.disk_bytes());
            let iov_len = (job.entry.disk_bytes() - skipped).min(MAX_CALL_BYTES - bytes);
            if iov_len > 0 {
                let iov_base = job.block.as_raw().wrapping_add(skipped).cast();
                self.buffers.push(libc::iovec { iov_base, iov_len });
            }
            to_skip -= skipped;
            bytes += iov_len;
        }
        Call {
            is_write: self.is_write(),
            fd: self.fd,
            buffers: self.buffers.as_ptr(),
            buffer_count: self.buffers.len() as u32,
            offset: self.offset(),
            bytes,
        }
    }

    /// Takes in the result of the last call. Returns the transfer if it needs another.
    ///
    /// # Safety
    ///
    /// The kernel must be done with that call, and a count must be the one that it gave.
    pub unsafe fn advance(mut self, result: Result<usize, Errno>, queue: &Queue) -> Option<Self> {
        let result = queue.faults.on_completion(result);
        let error = match self.jobs[0].forced.unwrap_or(result) {
            Ok(0) if self.is_write() => Some(self.io_error(io::ErrorKind::WriteZero.into())),
            Ok(0) => Some(self.cut_short()),
            Ok(bytes) => {
                self.done_bytes += bytes;
                if self.done_bytes < self.total_bytes {
                    return Some(self);
                }
                None
            }
            Err(Errno::INTR | Errno::AGAIN) => return Some(self),
            // The space may be our own, in a file that the janitor has yet to close or trim.
            Err(Errno::NOSPC | Errno::DQUOT) if !self.has_waited_for_space => {
                self.has_waited_for_space = true;
                self.file().janitor().settle();
                return Some(self);
            }
            Err(errno) => Some(self.io_error(errno.into())),
        };
        self.finish(error, queue);
        None
    }

    /// Fails a transfer whose call may never be heard of again. Its buffers are leaked, since the
    /// kernel could still use them.
    pub fn abandon(mut self, errno: Errno, queue: &Queue) {
        mem::forget(mem::take(&mut self.buffers));
        for job in &mut self.jobs {
            mem::forget(mem::take(&mut job.block));
        }
        let error = self.io_error(errno.into());
        self.done_bytes = 0;
        self.finish(Some(error), queue);
    }

    fn io_error(&self, cause: io::Error) -> SpillError {
        let action = if self.is_write() { "write" } else { "read" };
        SpillError::from_io(action, self.file().directory(), cause)
    }

    fn cut_short(&self) -> SpillError {
        let starts = self.jobs.iter().map(|job| job.place.offset);
        SpillError::Corrupt {
            directory: Arc::clone(self.file().directory()),
            offset: starts.take_while(|&start| start <= self.offset()).last().unwrap_or_default(),
            problem: "is cut short",
        }
    }

    /// Ends every job. There is an `error` unless all bytes were transferred, and it goes only to
    /// the jobs that were not complete by then.
    fn finish(self, error: Option<SpillError>, queue: &Queue) {
        let count = self.jobs.len();
        let transfer = self.started.elapsed() / count as u32;
        let mut end = 0;
        for mut job in self.jobs {
            end += job.entry.disk_bytes();
            if let Some(error) = error.as_ref().filter(|_| end > self.done_bytes) {
                job.finish(Err(error.clone()));
                continue;
            }
            if !job.is_write() {
                // SAFETY: the kernel has filled the first `done_bytes` of the transfer, as the
                // callers of `advance` vouch, and this job's `disk_bytes` end within them.
                unsafe { job.block.set_len(job.entry.disk_bytes()) };
            }
            let queued = self.started.saturating_duration_since(job.queued_at);
            job.finish(Ok(Timing { queued, transfer }));
        }
        queue.finished(count);
    }
}
