//! Moving blocks between memory and files.
//!
//! A [`Request`] is one block's read or write, and owns the block. One that the page cache can serve
//! ends on the thread that made it. The others wait in their disk's queue.
//! An I/O thread merges neighbours into a transfer, and makes its system calls in the way of its
//! [`IoMode`]. No other thread can reach a request, so no drop or cancellation can free a buffer
//! that the kernel is using.

mod inline;
mod modes;
mod queue;
mod request;
mod transfer;

pub use modes::IoMode;
pub(super) use modes::Pool;
pub(super) use request::{Direction, Outcome, Request};
