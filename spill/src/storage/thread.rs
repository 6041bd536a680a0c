//! Starting the store's background threads, and keeping them alive.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use super::SpillError;

/// The threads call little but wakers and loggers.
const STACK_BYTES: usize = 256 << 10;

/// Nothing joins the thread, since a store's last handle may be dropped on it.
pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<(), SpillError> {
    let spawned = thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(body);
    spawned.map(drop).map_err(|cause| SpillError::Thread { cause: cause.into() })
}

/// Runs `wake`, which calls a host's waker. Its panic must not end a thread that all queries need.
pub(super) fn contain_panic(wake: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(wake)).is_err() {
        tracing::error!("a waker panicked on a spill I/O thread");
    }
}
