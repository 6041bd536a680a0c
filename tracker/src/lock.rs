//! A mutex that is safe to wait on inside a task's scope.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The standard mutex, without poisoning.
///
/// A lock that keeps a table of parked threads, as `parking_lot`'s does, charges that table for ever
/// to the first task that has to wait. This one allocates nothing.
#[derive(Debug, Default)]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    /// An unlocked one.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Locks it, even after a holder panicked. A driver that panics cancels its task, so no
    /// result depends on the state that it left.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
