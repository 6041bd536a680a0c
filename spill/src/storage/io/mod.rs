//! The I/O threads.
//!
//! A [`Job`] is one block on its way to or from a file, and owns the block's memory. Jobs wait in
//! the [`Queue`]; a thread merges neighbours into a transfer and runs it, through io_uring or with
//! a blocking call. Nothing else can reach a job, so no drop or cancellation elsewhere can free a
//! buffer that the kernel is using.

mod job;
mod plain;
mod queue;
mod ring;
mod transfer;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::thread;

pub(super) use job::{Job, Purpose, Timing};
use queue::Queue;
use ring::Ring;

use super::faults::SpillFaults;
use super::{IoMode, SpillError};

/// Without io_uring, each thread keeps one transfer in flight.
const PLAIN_THREADS: usize = 4;
/// The threads call little but wakers and loggers.
const STACK_BYTES: usize = 256 << 10;

/// I/O threads and their queue. Dropping it ends them without joining, since it may be dropped on
/// one of them.
pub(super) struct Pool {
    pub queue: Arc<Queue>,
    pub mode: IoMode,
}

impl Pool {
    pub fn start(try_ring: bool, faults: &SpillFaults) -> Result<Self, SpillError> {
        // Made first, so that a thread that fails to start ends those before it.
        let mut pool = Self { queue: Arc::new(Queue::new(faults.clone())), mode: IoMode::Threads };
        if try_ring && pool.start_ring()? {
            pool.mode = IoMode::IoUring;
        } else {
            (0..PLAIN_THREADS).try_for_each(|_| pool.spawn(plain::run))?;
        }
        Ok(pool)
    }

    /// Returns whether io_uring works.
    fn start_ring(&self) -> Result<bool, SpillError> {
        // A ring is set up on its own thread: the kernel interrupts each thread that has used one
        // when it is closed.
        let (report, outcome) = mpsc::channel();
        self.spawn(move |queue| match Ring::new(&queue.faults) {
            Ok(ring) => {
                let _ = report.send(());
                ring.run(queue);
            }
            Err(error) => tracing::debug!(%error, "io_uring is not available for spilling"),
        })?;
        Ok(outcome.recv().is_ok())
    }

    fn spawn(&self, body: impl FnOnce(&Queue) + Send + 'static) -> Result<(), SpillError> {
        let queue = Arc::clone(&self.queue);
        spawn("memweir-io", move || body(&queue))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.queue.close();
    }
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), SpillError> {
    match thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(body) {
        Ok(_detached) => Ok(()),
        Err(cause) => Err(SpillError::Thread { cause: cause.into() }),
    }
}

/// Runs a host's waker, whose panic must not end a thread that all queries depend on.
pub(super) fn wake(waker: Waker) {
    if panic::catch_unwind(AssertUnwindSafe(|| waker.wake())).is_err() {
        tracing::error!("a waker panicked on a spill I/O thread");
    }
}
