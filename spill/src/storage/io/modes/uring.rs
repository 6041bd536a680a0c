//! io_uring: one thread keeps many transfers in flight.

use std::io;
use std::mem::ManuallyDrop;
use std::sync::{Arc, mpsc};

use super::threads;
use crate::os::Uring;
use crate::storage::SpillError;
use crate::storage::io::queue::{Next, Queue};
use crate::storage::io::transfer::Transfer;
use crate::storage::thread::spawn;

/// The most transfers in flight. With the poll for wake-ups, they fill a submission queue of 32.
const DEPTH: usize = 31;

/// A transfer stays in its slot from the push of its call until that call's completion.
type Slots = [Option<Transfer>; DEPTH];

/// Returns whether io_uring is available.
pub(super) fn start(queue: &Arc<Queue>) -> Result<bool, SpillError> {
    if queue.faults.refuses_io_uring() {
        return Ok(false);
    }
    let (queue, (report, is_set_up)) = (Arc::clone(queue), mpsc::channel());
    // The ring is set up on its own thread: closing one interrupts each thread that has used it.
    spawn(super::THREAD_NAME, move || match Uring::new(DEPTH) {
        Ok(ring) => {
            _ = report.send(());
            serve_or_fall_back(ring, &queue);
        }
        Err(error) => tracing::debug!(%error, "io_uring is not available for spilling"),
    })?;
    Ok(is_set_up.recv().is_ok())
}

fn serve_or_fall_back(mut ring: Uring, queue: &Queue) {
    // Closing a ring does not wait for its I/O, so a panic must leak the transfers.
    let mut slots = ManuallyDrop::new([const { None }; DEPTH]);
    if let Err(error) = serve(&mut ring, &mut slots, queue).map_err(Arc::new) {
        tracing::error!(%error, "io_uring failed; spilling goes on with blocking I/O");
        for transfer in slots.iter_mut().filter_map(Option::take) {
            transfer.abandon(Arc::clone(&error), queue);
        }
        threads::serve(queue);
    }
}

fn serve(ring: &mut Uring, slots: &mut Slots, queue: &Queue) -> io::Result<()> {
    let waker = ring.waker();
    loop {
        let timeout = loop {
            let Some(slot) = slots.iter().position(Option::is_none) else { break None };
            match queue.next(&waker) {
                Next::Transfer(batch) => issue(ring, slots, slot, Transfer::begin(batch, queue))?,
                Next::Wait(timeout) => break timeout,
                Next::Stop if slots.iter().all(Option::is_none) => return Ok(()),
                Next::Stop => break None,
            }
        };
        ring.submit_and_wait(timeout)?;
        while let Some((slot, result)) = ring.next_completion()? {
            // SAFETY: a slot has one call in flight, and this is the kernel's result for it.
            let rest = slots[slot].take().and_then(|done| unsafe { done.advance(result, queue) });
            issue(ring, slots, slot, rest)?;
        }
    }
}

/// Puts `transfer`, if there is one, in the free `slot`, and pushes its next call.
fn issue(
    ring: &mut Uring,
    slots: &mut Slots,
    slot: usize,
    transfer: Option<Transfer>,
) -> io::Result<()> {
    let Some(transfer) = transfer else { return Ok(()) };
    // SAFETY: the transfer keeps the call alive and valid while it lies unused in its slot. Only
    // the call's completion takes it out, or `abandon`, which leaks the call and its buffers.
    unsafe { ring.push(slot, slots[slot].insert(transfer).next_call().0) }
}
