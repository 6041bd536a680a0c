//! Per-thread state that no task is charged for.

use memweir_tracker::untracked;
use thread_local::ThreadLocal;

/// The calling thread's value. A first use allocates for good, so it runs outside the task's scope.
pub(crate) fn of_this_thread<T: Default + Send>(values: &ThreadLocal<T>) -> &T {
    values.get().unwrap_or_else(|| untracked(|| values.get_or_default()))
}
