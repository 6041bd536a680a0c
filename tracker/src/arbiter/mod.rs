//! Decides what happens to requests that do not fit.
//!
//! The reclaim steps, in order: borrow the minimums of idle tasks ([`borrow`]), reclaim idle memory
//! ([`Root::reclaim_idle`]), revoke ([`revoke`]), wait for running tasks ([`deadlock`] says whether
//! that can end), and cancel ([`cancel`]). A [`round`] takes each waiter through them.
//!
//! The [`State`] is private and behind one lock. Decisions read it through a [`View`], and make their
//! choices in the pure functions of [`policy`]. Wake-ups and events are [`Effects`], which are
//! carried out after the lock is released.
//!
//! There is no arbiter thread. A thread that ends a task or a revocation runs a round, and so does one
//! that ends a reservation while another reservation waits. A plain `free` cannot, because the allocator
//! hook takes no lock, so the collector also runs a round every few milliseconds while anyone waits.

mod borrow;
mod cancel;
mod clock;
mod deadlock;
mod effects;
mod gc;
mod idle;
mod leases;
mod loans;
mod pause;
mod peak;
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

use clock::Clock;
use effects::Effects;
pub(crate) use effects::{Event, Observer};
pub(crate) use gc::{GcLevel, Trigger};
use leases::Leases;
pub(crate) use leases::Lessee;
use revoke::Urgency;
use state::State;
pub(crate) use state::{TaskStatus, View};
pub(crate) use waiters::{Outcome, Purpose};

use crate::account::{Demand, Grant, Shortage, untracked};
use crate::error::MemoryError;
use crate::os::fork;
use crate::root::{RECLAIM_PASSES, Root};
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Mutex, store_load_order};
use crate::task::{Registry, RevocableCore, Scope, TaskCore, TaskKind, TaskOutcome};

pub(crate) struct Arbiter {
    pub(crate) root: Root,
    state: Mutex<State>,
    observer: Arc<dyn Observer>,
    pub(crate) leases: Leases,
    pub(crate) clock: Clock,
    /// Some waiter depends on memory being freed.
    contended: AtomicBool,
    /// Some such waiter is a running task's reservation, and not a queued task.
    has_paused: AtomicBool,
    /// A quick round has left work for a full one.
    full_round_is_due: AtomicBool,
    generation: u32,
    /// How often the lock was taken.
    #[cfg(test)]
    updates: std::sync::atomic::AtomicUsize,
    /// How often a round looked at a waiter.
    #[cfg(test)]
    visits: std::sync::atomic::AtomicUsize,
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
            leases: Leases::default(),
            clock: Clock::new(),
            contended: AtomicBool::new(false),
            has_paused: AtomicBool::new(false),
            full_round_is_due: AtomicBool::new(false),
            generation: fork::generation(),
            #[cfg(test)]
            updates: 0.into(),
            #[cfg(test)]
            visits: 0.into(),
            timer: OnceLock::new(),
            next_id: AtomicU64::new(1),
        }
    }

    /// A number for a task, a waiter or a holder. Later ones are higher.
    pub(crate) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// The time by which all deadlines go.
    pub(crate) fn now(&self) -> Instant {
        self.clock.at(Instant::now())
    }

    /// A forked child has no collector, and may find the lock held for ever.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.generation != fork::generation()
    }

    #[inline]
    pub(crate) fn check_not_forked(&self) -> Result<(), MemoryError> {
        if self.is_forked() { Err(MemoryError::Forked) } else { Ok(()) }
    }

    /// Runs `change` under the lock and outside any task's scope, then carries out its effects.
    fn update<R>(&self, change: impl FnOnce(&mut State, &mut Effects) -> R) -> R {
        untracked(|| {
            let mut effects = Effects::default();
            let mut state = self.state.lock();
            #[cfg(test)]
            self.updates.fetch_add(1, Relaxed);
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

    /// Tells other threads who waits. A round calls it before it reads any figure, and after.
    fn publish_waiters(&self, state: &State) {
        let (any_short, any_paused) = (state.waiters.any_short(), state.waiters.any_paused());
        // Every step of every driver reads these, so they are written only when they change.
        if self.has_paused.load(Relaxed) != any_paused {
            self.has_paused.store(any_paused, SeqCst);
        }
        if self.contended.load(Relaxed) != any_short {
            self.contended.store(any_short, SeqCst);
            if any_short {
                self.wake_timer();
            }
        }
        store_load_order();
        if any_paused {
            self.leases.close_all();
        }
    }

    /// Runs a round if a reservation waits. Call it after `task` has freed memory, or made more revocable.
    #[inline]
    pub(crate) fn notify(&self, task: &TaskCore) {
        // A round sets the flag and then reads the figures; the caller wrote them and reads the flag.
        store_load_order();
        if self.has_paused.load(SeqCst) {
            self.arbitrate_for(task, None);
        }
    }

    /// Runs a round after something has changed for `task`, which may have a `new` waiter.
    #[inline(never)]
    pub(crate) fn arbitrate_for(&self, task: &TaskCore, new: Option<u64>) {
        if self.is_forked() {
            return;
        }
        let now = self.now();
        let needs_full_round = self.update(|state, effects| {
            if !state.is_crowded() {
                return state.waiters.any_unsettled() || self.is_contended();
            }
            round::run_quick(self, state, effects, now, (task, new));
            if (self.is_contended() || !state.claims.is_empty())
                && !self.full_round_is_due.swap(true, Relaxed)
            {
                self.wake_timer();
            }
            false
        });
        if needs_full_round {
            self.arbitrate_at(now);
        }
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.update(|state, _| state.is_crowded())
    }

    pub(crate) fn is_full_round_due(&self) -> bool {
        self.full_round_is_due.load(Relaxed)
    }

    /// Runs a full round, and reclaims idle memory outside the lock whenever the round asks for that.
    pub(crate) fn arbitrate_at(&self, now: Instant) {
        let run = |idle_is_reclaimed| {
            self.update(|state, effects| {
                self.full_round_is_due.store(false, Relaxed);
                round::run_full(self, state, effects, now, idle_is_reclaimed)
            })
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
        self.fit_minimums();
        self.arbitrate_at(self.now());
    }

    /// Lists a new task as queued, unless the bookkeeping of all tasks has filled the process.
    pub(crate) fn register(&self, task: &Arc<TaskCore>) -> Result<(), MemoryError> {
        let is_due_first = self.update_registry(|registry| {
            registry.queue(task);
            registry.deadlines.first().is_some_and(|&(_, id)| id == task.id)
        });
        if is_due_first {
            self.wake_timer();
        }
        if !self.root.is_full_of_tasks() {
            return Ok(());
        }
        let shortage = Shortage::at(&self.root.account);
        Err(self.decide(self.now(), |view, _| report::refusal(view, task, 0, &shortage)))
    }

    /// Samples if that is due at a safe point of `task`, and cancels it if its trackers have filled the process.
    #[cold]
    pub(crate) fn sample_for(&self, task: &TaskCore, bytes: usize) -> Result<(), MemoryError> {
        self.root.sample_if_due(bytes);
        if task.is_flexible() {
            self.fit_minimums();
        }
        if task.kind != TaskKind::Global && self.root.is_full_of_trackers(&task.account) {
            let shortage = Shortage::at(&self.root.account);
            self.decide(self.now(), |view, effects| {
                let report = |audience| report::describe(view, task, 0, &shortage, audience);
                cancel::at_limit(task, report, view.now, effects);
            });
        }
        task.check_cancelled()
    }

    fn fit_minimums(&self) {
        if self.root.account.committed_bytes() > self.root.account.limit() {
            let capacity_bytes = self.root.capacity_bytes();
            self.update(|state, _| state.loans.fit_minimums(&state.registry, capacity_bytes));
        }
    }

    /// Cancels `task` for the host. `if_first` runs before that, unless it is cancelled already.
    pub(crate) fn cancel(
        &self,
        task: &TaskCore,
        outcome: TaskOutcome,
        why: String,
        if_first: impl FnOnce(),
    ) {
        if self.is_forked() {
            return;
        }
        // Every cancellation is made under this lock, so none can come after the check.
        self.update(|_, effects| {
            if !task.is_cancelled() {
                if_first();
                cancel::on_request(task, outcome, why, self.now(), effects);
            }
        });
        self.arbitrate_for(task, None);
    }

    /// Cancels tasks that are past their timeout, and returns the time until the next one is.
    pub(crate) fn cancel_overdue(&self, now: Instant) -> Duration {
        self.update(|state, effects| cancel::overdue(&mut state.registry, now, effects))
    }

    /// Pauses, revokes and cancels for `trigger`, or lets tasks resume if there is none.
    /// `sampled_bytes` is what tasks used when the collector took its sample.
    pub(crate) fn collect(&self, trigger: Option<Trigger>, sampled_bytes: usize, now: Instant) {
        if trigger.is_some() {
            self.leases.close_all();
            self.fit_minimums();
        }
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
        let ticket = self.next_id();
        self.update(|state, _| state.waiters.insert(ticket, Arc::clone(scope), bytes, purpose));
        ticket
    }

    pub(crate) fn poll_waiter(&self, ticket: u64, waker: &Waker) -> Poll<Outcome> {
        // Cloning and dropping a waker run the host's code, so both happen outside the lock.
        let mut waker = Some(waker.clone());
        self.update(|state, _| {
            let waiter = state.waiters.get_mut(ticket)?;
            if waiter.outcome.is_none() {
                std::mem::swap(&mut waiter.waker, &mut waker);
                return None;
            }
            state.waiters.remove(ticket)?.outcome
        })
        .map_or(Poll::Pending, Poll::Ready)
    }

    /// Takes a waiter out of the line, and releases a grant that it never collected.
    pub(crate) fn abandon(&self, task: &TaskCore, ticket: u64) {
        if self.is_forked() {
            return;
        }
        if let Some(waiter) = self.update(|state, _| state.waiters.remove(ticket))
            && let Some(Outcome::Granted(grant)) = waiter.outcome
        {
            waiter.scope.account.release(grant);
        }
        self.arbitrate_for(task, None);
    }

    /// The slow half of a reservation that may not wait.
    #[cold]
    pub(crate) fn grant_or_refuse(
        &self,
        scope: &Scope,
        bytes: usize,
    ) -> Result<Grant, MemoryError> {
        let demand = Demand::Reservation;
        self.leases.close_all();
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
        self.decide(self.now(), |view, effects| {
            if task.owns(shortage.account) || view.may_scan() {
                let revocation = revoke::for_request(view, task, &shortage, Urgency::Needed);
                if revocation.covers_shortage() {
                    revocation.request("a request was refused", effects);
                }
            }
            report::refusal(view, task, bytes, &shortage)
        })
    }

    /// Makes room ahead of a refusal, under each limit over `task` that is nearly full.
    #[cold]
    pub(crate) fn ease_pressure(&self, task: &TaskCore) {
        self.leases.close_all();
        let excess_bytes = |level| revoke::excess_bytes(&self.root, task, level);
        untracked(|| self.root.caches.release(excess_bytes(*self.root.account)));
        self.decide(self.now(), |view, effects| {
            let may_scan = view.may_scan();
            for level in task.levels().filter(|level| may_scan || task.owns(level)) {
                revoke::ahead_of_need(view, (level, Some(task)), excess_bytes(level))
                    .request("a limit is nearly full", effects);
            }
        });
    }

    /// Acts on measured bytes that are past a limit over `scope`, for code that cannot wait.
    #[cold]
    pub(crate) fn enforce(&self, scope: &Scope) {
        self.leases.close_all();
        let unpurged_bytes = self.root.account.flushed_bytes();
        let shortage = self.root.shortage_after_reclaim(&scope.account, 0, Demand::Allocation);
        if let Some(shortage) = shortage {
            self.decide(self.now(), |view, effects| {
                cancel::past_limit(view, &scope.task, &shortage, unpurged_bytes, effects);
            });
            self.notify(&scope.task);
        }
    }

    pub(crate) fn room_bytes(&self, task: &TaskCore) -> usize {
        if self.is_forked() { 0 } else { self.inspect(self.now(), |view| view.room_bytes(task)) }
    }

    /// Gives `task` back the minimums that it has lent, or returns what it must reserve first.
    pub(crate) fn recall_minimum(
        &self,
        task: &TaskCore,
        reserved_bytes: usize,
    ) -> Result<(), usize> {
        self.update(|state, _| state.loans.recall(task, reserved_bytes))
    }

    /// Lists a holder of revocable memory, and returns its id.
    pub(crate) fn add_holder(&self, holder: &Arc<RevocableCore>) -> u64 {
        let id = self.next_id();
        if !self.is_forked() {
            self.update(|state, _| {
                state.holders.insert((holder.scope.task.id, id), Arc::clone(holder))
            });
        }
        id
    }

    pub(crate) fn remove_holder(&self, task: &TaskCore, id: u64) {
        if !self.is_forked() {
            self.update(|state, _| state.holders.remove(&(task.id, id)));
            self.notify(task);
        }
    }

    pub(crate) fn finish_revocation(&self, holder: &RevocableCore, still_revocable_bytes: usize) {
        if self.is_forked() {
            return;
        }
        // Both under the lock, or a round could see neither the request nor what is left to revoke.
        self.update(|_, _| {
            holder.bytes.store(still_revocable_bytes, SeqCst);
            holder.requested_bytes.store(0, SeqCst);
        });
        if self.is_contended() {
            self.arbitrate_for(&holder.scope.task, None);
        }
    }
}

impl Drop for Arbiter {
    fn drop(&mut self) {
        self.wake_timer();
    }
}
