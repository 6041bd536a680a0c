//! Notices `fork`, whose child has the parent's locks and descriptors but none of its other threads.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// A number that is higher in a forked child than in its parent, once [`watch`] was called.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// From its first use on, has a thread that forks hold the `$guard` that `$lock` gives. The child can
/// then take that lock, whatever its parent's other threads were doing.
macro_rules! hold_across_fork {
    ($guard:ty, $lock:expr) => {
        #[cfg(not(memweir_loom))]
        {
            use std::cell::Cell;
            use std::mem::ManuallyDrop;

            thread_local!(static HELD: Cell<Option<ManuallyDrop<$guard>>> = const { Cell::new(None) });
            extern "C" fn lock() {
                HELD.set(Some(ManuallyDrop::new($lock)));
            }
            extern "C" fn unlock() {
                drop(HELD.take().map(ManuallyDrop::into_inner));
            }
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| $crate::os::fork::watch(lock, unlock));
        }
    };
}
pub(crate) use hold_across_fork;

/// Has a thread that forks call `before`, and then `after` in both processes.
#[cfg(not(memweir_loom))]
pub(crate) fn watch(before: extern "C" fn(), after: extern "C" fn()) {
    extern "C" fn count() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handlers are safe functions.
    unsafe {
        libc::pthread_atfork(Some(before), Some(after), Some(after));
        libc::pthread_atfork(None, None, Some(count));
    }
}
