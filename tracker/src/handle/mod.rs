//! The handles that a host holds. Each joins some state of the task layer to its arbiter.
//!
//! A handle takes the lock-free path through the accounts where it can, and calls the arbiter where
//! it cannot.

mod builder;
mod checked;
mod group;
mod reservation;
mod revocable;
mod run;
mod running;
mod stage;
mod task;
mod tracked;
mod tracker;
mod worker;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};

pub use builder::{SpillTarget, TaskBuilder};
pub use checked::Checked;
pub use group::WorkloadGroup;
pub use reservation::{Reservation, Reserve};
pub use revocable::Revocable;
pub use run::Run;
pub use stage::Stage;
pub use task::Task;
pub use tracked::{EnteredOwned, Tracked, TrackedFutureExt, carry_scope};
pub use tracker::{MemTracker, admit};
pub use worker::Worker;

use crate::account::{Account, current_scope, flush, thread_number, untracked};
use crate::arbiter::{Arbiter, Lessee};
use crate::error::MemoryError;
use crate::history::Recorder;
use crate::os::fork::hold_across_fork;
use crate::settings::{Settings, SettingsError};
use crate::sync::{Mutex, filled, global};
use crate::task::Scope;

/// What a manager shares with its tasks and groups.
pub(crate) struct ManagerCore {
    pub(crate) arbiter: Arc<Arbiter>,
    pub(crate) history: Arc<Recorder>,
    pub(crate) settings: Settings,
}

impl ManagerCore {
    pub(crate) fn check_not_forked(&self) -> Result<(), SettingsError> {
        if self.arbiter.is_forked() { Err(SettingsError::Forked) } else { Ok(()) }
    }
}

/// A scope with its arbiter.
pub(crate) struct ScopeHandle {
    pub(crate) scope: Arc<Scope>,
    arbiter: Arc<Arbiter>,
    /// The scope's and its task's, which `scope` pins. Each step of a pointer shows in a reservation's time.
    account: &'static Account,
    task_account: &'static Account,
    /// Set in a task's own scope, once the task has started.
    running: OnceLock<Weak<running::Running>>,
    /// Serves the first reservations, and never has a lease.
    first: Arc<Lessee>,
    reservations: AtomicUsize,
    /// Threads spread over these, so that two that reserve in one scope write different cache lines.
    lessees: [OnceLock<Arc<Lessee>>; LESSEES],
}

/// A scope that reserves only a few times gains nothing from a lease, which takes an allocation.
const UNLEASED_RESERVATIONS: usize = if cfg!(memweir_loom) { 1 } else { 4 };
const LESSEES: usize = if cfg!(memweir_loom) { 1 } else { 4 };
const SHARDS: usize = if cfg!(memweir_loom) { 1 } else { 64 };

type Handles = BTreeMap<u32, Weak<ScopeHandle>>;
type Shard = Mutex<Handles>;

global! {
    // By account, for a safe point that knows only its thread's scope.
    static HANDLES: [Shard; SHARDS] = filled![Mutex::new(BTreeMap::new()); SHARDS];
}

fn shard_of(account: &Account) -> &'static Shard {
    &HANDLES[account.id() as usize % SHARDS]
}

impl ScopeHandle {
    fn open(scope: Arc<Scope>, arbiter: &Arc<Arbiter>) -> Arc<Self> {
        hold_across_fork!(
            Vec<std::sync::MutexGuard<'static, Handles>>,
            untracked(|| HANDLES.iter().map(Mutex::lock).collect())
        );
        let (account, task_account) = (**scope.account, **scope.task.account);
        let (first, (reservations, lessees)) = (Lessee::new(&scope, arbiter), Default::default());
        let handle = Arc::new(Self {
            scope,
            arbiter: Arc::clone(arbiter),
            account,
            task_account,
            running: OnceLock::new(),
            first,
            reservations,
            lessees,
        });
        shard_of(account).lock().insert(account.id(), Arc::downgrade(&handle));
        handle
    }

    /// Outside a task this takes no lock, since all such threads would share one.
    fn current() -> Option<Arc<Self>> {
        let account = current_scope()?;
        shard_of(account).lock().get(&account.id())?.upgrade()
    }

    /// The calling thread's way to reserve in this scope.
    #[inline]
    fn lessee(&self) -> &Arc<Lessee> {
        self.lessees[thread_number() % LESSEES].get().unwrap_or(&self.first)
    }

    /// Counts a reservation that had no lease, and opens one for the calling thread if that is due.
    fn open_lease(&self) {
        let slot = &self.lessees[thread_number() % LESSEES];
        if slot.get().is_none() && self.reservations.fetch_add(1, Relaxed) >= UNLEASED_RESERVATIONS
        {
            _ = slot.set(untracked(|| Lessee::new(&self.scope, &self.arbiter)));
        }
        slot.get().into_iter().for_each(Lessee::open);
    }

    /// How every safe point starts. It brings the figures up to date for a request of `bytes`.
    #[inline(always)]
    fn begin_safe_point(&self, bytes: usize) -> Result<(), MemoryError> {
        flush();
        self.arbiter.check_not_forked()?;
        if self.task_account.cancelled.load(SeqCst) {
            std::hint::cold_path();
            self.scope.task.check_cancelled()?;
        }
        self.task_account.note_activity();
        let has_many_trackers = self.task_account.bookkeeping_bytes.load(Relaxed) > 1 << 20;
        if has_many_trackers || self.arbiter.root.account.is_sample_due(bytes) {
            return self.arbiter.sample_for(&self.scope.task, bytes);
        }
        Ok(())
    }
}

impl Drop for ScopeHandle {
    fn drop(&mut self) {
        untracked(|| shard_of(self.account).lock().remove(&self.account.id()));
    }
}

/// A task's share of its spill storage, whose type only the spill crate knows.
type SpillShare = Option<Arc<dyn Any + Send + Sync>>;

/// What a thread allocates for its first wait outlives the caller's task, so it is charged to none.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    untracked(|| crate::sync::block_on(future))
}
