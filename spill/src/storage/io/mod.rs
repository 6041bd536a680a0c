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
pub(super) use queue::Queue;
use ring::Ring;

use super::store::Shared;
use super::{IoMode, SpillError};

/// Without io_uring, each thread keeps one transfer in flight.
const PLAIN_THREADS: usize = 4;
/// The threads call little but wakers and loggers.
const STACK_BYTES: usize = 256 << 10;

/// Starts the I/O threads, and returns the mode that they run in.
pub(super) fn start(shared: &Arc<Shared>, try_ring: bool) -> Result<IoMode, SpillError> {
    if try_ring {
        // A ring is set up on its own thread: the kernel interrupts each thread that has used one
        // when it is closed.
        let (report, outcome) = mpsc::channel();
        spawn("memweir-io", shared, move |shared| match Ring::new(shared) {
            Ok(ring) => {
                let _ = report.send(());
                ring.run(shared);
            }
            Err(error) => tracing::debug!(%error, "io_uring is not available for spilling"),
        })?;
        if outcome.recv().is_ok() {
            return Ok(IoMode::IoUring);
        }
    }
    for _ in 0..PLAIN_THREADS {
        spawn("memweir-io", shared, plain::run)?;
    }
    Ok(IoMode::Threads)
}

pub(super) fn spawn(
    name: &str,
    shared: &Arc<Shared>,
    body: impl FnOnce(&Shared) + Send + 'static,
) -> Result<(), SpillError> {
    let shared = Arc::clone(shared);
    let builder = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES);
    match builder.spawn(move || body(&shared)) {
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
