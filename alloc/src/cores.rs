//! Which core a thread runs on.

/// Any number can come back. A stale or failed answer only costs a little locality.
#[inline]
pub(crate) fn current_core() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sched_getcpu() as usize }
}
