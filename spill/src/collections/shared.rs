//! The state that a collection's handles share, and its revocation.
//!
//! A call of several steps takes the *turn*, and holds it while it waits for memory. It locks the state
//! only for work that needs no more memory. A revocation takes only the state's lock, so it can run during any wait,
//! and a request for one starts a thread in case the owner is elsewhere.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, Weak};
use std::task::{Context, Poll, Wake, Waker};

use memweir_tracker::{Lock, MemTracker, Reservation, Revocable, Task, untracked};

use super::item::Item;
use super::shape::Shape;
use super::storage::{Storage, block_on, start_helper};
use super::writer::stored_bytes;
use crate::error::Error;

pub(super) trait State: Send + 'static {
    fn revocable_bytes(&self) -> usize;

    /// Starts to free at least `bytes`, or all that is revocable, with no memory but the workspace.
    fn spill(&mut self, bytes: usize) -> Result<(), Error>;

    /// Frees what it can without the disk.
    fn trim(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

/// Its memory and disk are free once it is dropped.
pub(super) struct Shared<S: State> {
    core: Arc<Core<S>>,
    turn: Lock<()>,
    pub(super) task: Task,
}

struct Core<S> {
    storage: Storage,
    /// An error replaces the state, so no later call sees what a failure or a panic left.
    live: Lock<Result<Live<S>, Error>>,
    revoker: Waker,
}

struct Live<S> {
    state: S,
    revocable: Revocable,
    /// Taken once the state is larger than this would be, or memory is short. Until then nothing is revocable.
    workspace: Option<Reservation>,
}

impl<S: State> Live<S> {
    fn revocable_bytes(&self) -> usize {
        self.workspace.as_ref().map_or(0, |_| self.state.revocable_bytes())
    }
}

impl<S: State> Shared<S> {
    pub(super) fn new(task: &Task, storage: &Storage, state: S) -> Arc<Self> {
        untracked(|| {
            let revocable = storage.context.workspace().revocable();
            if !storage.context.may_spill_early() {
                revocable.set_last_resort();
            }
            let core = Arc::new_cyclic(|core| {
                let revoker = Waker::from(Arc::new(Revoker(Weak::clone(core))));
                // Nothing is revocable yet, so this only registers the waker.
                _ = revocable.poll_request(&mut Context::from_waker(&revoker));
                let live = Lock::new(Ok(Live { state, revocable, workspace: None }));
                Core { storage: storage.clone(), live, revoker }
            });
            Arc::new(Self { core, turn: Lock::default(), task: task.clone() })
        })
    }

    pub(super) fn storage(&self) -> &Storage {
        &self.core.storage
    }

    pub(super) fn turn(&self) -> Turn<'_, S> {
        Turn { shared: self, _guard: self.turn.lock() }
    }
}

impl<S: State> Drop for Shared<S> {
    fn drop(&mut self) {
        self.core.close(&mut self.core.live.lock(), Error::Driver("the collection was dropped"));
    }
}

/// Keeps out other calls that take the turn. It does not keep out a revocation.
pub(super) struct Turn<'a, S: State> {
    shared: &'a Shared<S>,
    _guard: MutexGuard<'a, ()>,
}

impl<S: State> Deref for Turn<'_, S> {
    type Target = Shared<S>;

    fn deref(&self) -> &Shared<S> {
        self.shared
    }
}

impl<S: State> Shared<S> {
    /// Runs `work`, which must not wait for memory. Its error or panic ends the collection.
    pub(super) fn with<R>(
        &self,
        work: impl FnOnce(&mut S) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.core.with(|live| work(&mut live.state))
    }

    /// Reserves what `estimate` says in the state's tracker. It spills before it waits for other tasks.
    pub(super) fn reserve(&self, estimate: impl Fn(&S) -> usize) -> Result<Reservation, Error> {
        self.reserve_in(self.storage().context.tracker(), estimate)
    }

    pub(super) fn reserve_in(
        &self,
        tracker: &MemTracker,
        estimate: impl Fn(&S) -> usize,
    ) -> Result<Reservation, Error> {
        match self.reserve_optional_in(tracker, &estimate)? {
            Some(room) => Ok(room),
            None => Ok(tracker.reserve_blocking(self.with(|state| Ok(estimate(state)))?)?),
        }
    }

    /// Gives `None` if spills, its own included, do not make the room.
    pub(super) fn reserve_optional_in(
        &self,
        tracker: &MemTracker,
        estimate: impl Fn(&S) -> usize,
    ) -> Result<Option<Reservation>, Error> {
        let Self { core, task, .. } = self;
        let (context, workspace_bytes) = (&core.storage.context, core.storage.workspace_bytes());
        let (bytes, needs_workspace) = core.with(|Live { state, workspace, .. }| {
            let bytes = estimate(state);
            let is_large = || state.revocable_bytes().saturating_add(bytes) > workspace_bytes;
            Ok((bytes, workspace.is_none() && (task.forces_spill() || is_large())))
        })?;
        if needs_workspace {
            self.hold_workspace()?;
        }
        if !context.may_spill_early() {
            return match tracker.try_reserve_optional(bytes)? {
                None => self.with(S::trim).map(|()| None),
                room => Ok(room),
            };
        }
        if !task.forces_spill()
            && let Some(room) = block_on(tracker.reserve_optional(bytes))?
        {
            return Ok(Some(room));
        }
        // From here on blocks may go to disk, however small the state is.
        self.hold_workspace()?;
        let bytes =
            core.with(|live| core.spill(live, usize::MAX).map(|()| estimate(&live.state)))?;
        Ok(tracker.try_reserve_optional(bytes)?)
    }

    /// Checks and measures `item`. A large one is taken only if it is the first of its size.
    #[cold]
    pub(super) fn sample<T: Item>(&self, item: &T, shape: Shape) -> Result<(), Error> {
        let (storage, sizes) = (self.storage(), &self.storage().sizes);
        let memory_bytes = sizes.memory_bytes::<T>(shape);
        let is_large = memory_bytes > storage.batch_bytes().max(size_of::<T>());
        if is_large && !sizes.needs_sample::<T>(shape) {
            return Ok(());
        }
        let bytes = stored_bytes(item)?;
        let reserve = || self.reserve_in(&sizes.tracker, |_| bytes + memory_bytes);
        let _room = is_large.then(reserve).transpose()?;
        sizes.sample(item, shape, bytes)
    }

    fn hold_workspace(&self) -> Result<(), Error> {
        let (core, storage) = (&self.core, self.storage());
        if storage.context.spill_enabled() && core.with(|live| Ok(live.workspace.is_none()))? {
            let hold = storage.context.workspace().hold_minimum(storage.workspace_bytes());
            let workspace = block_on(hold)?;
            core.with(|live| Ok(live.workspace.replace(workspace)))?;
        }
        Ok(())
    }
}

impl<S: State> Core<S> {
    fn with<R>(&self, work: impl FnOnce(&mut Live<S>) -> Result<R, Error>) -> Result<R, Error> {
        let mut guard = self.live.lock();
        let live = guard.as_mut().map_err(|error| error.clone())?;
        let result = catch_unwind(AssertUnwindSafe(|| {
            let result = work(live)?;
            live.revocable.set_bytes(live.revocable_bytes());
            // The lock is not fair, so a busy owner could keep the revoking thread out.
            if live.revocable.request().is_some() {
                self.serve_requests(live)?;
            }
            Ok(result)
        }));
        let result = result.unwrap_or_else(|payload| Err(panicked(&*payload)));
        result.inspect_err(|error| self.close(&mut guard, error.clone()))
    }

    #[cold]
    fn serve_requests(&self, live: &mut Live<S>) -> Result<(), Error> {
        let cx = &mut Context::from_waker(&self.revoker);
        while let Poll::Ready(bytes) = live.revocable.poll_request(cx) {
            self.spill(live, bytes)?;
            live.revocable.finish(live.revocable_bytes());
        }
        Ok(())
    }

    fn spill(&self, live: &mut Live<S>, bytes: usize) -> Result<(), Error> {
        let revocable_bytes = live.revocable_bytes();
        if revocable_bytes == 0 {
            return self.storage.drain(0);
        }
        self.storage.context.count(|counts| counts.revocations += 1);
        // Bytes enter one figure before they leave the other, so no task is cancelled for them.
        live.revocable.set_freeing_bytes(revocable_bytes);
        live.revocable.set_bytes(0);
        untracked(|| live.state.spill(bytes))?;
        self.storage.drain(0)?;
        live.revocable.set_bytes(live.revocable_bytes());
        live.revocable.set_freeing_bytes(0);
        Ok(())
    }

    #[cold]
    fn close(&self, live: &mut Result<Live<S>, Error>, error: Error) {
        // The holder goes last, so that waiters go on counting on its memory until that is free.
        if let Ok(Live { state, revocable: _holder, workspace }) =
            std::mem::replace(live, Err(error))
        {
            untracked(|| drop(state));
            // A failed write no longer matters.
            _ = self.storage.drain(0);
            drop(workspace);
        }
    }
}

/// Is woken by a request to spill.
struct Revoker<S>(Weak<Core<S>>);

impl<S: State> Wake for Revoker<S> {
    fn wake(self: Arc<Self>) {
        let Some(core) = self.0.upgrade() else { return };
        // An error is kept for the owner's next call.
        let serve = move || drop(core.with(|live| core.serve_requests(live)));
        if let Err(error) = start_helper(|builder| builder.spawn(serve)) {
            tracing::warn!("a collection will spill only at its next call: {error}");
        }
    }
}

#[cold]
pub(super) fn panicked(payload: &(dyn Any + Send)) -> Error {
    let message = payload.downcast_ref::<String>().map(String::as_str);
    let message = message.or_else(|| payload.downcast_ref::<&str>().copied());
    Error::Panicked(untracked(|| message.unwrap_or("no message").into()))
}
