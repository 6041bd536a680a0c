//! Moving blocks between memory and files, on I/O threads.
//!
//! A [`Request`] is one block's read or write, and owns the block. Requests wait in the [`Queue`].
//! An I/O thread merges neighbours into a transfer, and makes its system calls in the way of its
//! [`IoMode`]. No other thread can reach a request, so no drop or cancellation can free a buffer
//! that the kernel is using.

mod modes;
mod queue;
mod request;
mod transfer;

pub use modes::IoMode;
pub(super) use modes::Pool;
pub(super) use request::{Direction, Outcome, Request};
