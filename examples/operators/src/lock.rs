//! A lock that allocates nothing.
//!
//! `parking_lot` grows a table of waiters when a thread first has to wait. Inside an operator, that
//! would stay charged to its task for ever.

use std::sync::{MutexGuard, PoisonError};

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// A driver that panics cancels its task, so nobody rests on what it left behind.
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
