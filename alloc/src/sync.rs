//! The atomics of the lock-free parts. `tests/loom.rs` compiles those parts against loom's instead.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU8};
#[cfg(feature = "jemalloc")]
pub(crate) use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64};

pub(crate) use crate::os::light_fence;
