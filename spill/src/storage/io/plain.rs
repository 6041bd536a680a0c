//! Blocking positioned I/O: each thread runs one transfer at a time.

use std::io;

use rustix::io::Errno;

use super::Queue;
use super::transfer::{Call, Transfer};

/// The body of a blocking I/O thread.
pub(super) fn run(queue: &Queue) {
    while let Some(jobs) = queue.next_blocking() {
        let mut next = Transfer::begin(jobs, queue);
        while let Some(mut transfer) = next {
            let result = call(&mut transfer);
            // SAFETY: the call has returned, and this is its result.
            next = unsafe { transfer.advance(result, queue) };
        }
    }
}

fn call(transfer: &mut Transfer) -> Result<usize, Errno> {
    let Call { is_write, fd, buffers, buffer_count, offset, bytes } = transfer.next_call();
    let (buffer_count, offset) = (buffer_count as libc::c_int, offset as libc::off_t);
    if is_write {
        transfer.file().within_unflushed_cap(bytes, || {
            // SAFETY: the transfer keeps a call's arguments valid, and its buffers initialised.
            checked(unsafe { libc::pwritev(fd, buffers, buffer_count, offset) })
        })
    } else {
        // SAFETY: the transfer keeps a call's arguments valid, and alone refers to its buffers.
        checked(unsafe { libc::preadv(fd, buffers, buffer_count, offset) })
    }
}

fn checked(returned: isize) -> Result<usize, Errno> {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
