//! Makes a chosen [`Allocator`](crate::Allocator) call fail, to test what its caller does then.
//!
//! ```
//! use std::alloc::Layout;
//! use memweir_alloc::{Allocator, faults};
//!
//! let fault = faults::fail_allocation(1);
//! assert!(Allocator.allocate(Layout::new::<u64>()).is_ok());
//! assert!(Allocator.allocate(Layout::new::<u64>()).is_err());
//! assert!(fault.fired());
//! ```

use std::cell::Cell;
use std::marker::PhantomData;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Off,
    After(usize),
    Fired,
}

thread_local! {
    static FAULT: Cell<Fault> = const { Cell::new(Fault::Off) };
}

/// Keeps a fault armed on this thread.
#[derive(Debug)]
#[must_use = "the fault is disarmed when the guard is dropped"]
pub struct FaultGuard(PhantomData<*const ()>);

/// Makes this thread's `nth` call that needs memory fail, counting from zero.
pub fn fail_allocation(nth: usize) -> FaultGuard {
    FAULT.set(Fault::After(nth));
    FaultGuard(PhantomData)
}

impl FaultGuard {
    /// Whether the call has been reached.
    pub fn fired(&self) -> bool {
        FAULT.get() == Fault::Fired
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        FAULT.set(Fault::Off);
    }
}

#[inline]
pub(crate) fn fails_now() -> bool {
    let Fault::After(calls) = FAULT.get() else { return false };
    FAULT.set(calls.checked_sub(1).map_or(Fault::Fired, Fault::After));
    calls == 0
}
