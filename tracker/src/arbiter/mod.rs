//! Decides what happens to requests that do not fit.
//!
//! The reclaim steps, in order: reclaim idle memory ([`Root::reclaim_idle`]), revoke ([`revoke`]),
//! wait for running tasks ([`deadlock`] says whether that can end), and cancel ([`cancel`]). A
//! [`round`] takes each waiter through them.
//!
//! The [`State`] is private and behind one lock. Decisions read it through a [`View`], and make their
//! choices in the pure functions of [`policy`]. Wake-ups and events are [`Effects`], which are
//! carried out after the lock is released.
//!
//! There is no arbiter thread. A thread that ends a reservation, a revocation or a task runs a round
//! if anyone waits. A plain `free` cannot, because the allocator hook takes no lock, so the collector
//! also runs a round every few milliseconds while anyone waits.

mod cancel;
mod deadlock;
mod effects;
mod gc;
mod pause;
mod policy;
mod report;
mod revoke;
mod round;
mod state;
mod waiters;

#[cfg(all(test, not(memweir_loom)))]
mod tests;

use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use effects::Effects;
pub(crate) use effects::{Event, Observer};
pub(crate) use gc::{GcLevel, Trigger};
use state::State;
pub(crate) use state::{TaskStatus, View};
use waiters::Waiter;
pub(crate) use waiters::{Outcome, Purpose};

use crate::account::{Demand, Grant, Shortage, untracked};
use crate::error::MemoryError;
use crate::root::{RECLAIM_PASSES, Root};
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Mutex, store_load_order};
use crate::task::{Registry, RevocableCore, Scope, TaskCore, TaskOutcome};

pub(crate) struct Arbiter {
    pub(crate) root: Root,
    state: Mutex<State>,
    observer: Arc<dyn Observer>,
    /// Some waiter depends on memory being freed.
    contended: AtomicBool,
    /// The thread that runs rounds and timeouts by the clock. It is woken when either may be due.
    pub(crate) timer: OnceLock<Thread>,
    next_id: AtomicU64,
}

impl Arbiter {
    pub(crate) fn new(root: Root, wait_timeout: Duration, observer: Arc<dyn Observer>) -> Self {
        Self {
            root,
            state: Mutex::new(State::new(wait_timeout)),
            observer,
            contended: AtomicBool::new(false),
            timer: OnceLock::new(),
            next_id: AtomicU64::new(1),
        }
    }

    /// A number for a task, a waiter or a holder. Later ones are higher.
    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Runs `change` under the lock and outside any task's scope, then carries out its effects.
    fn update<R>(&self, change: impl FnOnce(&mut State, &mut Effects) -> R) -> R {
        untracked(|| {
            let mut effects = Effects::default();
            let mut state = self.state.lock();
            let result = change(&mut state, &mut effects);
            effects.report_to(&*self.observer);
            drop(state);
            effects.carry_out();
            result
        })
    }

    fn decide<R>(&self, now: Instant, decide: impl FnOnce(View<'_>, &mut Effects) -> R) -> R {
        self.update(|state, effects| decide(View { root: &self.root, state, now }, effects))
    }

    /// Lets an observer read the state, under the lock.
    pub(crate) fn inspect<R>(&self, now: Instant, read: impl FnOnce(View<'_>) -> R) -> R {
        self.decide(now, |view, _| read(view))
    }

    /// Changes the list of tasks and groups, under the lock.
    pub(crate) fn update_registry<R>(&self, change: impl FnOnce(&mut Registry) -> R) -> R {
        self.update(|state, _| change(&mut state.registry))
    }

    pub(crate) fn wake_timer(&self) {
        if let Some(timer) = self.timer.get() {
            timer.unpark();
        }
    }

    pub(crate) fn is_contended(&self) -> bool {
        self.contended.load(SeqCst)
    }

    /// Runs a round if anyone waits. Call it after freeing memory, or after making more revocable.
    #[inline]
    pub(crate) fn notify(&self) {
        // A round sets the flag and then reads the figures; the caller wrote them and reads the flag.
        store_load_order();
        if self.is_contended() {
            self.arbitrate();
        }
    }

    pub(crate) fn arbitrate(&self) {
        self.arbitrate_at(Instant::now());
    }

    /// Runs a round, and reclaims idle memory outside the lock whenever the round asks for that.
    pub(crate) fn arbitrate_at(&self, now: Instant) {
        let run = |idle_is_reclaimed| {
            self.update(|state, effects| round::run(self, state, effects, now, idle_is_reclaimed))
        };
        // Each waiter may need more than the one before, and a cache may give less than asked.
        for _ in 0..RECLAIM_PASSES {
            let Err(round::ReclaimIdleFirst { missing_bytes }) = run(false) else { return };
            if !self.root.reclaim_idle(missing_bytes) {
                break;
            }
        }
        // No costlier step may start while a cache is still freeing, here or on another thread.
        // That thread or the timer runs the next round.
        if !self.root.caches.is_releasing() {
            let _ = run(true);
        }
    }

    /// Brings every threshold in line with the limits as they are now set.
    pub(crate) fn limits_changed(&self) {
        let root = &self.root;
        self.update_registry(|registry| {
            if root.monitor.is_none() {
                root.account.set_limit(root.limit_bytes());
            }
            registry.resize(root.limit_bytes());
        });
        if let Some(monitor) = &root.monitor {
            untracked(|| monitor.limit_changed(root));
        }
        self.arbitrate();
    }

    /// Cancels `task` for the host. `if_first` runs before that, unless it is cancelled already.
    pub(crate) fn cancel(
        &self,
        task: &TaskCore,
        outcome: TaskOutcome,
        why: String,
        if_first: impl FnOnce(),
    ) {
        // Every cancellation is made under this lock, so none can come after the check.
        self.update(|_, effects| {
            if !task.is_cancelled() {
                if_first();
                cancel::on_request(task, outcome, why, effects);
            }
        });
        self.arbitrate();
    }

    /// Cancels tasks that are past their timeout, and returns the time until the next one is.
    pub(crate) fn cancel_overdue(&self, now: Instant) -> Duration {
        self.decide(now, cancel::overdue)
    }

    /// Pauses, revokes and cancels for `trigger`, or lets tasks resume if there is none.
    /// `sampled_bytes` is what tasks used when the collector took its sample.
    pub(crate) fn collect(&self, trigger: Option<Trigger>, sampled_bytes: usize, now: Instant) {
        self.update(|state, effects| {
            state.pause.renew(trigger.map_or(&[], |trigger| trigger.level.paused_kinds()));
            self.root.account.paused.store(trigger.is_some(), Relaxed);
            if let Some(trigger) = trigger {
                gc::run(View { root: &self.root, state, now }, trigger, sampled_bytes, effects);
            }
        });
    }

    /// Puts a request in the line, and returns its ticket. The caller then runs a round.
    pub(crate) fn enqueue(&self, scope: &Arc<Scope>, bytes: usize, purpose: Purpose) -> u64 {
        let (ticket, waiter) = (self.next_id(), Waiter::new(Arc::clone(scope), bytes, purpose));
        self.update(|state, _| state.waiters.insert(ticket, waiter));
        ticket
    }

    pub(crate) fn poll_waiter(&self, ticket: u64, waker: &Waker) -> Poll<Outcome> {
        // Cloning and dropping a waker run the host's code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        self.update(|state, _| {
            let waiter = state.waiters.get_mut(&ticket)?;
            if waiter.outcome.is_none() {
                std::mem::swap(&mut waiter.waker, &mut waker);
                return None;
            }
            state.waiters.remove(&ticket)?.outcome
        })
        .map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes a waiter out of the line, and releases a grant that it never collected.
    pub(crate) fn abandon(&self, ticket: u64) {
        if let Some(waiter) = self.update(|state, _| state.waiters.remove(&ticket))
            && let Some(Outcome::Granted(grant)) = waiter.outcome
        {
            waiter.scope.account.release(grant);
        }
        self.arbitrate();
    }

    /// The slow half of a reservation that may not wait.
    #[cold]
    pub(crate) fn grant_or_refuse(
        &self,
        scope: &Scope,
        bytes: usize,
    ) -> Result<Grant, MemoryError> {
        let demand = Demand::Reservation;
        match self.root.shortage_after_reclaim(&scope.account, bytes, demand) {
            Some(shortage) => Err(shortage),
            // Two requests that made each other fail on the fast path take turns under the lock.
            None => self.update(|_, _| scope.account.try_grant(bytes, demand)),
        }
        .map_err(|shortage| self.refuse(&scope.task, bytes, shortage))
    }

    /// The error for a request that may not wait. It also starts making room for the next try.
    #[cold]
    pub(crate) fn refuse(&self, task: &TaskCore, bytes: usize, shortage: Shortage) -> MemoryError {
        self.decide(Instant::now(), |view, effects| {
            let revocation = revoke::for_request(view, task, &shortage, false);
            if revocation.covers_shortage() {
                revocation.request("a request was refused", effects);
            }
            report::refusal(view, task, bytes, &shortage)
        })
    }

    /// Makes room ahead of a refusal, under each limit over `task` that is nearly full.
    #[cold]
    pub(crate) fn ease_pressure(&self, task: &TaskCore) {
        let excess_bytes = |level| revoke::excess_bytes(&self.root, task, level);
        untracked(|| self.root.caches.release(excess_bytes(*self.root.account)));
        self.decide(Instant::now(), |view, effects| {
            for level in task.levels() {
                revoke::ahead_of_need(view, level, excess_bytes(level))
                    .request("a limit is nearly full", effects);
            }
        });
    }

    /// Acts on measured bytes that are past a limit over `scope`, for code that cannot wait.
    #[cold]
    pub(crate) fn enforce(&self, scope: &Scope) {
        let shortage = self.root.shortage_after_reclaim(&scope.account, 0, Demand::Allocation);
        if let Some(shortage) = shortage {
            self.decide(Instant::now(), |view, effects| {
                cancel::past_limit(view, &scope.task, &shortage, effects);
            });
            self.notify();
        }
    }

    /// Lists a holder of revocable memory, and returns its id.
    pub(crate) fn add_holder(&self, holder: &Arc<RevocableCore>) -> u64 {
        let id = self.next_id();
        self.update(|state, _| state.holders.insert(id, Arc::clone(holder)));
        id
    }

    pub(crate) fn remove_holder(&self, id: u64) {
        self.update(|state, _| state.holders.remove(&id));
        self.notify();
    }

    pub(crate) fn finish_revocation(&self, holder: &RevocableCore, still_revocable_bytes: usize) {
        // Both under the lock, or a round could see neither the request nor what is left to revoke.
        self.update(|_, _| {
            holder.bytes.store(still_revocable_bytes, SeqCst);
            holder.requested_bytes.store(0, SeqCst);
        });
        self.notify();
    }
}

impl Drop for Arbiter {
    fn drop(&mut self) {
        self.wake_timer();
    }
}
