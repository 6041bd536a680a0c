//! io_uring: one thread keeps many transfers in flight.
//!
//! A transfer stays in its slot from when its call is pushed until its completion is reaped. The
//! thread waits only in the ring, where a poll of an eventfd lets the queue wake it.

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::{io, thread};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode, squeue};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::plain;
use super::queue::{LINGER, Next, Queue, Rest};
use super::transfer::{Call, Transfer};
use crate::storage::faults::SpillFaults;

/// Transfers in flight at most. With the bell's poll, they fill the submission queue.
const DEPTH: usize = 31;
/// The `user_data` of the bell's poll. That of a transfer is its slot.
const BELL: u64 = u64::MAX;

pub(super) struct Ring {
    ring: IoUring,
    bell: Arc<OwnedFd>,
    /// Closing a ring does not wait for its I/O, so a panic must leak these and not free them.
    slots: ManuallyDrop<[Option<Transfer>; DEPTH]>,
}

impl Ring {
    pub fn new(faults: &SpillFaults) -> io::Result<Self> {
        if faults.refuses_ring() {
            return Err(Errno::PERM.into());
        }
        let ring: IoUring = IoUring::builder().dontfork().build(DEPTH as u32 + 1)?;
        // Waiting with a timeout needs Linux 5.11.
        if !ring.params().is_feature_ext_arg() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let mut this = Self { ring, bell, slots: ManuallyDrop::new([const { None }; DEPTH]) };
        this.watch_bell()?;
        // A seccomp filter can allow a ring to be set up and still refuse its use.
        this.ring.submit()?;
        Ok(this)
    }

    /// The body of the ring's thread.
    pub fn run(mut self, queue: &Queue) {
        if let Err(errno) = self.serve(queue) {
            tracing::error!(%errno, "io_uring failed; spilling goes on with blocking I/O");
            for transfer in self.slots.iter_mut().filter_map(Option::take) {
                transfer.abandon(errno, queue);
            }
            plain::run(queue);
        }
    }

    fn serve(&mut self, queue: &Queue) -> Result<(), Errno> {
        let mut has_dozed = false;
        loop {
            // With no slot free, or no job to come, only a completion is of interest.
            let mut rest = Rest::Sleep;
            while let Some(slot) = self.slots.iter().position(Option::is_none) {
                match queue.next_for_ring(has_dozed, &self.bell) {
                    Next::Run(jobs) => {
                        has_dozed = false;
                        self.slots[slot] = Transfer::begin(jobs, queue);
                        self.issue(slot)?;
                    }
                    Next::Rest(how) => {
                        rest = how;
                        break;
                    }
                    Next::Stop if self.slots.iter().all(Option::is_none) => return Ok(()),
                    Next::Stop => break,
                }
            }
            self.submit_and_wait(rest)?;
            has_dozed = !self.reap(queue)?;
        }
    }

    /// Pushes the next call of the transfer in `slot`, if there is one.
    fn issue(&mut self, slot: usize) -> Result<(), Errno> {
        let Some(transfer) = &mut self.slots[slot] else { return Ok(()) };
        let Call { is_write, fd, buffers, buffer_count, offset, .. } = transfer.next_call();
        let entry = if is_write {
            opcode::Writev::new(Fd(fd), buffers, buffer_count).offset(offset).build()
        } else {
            opcode::Readv::new(Fd(fd), buffers, buffer_count).offset(offset).build()
        };
        // SAFETY: the transfer keeps the call's arguments valid, and is not touched again until
        // `reap` sees this entry complete. If that never happens, its buffers are leaked.
        unsafe { self.push(&entry.user_data(slot as u64)) }
    }

    fn watch_bell(&mut self) -> Result<(), Errno> {
        let entry = opcode::PollAdd::new(Fd(self.bell.as_raw_fd()), libc::POLLIN as u32).build();
        // SAFETY: a poll refers to no memory, and the bell stays open as long as the ring.
        unsafe { self.push(&entry.user_data(BELL)) }
    }

    /// # Safety
    ///
    /// All that `entry` refers to must stay valid until it completes.
    unsafe fn push(&mut self, entry: &squeue::Entry) -> Result<(), Errno> {
        // SAFETY: the caller upholds the same contract.
        unsafe { self.ring.submission().push(entry) }.map_err(|_| Errno::OVERFLOW)
    }

    fn submit_and_wait(&mut self, rest: Rest) -> Result<(), Errno> {
        let submitter = self.ring.submitter();
        let result = match rest {
            Rest::Doze => {
                submitter.submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(LINGER)))
            }
            Rest::Sleep => submitter.submit_and_wait(1),
        };
        match result.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO)) {
            Ok(_) | Err(Errno::TIME | Errno::INTR) => Ok(()),
            // The kernel is short of memory. What it did not take stays queued for the next try.
            Err(Errno::AGAIN | Errno::BUSY | Errno::NOMEM) => {
                thread::sleep(LINGER);
                Ok(())
            }
            Err(errno) => Err(errno),
        }
    }

    /// Handles every completion, and returns whether there was one.
    fn reap(&mut self, queue: &Queue) -> Result<bool, Errno> {
        let mut any = false;
        loop {
            let Some(completion) = self.ring.completion().next() else { return Ok(any) };
            any = true;
            let code = completion.result();
            let result = usize::try_from(code).map_err(|_| Errno::from_raw_os_error(-code));
            if completion.user_data() == BELL {
                result?;
                // Silences the bell. It fails only if the bell is silent already.
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                self.watch_bell()?;
                continue;
            }
            let slot = completion.user_data() as usize;
            if let Some(transfer) = self.slots[slot].take() {
                // SAFETY: a slot has one call in flight, and this is its completion.
                self.slots[slot] = unsafe { transfer.advance(result, queue) };
                self.issue(slot)?;
            }
        }
    }
}
