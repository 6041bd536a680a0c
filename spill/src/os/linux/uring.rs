//! An io_uring instance whose wait another thread can end, through an eventfd that it polls.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;
use std::{io, thread};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use rustix::event::{EventfdFlags, eventfd};

use crate::os::Call;

/// The `user_data` of the eventfd's poll.
const WAKE_UP: u64 = u64::MAX;

pub(crate) struct Uring {
    ring: IoUring,
    event: Arc<Event>,
}

struct Event(OwnedFd);

impl Wake for Event {
    fn wake(self: Arc<Self>) {
        // This fails only when the counter is full, and then the eventfd is readable anyway.
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Uring {
    /// Has room for `depth` calls in flight.
    pub fn new(depth: usize) -> io::Result<Self> {
        let ring: IoUring = IoUring::builder().dontfork().build(depth as u32 + 1)?;
        // Waiting with a timeout needs Linux 5.11.
        if !ring.params().is_feature_ext_arg() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let event = Arc::new(Event(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        let mut this = Self { ring, event };
        this.poll_event()?;
        // A seccomp filter can allow the setup and still refuse `io_uring_enter`.
        this.ring.submit()?;
        Ok(this)
    }

    /// Ends the current or the next [`submit_and_wait`](Self::submit_and_wait).
    pub fn waker(&self) -> Waker {
        Arc::clone(&self.event).into()
    }

    /// # Safety
    ///
    /// `call` must stay alive and valid until [`next_completion`](Self::next_completion) returns
    /// `id`. Dropping the ring does not wait for the kernel, so it does not end this duty.
    pub unsafe fn push(&mut self, id: usize, call: &Call) -> io::Result<()> {
        let (fd, list, count) = (Fd(call.fd), call.buffers.as_ptr(), call.buffers.len() as u32);
        let entry = match call.is_write {
            true => opcode::Writev::new(fd, list, count).offset(call.offset).build(),
            false => opcode::Readv::new(fd, list, count).offset(call.offset).build(),
        };
        // SAFETY: the entry points only to the call's list and buffers, which the caller keeps.
        unsafe { self.ring.submission().push(&entry.user_data(id as u64)) }
            .map_err(io::Error::other)
    }

    fn poll_event(&mut self) -> io::Result<()> {
        let poll = opcode::PollAdd::new(Fd(self.event.0.as_raw_fd()), libc::POLLIN as u32);
        let entry: squeue::Entry = poll.build().user_data(WAKE_UP);
        // SAFETY: a poll points to no memory, and the eventfd stays open as long as the ring.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)
    }

    /// Submits what was pushed, and waits for a completion, a wake-up or the timeout.
    pub fn submit_and_wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        let submitter = self.ring.submitter();
        let result = match timeout.map(Timespec::from) {
            Some(timeout) => submitter.submit_with_args(1, &SubmitArgs::new().timespec(&timeout)),
            None => submitter.submit_and_wait(1),
        };
        let Err(error) = result else { return Ok(()) };
        match error.raw_os_error() {
            Some(libc::ETIME | libc::EINTR) => {}
            // The kernel is short of memory. What it did not take stays queued for the next try.
            Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => {
                thread::sleep(Duration::from_millis(1))
            }
            _ => return Err(error),
        }
        Ok(())
    }

    /// The id and the result of a call that has ended, if there is one.
    pub fn next_completion(&mut self) -> io::Result<Option<(usize, io::Result<usize>)>> {
        loop {
            let Some(completion) = self.ring.completion().next() else { return Ok(None) };
            let code = completion.result();
            let result = usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code));
            if completion.user_data() != WAKE_UP {
                return Ok(Some((completion.user_data() as usize, result)));
            }
            result?;
            // Resets the counter. This fails only if it is zero already.
            _ = rustix::io::read(&self.event.0, &mut [0; 8]);
            self.poll_event()?;
        }
    }
}
