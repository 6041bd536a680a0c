//! The atomics of the lock-free parts. `tests/loom.rs` compiles those parts against loom's instead.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8};
#[cfg(feature = "jemalloc")]
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64};

/// Acts as a full fence towards a thread that calls [`fence_all_threads`](crate::os::fence_all_threads).
#[inline(always)]
pub(crate) fn light_fence() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}
