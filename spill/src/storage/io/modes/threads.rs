//! Blocking positioned I/O: each thread runs one transfer at a time.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use crate::storage::SpillError;
use crate::storage::io::queue::{Next, Queue};
use crate::storage::io::transfer::Transfer;
use crate::storage::thread::spawn;

const THREADS: usize = 4;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(super) fn start(queue: &Arc<Queue>) -> Result<(), SpillError> {
    std::iter::repeat_n(Arc::clone(queue), THREADS)
        .try_for_each(|queue| spawn(super::THREAD_NAME, move || serve(&queue)))
}

pub(super) fn serve(queue: &Queue) {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match queue.next(&waker) {
            Next::Transfer(requests) => {
                let mut unfinished = Transfer::begin(requests, queue);
                while let Some(mut transfer) = unfinished {
                    let (call, file) = transfer.next_call();
                    // SAFETY: the call is valid, since `transfer` is not used until it has returned.
                    let run = || unsafe { call.run_blocking() };
                    let result = file.within_unflushed_cap(call.write_bytes(), run);
                    // SAFETY: the call has returned or was never made, and a count is the kernel's.
                    unfinished = unsafe { transfer.advance(result, queue) };
                }
            }
            Next::Wait(Some(timeout)) => thread::park_timeout(timeout),
            Next::Wait(None) => thread::park(),
            Next::Stop => return,
        }
    }
}
