//! A mutex that never charges a task for waiting on it.
//!
//! A thread's first wait can grow `parking_lot`'s table of waiters, which is never freed. In a
//! task's scope that would stay behind as the task's leftovers.

use memweir_tracker::untracked;
use parking_lot::MutexGuard;

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        untracked(|| self.0.lock())
    }
}
