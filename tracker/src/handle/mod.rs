//! The handles that a host holds. Each joins some state of the task layer to its arbiter.
//!
//! A handle takes the lock-free path through the accounts where it can, and calls the arbiter where
//! it cannot.

mod builder;
mod group;
mod reservation;
mod revocable;
mod running;
mod stage;
mod task;
mod tracked;
mod tracker;
mod worker;

use std::any::Any;
use std::sync::{Arc, Weak};

pub use builder::{SpillTarget, TaskBuilder};
pub use group::WorkloadGroup;
pub use reservation::{Reservation, Reserve};
pub use revocable::Revocable;
pub use stage::Stage;
pub use task::Task;
pub use tracked::{Tracked, TrackedFutureExt, carry_scope};
pub use tracker::{MemTracker, admit};
pub use worker::Worker;

use crate::account::{current_scope, flush, untracked};
use crate::arbiter::Arbiter;
use crate::error::MemoryError;
use crate::history::Recorder;
use crate::settings::Settings;
use crate::task::Scope;

/// What a manager shares with its tasks and groups.
pub(crate) struct ManagerCore {
    pub(crate) arbiter: Arc<Arbiter>,
    pub(crate) history: Arc<Recorder>,
    pub(crate) settings: Settings,
}

/// A scope with its arbiter, in one allocation so that a reservation changes one reference count.
pub(crate) struct ScopeHandle {
    pub(crate) scope: Arc<Scope>,
    arbiter: Arc<Arbiter>,
}

impl ScopeHandle {
    fn open(scope: Arc<Scope>, arbiter: &Arc<Arbiter>) -> Arc<Self> {
        let handle = Arc::new(Self { scope, arbiter: Arc::clone(arbiter) });
        let weak: Weak<Self> = Arc::downgrade(&handle);
        *handle.scope.account.handle.lock() = Some(weak);
        handle
    }

    /// Outside a task this takes no lock, since all such threads would share one.
    fn current() -> Option<Arc<Self>> {
        let handle = current_scope()?.handle.lock().as_ref()?.upgrade()?;
        handle.downcast().ok()
    }

    /// How every safe point starts. It brings the figures up to date for a request of `bytes`.
    #[inline]
    fn begin_safe_point(&self, bytes: usize) -> Result<(), MemoryError> {
        flush();
        self.scope.task.check_cancelled()?;
        self.arbiter.root.sample_if_due(bytes);
        Ok(())
    }
}

/// A task's share of its spill storage, whose type only the spill crate knows.
type SpillShare = Option<Arc<dyn Any + Send + Sync>>;

/// What a thread allocates for its first wait outlives the caller's task, so it is charged to none.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    untracked(|| crate::sync::block_on(future))
}
